"""The backward calls of the row operations and the gate."""

import numpy as np
import pytest

import oracle
import pypace
from abi import ROLES
from backward import Role, check_norm, check_softmax, gate_gradients
from helpers import assert_same_bits, probes, random_table, random_values

WIDTHS = [1, 3, 8, 9, 17, 64, 197, 1024, 2049, 9000, 40003]
LAYOUTS = {
    "sliced": lambda a: a[:, :, 3:260],
    "step": lambda a: a[:, :, ::2],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "permuted rows": lambda a: a.transpose(1, 0, 2)[1:],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 301)),
}


@pytest.fixture
def check(c, host, rng, dtype, request):
    """Checks the operation that is the fixture's parameter."""
    if request.param == "softmax":
        roles = [Role(c, host, name, dtype) for name in ("exp", "reciprocal")]
        return lambda x, grad: check_softmax(c, *roles, x, grad)
    rsqrt = Role(c, host, "rsqrt", dtype, pieces=1, degree=3)
    return lambda x, grad: check_norm(c, rsqrt, x, grad, rng, request.param == "layer_norm")


each_operation = pytest.mark.parametrize(
    "check", ["softmax", "layer_norm", "rms_norm"], indirect=True
)


@each_operation
def test_every_width(check, rng, dtype):
    for width in WIDTHS:
        check(*rng.normal(0, 2, (2, 3 if width > 3000 else 19, width)).astype(dtype))


@each_operation
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_many_rows(c, check, rng, dtype):
    for width in (33, 768, 1281):
        rows = (2**22 if c.library.on_gpu else 2**17) // width
        # Among many distinct rows, some sum would round to the other side of a partition point.
        few = rng.normal(0, 2, (2, 13, width)).astype(dtype)
        check(*(np.resize(each, (rows, width)).copy() for each in few))


@each_operation
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_any_layout(check, rng, dtype):
    for layout in LAYOUTS.values():
        x, grad = map(layout, rng.normal(0, 2, (2, 6, 7, 301)).astype(dtype))
        check(x, grad)
        check(x.copy(), grad)


@pytest.mark.parametrize(
    "options",
    [
        {"pieces": 16, "degree": 3},
        {"pieces": 200},
        {"degree": 6},
        {"domain": (-6, 0)},
        {"domain": (-6, 0), "dtype": "float16", "arithmetic": "pace"},
        {"pieces": None, "partition": (-np.log(2) / 2, -0.3, 0, 0.001, 0.002, 0.3, np.log(2) / 2)},
    ],
    ids=str,
)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_with_any_exp_masks_and_ties(c, host, rng, options, axis):
    exp = Role(c, host, "exp", "float32", **options)
    reciprocal = Role(c, host, "reciprocal", "float32", (1, 2), pieces=1, degree=4)
    x, grad = np.float32(rng.integers(-32, 8, (2, 9, 40, 70)) / 4)
    x[1::3, 1::5, 1::4] = -np.inf
    check_softmax(c, exp, reciprocal, x, grad, axis)


@pytest.mark.parametrize("wanted", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
@pytest.mark.parametrize("vector_dtype", ["float32", "float64"])
def test_a_norm_s_results_on_their_own(c, host, rng, wanted, vector_dtype):
    x, grad = rng.normal(0, 2, (2, 50, 200)).astype("bfloat16")
    rsqrt = Role(c, host, "rsqrt", "float32", pieces=1, degree=3)
    check_norm(c, rsqrt, x, grad, rng, True, vector_dtype, wanted)


def test_a_norm_at_a_large_mean_and_of_no_rows(c, host, rng):
    rsqrt = Role(c, host, "rsqrt", "float32", pieces=1, degree=3)
    x, grad = np.float32(rng.normal(0, 2, (2, 5, 300)))
    check_norm(c, rsqrt, x + 2**20, grad, rng, True)
    check_norm(c, rsqrt, x[:0], grad[:0], rng, True)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("layout", ["whole", "odd", "halves", "step"])
def test_the_gate(c, rng, dtype, planned, layout):
    coeffs, points = rng.integers(-9, 9, (7, 4)).astype("float32"), random_table(rng, 7, 0)[1]
    table = c.table(coeffs, points, plan_dtype=dtype if planned else None)
    view = {
        "whole": lambda a: a,
        "odd": lambda a: a.reshape(-1)[:4099],
        "halves": lambda a: a[:, 256:],
        "step": lambda a: a[::-1, ::3],
    }[layout]
    x = view(np.resize(probes(rng, points, dtype), (300, 512)).copy())
    gate, grad = map(view, random_values(rng, (2, 300, 512), dtype))
    grad_x, grad_gate = gate_gradients(c, table, x, gate, grad)
    assert_same_bits(grad_gate, oracle.evaluate(x, coeffs, points, gate=grad))
    work = oracle.arithmetic_dtype(x, coeffs)
    with np.errstate(all="ignore"):
        slope = oracle.evaluate(x.astype(work), coeffs[:, :3] * np.float32([3, 2, 1]), points)
        expected = slope * gate.astype(work) * grad.astype(work)
    assert_same_bits(grad_x, oracle.round_to(expected, dtype))


@pytest.mark.parametrize("format", ["float16", "bfloat16", "float32"])
def test_the_gate_on_the_hardware(c, host, rng, dtype, format):
    fitted = pypace.fit("silu", pieces=8, degree=2, dtype=format, arithmetic="pace")
    work = "float64" if dtype == "float64" else "float32"
    table, own = c.fitted(fitted, dtype), host.fitted(fitted, work)
    table.role = ROLES["activation"]
    x, gate, grad = oracle.round_to(rng.normal(0, 2, (3, 5000)), dtype)
    grad_x, grad_gate = gate_gradients(c, table, x, gate, grad)
    value = oracle.round_to(fitted(oracle.round_to(x, format)), dtype)
    assert_same_bits(grad_gate, oracle.round_to(oracle.wide(value) * oracle.wide(grad), dtype))
    slope = host.in_role(own, "activation", x.astype(work), 1)
    assert_same_bits(grad_x, oracle.round_to(slope * gate.astype(work) * grad.astype(work), dtype))
