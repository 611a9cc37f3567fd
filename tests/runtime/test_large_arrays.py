"""What only large arrays meet on a GPU: tickets, the kernels for high degrees, long sums."""

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import evaluator
from helpers import assert_same_bits, probes, random_table

pytestmark = pytest.mark.gpu

TICKET_BYTES = 2**27


def check_repeated(function, x, expected, start=0, gate=None):
    """Repeats x on the GPU up to the size that draws tickets; every repeat must give `expected`."""
    gpu = libraries.get("cupy")
    bits, copies = f"u{x.itemsize}", TICKET_BYTES // x.nbytes + 2

    def repeated(values):
        return gpu.cupy.tile(gpu.array(values).view(bits), copies).view(x.dtype)

    large = gpu.cupy.concatenate([gpu.array(x[:start]).view(bits), repeated(x).view(bits)])
    options = {} if gate is None else {"gate": repeated(gate)}
    out = gpu.cupy.full(copies * x.size, 0x1234, bits)
    function(large.view(x.dtype)[start:], out=out.view(x.dtype), **options)
    rows = out.reshape(copies, x.size)
    for extreme in (rows.min(0), rows.max(0)):
        assert_same_bits(extreme.get().view(x.dtype), expected, x)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("way", ["aos", "table"])
def test_tickets_reach_every_element(rng, dtype, way, start):
    table = random_table(rng, 37, 4)
    x = probes(rng, table[1], dtype)
    function = evaluator(way, libraries.get("cupy"), *table)
    check_repeated(function, x, oracle.evaluate(x, *table), start)


def test_tickets_with_a_gate(rng, dtype):
    table = random_table(rng, 37, 4)
    x = probes(rng, table[1], dtype)
    gate = rng.permutation(x)
    check_repeated(pypace.Table(*table), x, oracle.evaluate(x, *table, gate=gate), gate=gate)


@pytest.mark.parametrize("degree", [12, 15])
@pytest.mark.parametrize(
    ("pieces", "spacing"),
    [(5, "even"), (9, "log"), (131, "uneven"), (256, "clustered"), (700, "uneven"), (2048, "log")],
)
def test_four_words_a_piece(rng, pieces, spacing, degree):
    coeffs, points = random_table(rng, pieces, degree, spacing=spacing)
    x = probes(rng, points)
    function = evaluator("soa", libraries.get("cupy"), coeffs, points)
    check_repeated(function, x, oracle.evaluate(x, coeffs, points), start=1)
    options = {"origins": points[:-1], "outside": "clamp"}
    expected = oracle.evaluate(x, coeffs, points, **options)
    check_repeated(pypace.Table(coeffs, points, **options), x, expected)


def test_views_that_reach_past_32_bits(rng):
    gpu = libraries.get("cupy")
    table = random_table(rng, 16, 3)
    x = probes(rng, table[1], "float16")[:500].reshape(5, 100)
    view = gpu.cupy.empty((5, 2**29 + 7), "float16")[::-1, 3:103]
    view[...] = gpu.array(x)
    assert_same_bits(gpu.numpy(pypace.Table(*table)(view)), oracle.evaluate(x, *table))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("pieces", "distinct"), [(16, 1), (16, 4096), (256, 4096), (3000, 4096)])
def test_coefficient_gradients_stay_accurate_over_2_to_the_28(rng, pieces, distinct, deterministic):
    """Repeated terms of one sign are the worst case for a float32 sum."""
    gpu = libraries.get("torch-cuda")
    coeffs, points = random_table(rng, pieces, 3)
    x, weights = rng.uniform(0.1, 4, (2, distinct)).astype("float32")
    copies, learnt = 2**28 // distinct, gpu.array(coeffs).requires_grad_()
    y = pypace.pwpa(gpu.array(x).repeat(copies), learnt, gpu.array(points))
    gpu.torch.use_deterministic_algorithms(deterministic)
    try:
        y.backward(gpu.array(weights).repeat(copies))
    finally:
        gpu.torch.use_deterministic_algorithms(False)
    expected = np.zeros(coeffs.shape)
    terms = weights[:, None] * np.vander(x.astype("float64"), 4)
    np.add.at(expected, np.searchsorted(points[1:-1], x, side="right"), copies * terms)
    np.testing.assert_allclose(gpu.numpy(learnt.grad), expected, rtol=1e-4)
