"""A short tour of every evaluation kernel, with CuPy alone."""

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import LARGE, SMALL, check, check_view, evaluator
from helpers import assert_same_bits, probes, random_table, random_values

STAGED = 2**17 + 3
DTYPE_PAIRS = [
    (x_dtype, table_dtype)
    for x_dtype in ("float16", "bfloat16", "float32", "float64")
    for table_dtype in ("float32", "float64")
][:-1]

pytestmark = pytest.mark.gpu
each_pair = pytest.mark.parametrize(("x_dtype", "table_dtype"), DTYPE_PAIRS)


@pytest.fixture
def gpu():
    """CuPy without its pool, whose slack would hide an access out of bounds."""
    library = libraries.get("cupy")
    with library.without_pool():
        yield library


@each_pair
@pytest.mark.parametrize(
    ("pieces", "degree", "spacing"),
    [(16, 3, "even"), (300, 6, "log"), (2048, 15, "clustered"), (30_000, 2, "uneven")],
)
def test_contiguous(gpu, rng, x_dtype, table_dtype, pieces, degree, spacing):
    coeffs, points = random_table(rng, pieces, degree, table_dtype, spacing)
    x = probes(rng, points, x_dtype)[:SMALL]
    check(gpu, x, coeffs, points, ["soa", "table"], [None, STAGED])
    if pieces == 16:
        check(gpu, x, coeffs, points, ["base", "host"])


@each_pair
@pytest.mark.parametrize("layout", ["shifted", "rows", "7 dimensions", "misaligned"])
def test_views(gpu, rng, x_dtype, table_dtype, layout):
    table = random_table(rng, 16, 3, table_dtype)
    flat = np.resize(random_values(rng, 997, x_dtype), 2 * STAGED - 3).copy()
    x = {
        "shifted": flat[1:],
        "rows": flat[3:].reshape(-1, 128)[:, 1:100],
        "7 dimensions": flat[3:].reshape(-1, *[4] * 6)[:, ::-1, 1:, ::-1, 1:, ::-1],
        "misaligned": np.ndarray(STAGED, x_dtype, flat, 1),
    }[layout]
    expected = oracle.evaluate(x, *table)
    for way in ("aos", "table"):
        check_view(gpu, evaluator(way, gpu, *table), x, expected)


@pytest.mark.parametrize(("x_dtype", "table_dtype"), [DTYPE_PAIRS[0], DTYPE_PAIRS[3]])
def test_every_answer_in_shared_memory(gpu, rng, x_dtype, table_dtype):
    coeffs, points = random_table(rng, 256, 7, table_dtype)
    check(gpu, probes(rng, points, x_dtype), coeffs, points, ["aos", "table"], [LARGE])


@each_pair
def test_origins_clamp_and_gate(gpu, rng, x_dtype, table_dtype):
    coeffs, points = random_table(rng, 33, 2, table_dtype)
    options = {"origins": points[:-1], "outside": "clamp"}
    x, gate = random_values(rng, (2, STAGED), x_dtype)
    y = pypace.Table(coeffs, points, **options)(gpu.array(x), gate=gpu.array(gate))
    assert_same_bits(gpu.numpy(y), oracle.evaluate(x, coeffs, points, gate=gate, **options))


@pytest.mark.parametrize("count", [SMALL, STAGED])
def test_bad_points(gpu, rng, count):
    coeffs, points = random_table(rng, 300, 1)
    points[::7] = np.nan
    y = evaluator("aos", gpu, coeffs, points[::-1])(gpu.array(random_values(rng, count)))
    assert np.isnan(gpu.numpy(y)).all()


def test_transposes(gpu, rng, dtype):
    coeffs = random_values(rng, (301, 5), dtype)
    assert_same_bits(gpu.numpy(pypace.soa2aos(pypace.aos2soa(gpu.array(coeffs)))), coeffs)
