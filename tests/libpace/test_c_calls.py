"""The C ABI against the oracle, on both back ends: plans, workspaces and gradients."""

import time

import numpy as np
import pytest

import oracle
from helpers import assert_same_bits, probes, random_table, random_values

each_form = pytest.mark.parametrize("planned", [False, True], ids=["raw", "plan"])


def evaluate(c, table, x, context):
    """The status, and an output that started as 77s."""
    array, out = c.library.array(x), c.library.array(np.full(x.shape, 77, x.dtype))
    status = c.lib.pace_evaluate(table, c.array(array), c.ffi.NULL, c.array(out), context)
    return status, c.library.numpy(out)


@pytest.mark.parametrize("way", ["workspace", "no workspace", "plan", "scan", "trusted"])
@pytest.mark.parametrize("outside", ["extend", "clamp", "nan", "zero"])
def test_every_way_gives_the_same_bits(c, rng, dtype, way, outside):
    coeffs, points = random_table(rng, 100, 5)
    options = {"origins": points[:-1], "outside": outside}
    table = c.table(coeffs, points, **options, plan_dtype=dtype if way == "plan" else None)
    x = probes(rng, points, dtype)
    expected = oracle.evaluate(x, coeffs, points, **options)
    for count in (len(x), 2**22 if c.library.on_gpu and outside == "clamp" else 2**17):
        flags = {"scan": c.lib.PACE_LINEAR_SCAN, "trusted": c.lib.PACE_TRUST_POINTERS}
        context = c.context(flags.get(way, 0))
        size = c.workspace_bytes(table, c.lib.PACE_EVALUATE, dtype, count, context)
        assert size == 0 or (c.library.on_gpu and way not in ("plan", "scan"))
        if way != "no workspace":
            c.give_workspace(context, size)
        status, y = evaluate(c, table, np.resize(x, count), context)
        c.check(status)
        assert_same_bits(y, np.resize(expected, count))


@each_form
@pytest.mark.parametrize("order", [1, 2, 5, 6, 15])
def test_derivatives(c, rng, planned, order):
    coeffs, points = rng.integers(-9, 9, (7, 6)).astype("float32"), random_table(rng, 7, 0)[1]
    table = c.table(coeffs, points, plan_dtype="float32" if planned else None)
    table.derivative = order
    derived = np.float32([np.polyder(row, order) if order <= 5 else [0] for row in coeffs])
    x = probes(rng, points)
    status, y = evaluate(c, table, x, c.context())
    c.check(status)
    assert_same_bits(y, oracle.evaluate(x, derived, points), x)


def gradient(c, table, x, grad_out, coeffs_dtype, flags=0, wanted=("x", "coeffs")):
    context = c.context(flags)
    operation = c.lib.PACE_GRADIENT_COEFFS if "coeffs" in wanted else c.lib.PACE_EVALUATE
    c.give_workspace(context, c.workspace_bytes(table, operation, x.dtype.name, x.size, context))
    blanks = {
        "x": np.full(x.shape, 77, x.dtype),
        "coeffs": np.full((table.pieces, table.degree + 1), 77, coeffs_dtype),
    }
    results = {name: c.library.array(blanks[name]) for name in wanted}
    arrays = [c.library.array(x), c.library.array(grad_out), *map(results.get, blanks)]
    c.check(c.lib.pace_gradient(table, *map(c.array, arrays), context))
    return [c.library.numpy(result) for result in results.values()]


def assert_within(actual, reference, tolerance, floor=0.0):
    value, magnitude = reference
    assert (np.abs(oracle.wide(actual) - value) <= tolerance * magnitude + floor).all()


@each_form
@pytest.mark.parametrize(
    ("pieces", "degree", "count", "outside"),
    [
        (1, 0, 1, "extend"),
        (16, 3, 1001, "clamp"),
        (16, 3, 140_001, "extend"),
        (256, 3, 140_001, "zero"),
        (61, 9, 40_001, "extend"),
        (9000, 4, 40_001, "extend"),
    ],
)
def test_gradients(c, rng, dtype, planned, pieces, degree, count, outside):
    coeffs, points = random_table(rng, pieces, degree, "float64" if dtype == "float64" else "f4")
    options = {"origins": points[:-1], "outside": outside}
    table = c.table(coeffs, points, **options, plan_dtype=dtype if planned else None)
    x, grad_out = oracle.round_to(rng.uniform(-4.5, 4.5, (2, count)), dtype)
    for_x, for_coeffs = oracle.gradients(x, coeffs, points, grad_out, **options)
    x_tolerance = {"float16": 6e-4, "bfloat16": 4e-3, "float32": 2e-6, "float64": 1e-14}[dtype]
    for flags in (0, c.lib.PACE_DETERMINISTIC):
        grad_x, grad_coeffs = gradient(c, table, x, grad_out, coeffs.dtype, flags)
        assert_within(grad_x, for_x, x_tolerance, 6e-8 if dtype == "float16" else 0)
        assert_within(grad_coeffs, for_coeffs, 1e-12 if dtype == "float64" else 1e-4, 1e-37)
    assert_same_bits(gradient(c, table, x, grad_out, coeffs.dtype, wanted=["x"])[0], grad_x)
    again = gradient(c, table, x, grad_out, coeffs.dtype, c.lib.PACE_DETERMINISTIC, ["coeffs"])
    assert_within(again[0], for_coeffs, 1e-4, 1e-37)


