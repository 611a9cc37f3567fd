"""Each GPU kernel, forced on an array that is small enough for racecheck."""

import contextlib

import numpy as np
import pytest

import fixed_cases
import oracle
import pypace
from backward import Role, check_norm, check_softmax, gate_gradients
from helpers import assert_same_bits, probes, random_table

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def forced(gpu, kernel, kilobytes=0):
    """Checks that the block's last call did use this kernel."""
    name = gpu.ffi.new("const char**")
    gpu.check(gpu.lib.pace_restrict_gpus(kernel.encode(), kilobytes << 10))
    try:
        yield
    finally:
        gpu.check(gpu.lib.pace_restrict_gpus(gpu.ffi.NULL, 0))
    gpu.check(gpu.lib.pace_last_kernel(name))
    assert gpu.ffi.string(name[0]).decode() == kernel


@pytest.mark.parametrize(
    ("kernel", "dtype", "pieces", "degree", "kilobytes"),
    [
        ("planned", "float32", 20, 3, 0),
        ("staged", "bfloat16", 20, 3, 0),
        ("staged", "float32", 20, 3, 0),
        ("staged", "float64", 20, 3, 0),
        ("lane entries", "float32", 16, 15, 0),
        ("rotated words", "float32", 300, 13, 0),
        ("answers", "float16", 20, 3, 0),
        ("answer window", "float16", 20, 3, 64),
        ("answer window", "bfloat16", 20, 3, 99),
    ],
)
def test_evaluation(gpu, rng, kernel, dtype, pieces, degree, kilobytes):
    if (
        kernel == "answers"
        and gpu.library.cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] < 2**17
    ):
        pytest.skip("this GPU has no room for all answers")
    coeffs, points = random_table(rng, pieces, degree)
    x = (
        np.arange(2**16, dtype="uint16").view(dtype)
        if "answer" in kernel
        else probes(rng, points, dtype)
    )
    table = gpu.table(coeffs, points, plan_dtype=dtype)
    with forced(gpu, kernel, kilobytes):
        assert_same_bits(gpu.in_role(table, None, x), oracle.evaluate(x, coeffs, points))


def test_a_raw_table(gpu, rng):
    coeffs, points = random_table(rng, 20, 3)
    x = probes(rng, points)
    with forced(gpu, "raw"):
        y = gpu.in_role(gpu.table(coeffs, points), None, x)
    assert_same_bits(y, oracle.evaluate(x, coeffs, points))


@pytest.mark.parametrize("kernel", ["staged role", "planned"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "degree"), [("gelu", 2), ("tanh", 3), ("rsqrt", 1)])
def test_the_hardware_at_every_input(gpu, kernel, dtype, name, degree):
    fitted = pypace.fit(name, pieces=4, degree=degree, dtype=dtype, arithmetic="pace")
    x = np.arange(2**16, dtype="uint16").view(dtype)
    with forced(gpu, kernel):
        y = gpu.in_role(gpu.fitted(fitted, dtype), None, x)
    expected = fitted(x)
    assert_same_bits(y, expected)
    assert (np.signbit(y) == np.signbit(expected))[oracle.wide(expected) == 0].all()


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("staged role", "float32"),
        ("staged role", "bfloat16"),
        ("planned", "float32"),
        ("planned", "float64"),
    ],
)
def test_fixed_point_at_every_code(gpu, rng, kernel, dtype):
    table = fixed_cases.random_table(rng, 9, 4)
    x = oracle.round_to(fixed_cases.every_input(table), dtype)
    with forced(gpu, kernel):
        y = gpu.in_role(gpu.fitted(table, dtype), None, x)
    assert_same_bits(y, oracle.round_to(fixed_cases.expected(table, x), dtype))


@pytest.mark.parametrize("kernel", ["staged sums", "planned sums"])
def test_coefficient_sums(gpu, rng, kernel):
    coeffs, points = random_table(rng, 20, 3)
    x, grad = np.float32(rng.normal(0, 2, (2, 5000)))
    table, context = gpu.table(coeffs, points, plan_dtype="float32"), gpu.context()
    gpu.give_workspace(context, gpu.workspace_bytes(table, 1, "float32", x.size, context))
    arrays = [gpu.library.array(each) for each in (x, grad, x, coeffs)]
    with forced(gpu, kernel):
        gpu.check(gpu.lib.pace_gradient(table, *map(gpu.array, arrays), context))
    sums, size = oracle.gradients(x, coeffs, points, grad)[1]
    assert (np.abs(gpu.library.numpy(arrays[3]) - sums) <= 1e-4 * size).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_gate_backward(gpu, host, rng, dtype):
    parts, arrays = random_table(rng, 20, 3), oracle.round_to(rng.normal(0, 2, (3, 5001)), dtype)
    with forced(gpu, "staged gate"):
        results = list(gate_gradients(gpu, gpu.table(*parts, plan_dtype=dtype), *arrays))
    for actual, expected in zip(
        results, gate_gradients(host, host.table(*parts), *arrays), strict=True
    ):
        assert_same_bits(actual, expected)


# Rows that share a warp, a block and a cluster.
SHAPES = [(70, 37), (5, 1500), (2, 9001)]


@pytest.mark.parametrize("kernel", ["held", "held grid", "streamed", "streamed grid"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows(gpu, host, rng, kernel, dtype, shape):
    exp, reciprocal = (Role(gpu, host, name, dtype) for name in ("exp", "reciprocal"))
    rsqrt = Role(gpu, host, "rsqrt", dtype, pieces=1, degree=3)
    x, grad = oracle.round_to(rng.normal(0, 2, (2, *shape)), dtype)
    source, out = gpu.array(gpu.library.array(x)), gpu.library.array(grad)
    tolerance = 8e-3 if dtype == "bfloat16" else 1e-5
    with forced(gpu, kernel):
        gpu.check(
            gpu.lib.pace_softmax(
                exp.table, reciprocal.table, source, -1, gpu.array(out), gpu.context()
            )
        )
    weights = exp(np.float32(x) - np.float32(x).max(-1, keepdims=True))
    expected = weights * reciprocal(weights.sum(-1, keepdims=True))
    np.testing.assert_allclose(oracle.wide(gpu.library.numpy(out)), expected, rtol=tolerance)
    if "grid" not in kernel:
        with forced(gpu, kernel):
            gpu.check(
                gpu.lib.pace_rms_norm(
                    rsqrt.table, source, gpu.ffi.NULL, 0, gpu.array(out), gpu.context()
                )
            )
        expected = oracle.wide(x) * rsqrt((oracle.wide(x) ** 2).mean(-1, keepdims=True))
        np.testing.assert_allclose(oracle.wide(gpu.library.numpy(out)), expected, rtol=tolerance)
    if kernel != "held":
        with forced(gpu, kernel):
            check_softmax(gpu, exp, reciprocal, x, grad)
    if "grid" not in kernel:
        with forced(gpu, kernel, 48 if kernel == "streamed" else 0):
            check_norm(gpu, rsqrt, x, grad, rng, centred=True)
