"""The backward calls, against the chain rule in float64 over the tables' own roles."""

import numpy as np
import pytest

import oracle
import pypace
from abi import ROLES
from helpers import assert_same_bits, probes, random_table, random_values

WIDTHS = [1, 3, 8, 17, 64, 197, 1024, 2049, 9000, 40003]
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}
LAYOUTS = {
    "sliced": lambda a: a[:, :, 3:260],
    "step": lambda a: a[:, :, ::2],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "permuted rows": lambda a: a.transpose(1, 0, 2)[1:],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 301)),
}


class Role:
    """A coarse table where the calls run, and its role's values from the CPU."""

    def __init__(self, c, host, name, dtype, /, domain=None, **options):
        fitted = pypace.fit(name, domain, **{"pieces": 4, "degree": 2, **options})
        self.host, self.name, self.dtype = (
            host,
            name,
            "float64" if dtype == "float64" else "float32",
        )
        self.table, self._own = (each.fitted(fitted, self.dtype, domain) for each in (c, host))

    def __call__(self, x, order=0):
        return oracle.wide(self.host.in_role(self._own, self.name, x.astype(self.dtype), order))


def assert_close(actual, expected, dtype, size, slack=1):
    """`size` is that of the terms which cancel in the result."""
    floor = slack * min(TOLERANCE[dtype], 2e-5) * size + (6e-8 if dtype == "float16" else 0)
    error = np.abs(oracle.wide(actual) - expected)
    assert (error <= TOLERANCE[dtype] * np.abs(expected) + floor).all()


def check_softmax(c, exp, reciprocal, x, grad, axis=-1, slack=1):
    out = c.library.array(np.full(x.shape, 77, x.dtype))
    arrays = (c.array(c.library.mirror(each)[0]) for each in (x, grad))
    tables = exp.table, reciprocal.table
    c.check(c.lib.pace_softmax_backward(*tables, *arrays, axis, c.array(out), c.context()))

    def total(values):
        return values.sum(axis, keepdims=True)

    differences = x.astype(exp.dtype) - x.astype(exp.dtype).max(axis, keepdims=True)
    weights, slopes, grad = exp(differences), exp(differences, 1), oracle.wide(grad)
    scale, scale_slope = reciprocal(total(weights)), reciprocal(total(weights), 1)
    terms = (grad * scale + total(grad * weights) * scale_slope) * slopes
    greatest = differences == 0
    expected = terms - greatest * total(terms) / total(greatest)
    size = total(np.abs(grad) * weights) * scale * np.where(greatest, 1, 2 * weights * scale)
    assert_close(c.library.numpy(out), expected, x.dtype.name, size + np.abs(terms), slack)


def check_norm(c, rsqrt, x, grad, rng, centred, vector_dtype=None, wanted=(1, 1, 1)):
    dtype, width, vector_dtype = x.dtype.name, x.shape[-1], vector_dtype or x.dtype.name
    weight = rng.normal(size=width).astype(vector_dtype)
    blanks = np.full(x.shape, 77, dtype), *np.full((2, width), 77, vector_dtype)
    results = [
        c.library.array(each) if want else None for each, want in zip(blanks, wanted, strict=True)
    ]
    x_array, grad_array = (c.array(c.library.mirror(each)[0]) for each in (x, grad))
    context, size = c.context(), c.ffi.new("size_t*")
    operation = c.lib.PACE_NORM_BACKWARD, x_array.dtype, x.size, width
    c.check(c.lib.pace_row_workspace_bytes(rsqrt.table, *operation, context, size))
    c.give_workspace(context, size[0])
    inputs = rsqrt.table, x_array, c.array(c.library.array(weight))
    if centred:
        outputs = map(c.array, results)
        c.check(
            c.lib.pace_layer_norm_backward(*inputs, c.ffi.NULL, grad_array, 0.01, *outputs, context)
        )
    else:
        results[2] = None
        outputs = map(c.array, results[:2])
        c.check(c.lib.pace_rms_norm_backward(*inputs, grad_array, 0.01, *outputs, context))

    def mean(values):
        return values.mean(-1, keepdims=True)

    x, grad = oracle.wide(x).reshape(-1, width), oracle.wide(grad).reshape(-1, width)
    deviations, weighted = x - centred * mean(x), grad * oracle.wide(weight)
    scale, slope = (rsqrt(mean(deviations**2) + 0.01, order) for order in (0, 1))
    of_x = (weighted - centred * mean(weighted)) * scale
    of_x += deviations * 2 * mean(weighted * deviations) * slope
    of_weight = grad * deviations * scale
    expected = [
        (of_x, dtype, 4 * np.abs(weighted).max(-1, keepdims=True) * scale),
        (of_weight.sum(0), vector_dtype, 4 * np.abs(grad).sum(0)),
        (grad.sum(0), vector_dtype, np.abs(grad).sum(0)),
    ]
    for result, (value, own_dtype, size) in zip(results, expected, strict=True):
        if result is not None:
            loosest = "float32" if own_dtype == "float64" != dtype else own_dtype
            assert_close(c.library.numpy(result).reshape(value.shape), value, loosest, size)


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
        rows = (2**23 if c.library.on_gpu else 2**17) // width
        check(*rng.normal(0, 2, (2, rows, width)).astype(dtype))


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


def gate_gradients(c, table, x, gate, grad):
    results = [c.library.array(np.full(x.shape, 77, x.dtype)) for _ in range(2)]
    inputs = [c.library.mirror(each)[0] for each in (x, gate, grad)]
    context = c.context()
    c.give_workspace(context, c.workspace_bytes(table, 0, x.dtype.name, x.size, context))
    c.check(c.lib.pace_evaluate_backward(table, *map(c.array, inputs + results), context))
    return map(c.library.numpy, results)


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