@pytest.mark.parametrize("pieces", [16, 256, 9000])
def test_deterministic_sums_repeat_to_the_bit(c, rng, pieces):
    table, (x, grad_out) = c.table(*random_table(rng, pieces, 3)), random_values(rng, (2, 2**19))
    runs = [gradient(c, table, x, grad_out, "float32", c.lib.PACE_DETERMINISTIC) for _ in range(3)]
    assert len({grad_coeffs.tobytes() for _, grad_coeffs in runs}) == 1


def test_a_long_sum_of_equal_terms_does_not_stall(c, rng):
    table, x = c.table(*random_table(rng, 1, 1)), np.full(2**24 + 2**20, 0.1, "float32")
    [sums] = gradient(c, table, x, x, "float32", wanted=["coeffs"])
    np.testing.assert_allclose(sums, [[0.01 * x.size, 0.1 * x.size]], rtol=1e-4)


def test_the_gradient_of_no_elements_is_zero(c, rng, dtype):
    table, x = c.table(*random_table(rng, 3, 1)), np.zeros(0, "float32")
    assert gradient(c, table, x, x, dtype)[1].tolist() == [[0, 0]] * 3


@pytest.mark.gpu
def test_the_workspace_is_bounded(gpu, rng, dtype):
    table = gpu.table(*random_table(rng, 256, 3))
    for operation in (gpu.lib.PACE_EVALUATE, gpu.lib.PACE_GRADIENT_COEFFS):
        sizes = [
            gpu.workspace_bytes(table, operation, dtype, 2**k, gpu.context()) for k in (32, 44)
        ]
        assert sizes[0] == sizes[1] < 2**26


@pytest.mark.gpu
def test_a_bad_workspace_is_refused_or_left_unused(gpu, rng):
    coeffs, points = random_table(rng, 256, 3)
    table, x = gpu.table(coeffs, points), random_values(rng, 2**17)
    size = gpu.workspace_bytes(table, gpu.lib.PACE_EVALUATE, "float32", x.size, gpu.context())
    for start, length in [(0, 16), (4, size)]:
        context, scratch = gpu.context(), gpu.library.array(np.zeros(size + 16, "uint8"))
        context.workspace, context.workspace_bytes = gpu.pointer(scratch[start:]), length
        status, y = evaluate(gpu, table, x, context)
        refused = status == gpu.lib.PACE_ERROR_ARGUMENT
        assert_same_bits(y, np.full_like(x, 77) if refused else oracle.evaluate(x, coeffs, points))
        assert not gpu.library.numpy(scratch)[start + length :].any()


@pytest.mark.gpu
def test_coefficient_gradients_need_their_workspace(gpu, rng):
    coeffs, points = random_table(rng, 4, 1)
    x, sums = (gpu.array(gpu.library.array(each)) for each in (points, coeffs))
    status = gpu.lib.pace_gradient(
        gpu.table(coeffs, points), x, x, gpu.ffi.NULL, sums, gpu.context()
    )
    assert status == gpu.lib.PACE_ERROR_ARGUMENT
    assert b"workspace" in gpu.ffi.string(gpu.lib.pace_last_error())


@pytest.mark.gpu
def test_host_pointers_do_not_break_the_context(gpu, host, rng):
    coeffs, points = random_table(rng, 4, 1)
    x = random_values(rng, 100)
    status, _ = evaluate(gpu, host.table(coeffs, points), x, gpu.context())
    assert status in (gpu.lib.PACE_OK, gpu.lib.PACE_ERROR_ARGUMENT)  # some GPUs can read them
    status, y = evaluate(gpu, gpu.table(coeffs, points), x, gpu.context())
    gpu.check(status)
    assert_same_bits(y, oracle.evaluate(x, coeffs, points))


@pytest.mark.gpu
@pytest.mark.pooled
def test_uploading_and_capture_without_the_runtime(gpu):
    (stream, handle), context = gpu.library.new_stream(), gpu.context()
    context.stream, capturing = gpu.ffi.cast("void*", handle), gpu.ffi.new("int32_t*", -1)
    source, target = np.arange(9, dtype="uint8"), gpu.library.array(np.zeros(9, "uint8"))
    upload = (gpu.pointer(target), gpu.pointer(source), 9, context)
    gpu.check(gpu.lib.pace_upload(*upload))
    source[:] = 0
    gpu.check(gpu.lib.pace_synchronize(context, 0))
    gpu.check(gpu.lib.pace_is_capturing(context, capturing))
    assert (gpu.library.numpy(target).tolist(), capturing[0]) == (list(range(9)), 0)
    with gpu.library.capture(stream):
        gpu.check(gpu.lib.pace_is_capturing(context, capturing))
        assert (gpu.lib.pace_upload(*upload), capturing[0]) == (gpu.lib.PACE_ERROR_CAPTURE, 1)


@pytest.mark.gpu
@pytest.mark.pooled
def test_events_and_graphs_tell_when_memory_is_free(gpu):
    (stream, handle), context = gpu.library.new_stream(), gpu.context()
    context.stream = gpu.ffi.cast("void*", handle)
    use, finished = gpu.ffi.new("pace_use*"), gpu.ffi.new("int32_t*")

    def is_finished():
        gpu.check(gpu.lib.pace_is_finished(gpu.context(), use, finished))
        return finished[0]

    gpu.check(gpu.lib.pace_note_use(context, use, 1))
    stream.synchronize()
    assert use.event != gpu.ffi.NULL
    stream.begin_capture()
    assert is_finished()
    gpu.check(gpu.lib.pace_note_use(context, use, 1))
    graph = stream.end_capture()
    assert (is_finished(), use.graphs, use.event) == (0, 1, gpu.ffi.NULL)
    del graph
    deadline = time.monotonic() + 10
    while not is_finished() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert is_finished()
