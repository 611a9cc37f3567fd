"""Streams, CUDA graphs and devices.

A stalled stream that then writes x shows whether a call is ordered after it: work queued anywhere
else would read the old x.
"""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import LARGE, MEDIUM, SMALL, STEPS, each_way, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values
from producers import CUDA, Foreign, Handmade

STALL_CYCLES = 60_000_000

pytestmark = pytest.mark.pooled


class Job:
    """A table and an x of zeros, whose real values wait in `source`."""

    def __init__(self, library, rng, count=MEDIUM, dtype="float32"):
        self.library, self.table = library, random_table(rng, 16, 3)
        pattern = random_values(rng, 997, dtype)
        self.expected = np.resize(oracle.evaluate(pattern, *self.table), count)
        self.source = library.array(np.resize(pattern, count))
        self.x = library.array(np.zeros(count, dtype))
        library.stall(1)
        library.synchronize()

    def write_x_late(self, cycles=STALL_CYCLES):
        self.library.stall(cycles)
        self.library.assign(self.x, self.source)

    def check(self, y):
        self.library.synchronize()
        assert_same_bits(self.library.numpy(y), self.expected)


@each_way
def test_the_current_stream_is_used(gpu_library, rng, way):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    function = evaluator(way, gpu_library, *job.table)
    function(job.x)
    with gpu_library.use(stream):
        job.write_x_late()
        y = function(job.x)
    job.check(y)


@main_ways
@pytest.mark.parametrize("form", ["object", "integer", "protocol"])
def test_a_given_stream_is_used(gpu_library, rng, way, form):
    job, (stream, handle) = Job(gpu_library, rng), gpu_library.new_stream()
    function = evaluator(way, gpu_library, *job.table)
    function(job.x)
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with gpu_library.use(stream):
        job.write_x_late()
    y = function(job.x, stream={"object": stream, "integer": handle, "protocol": protocol}[form])
    job.check(y)


@main_ways
def test_stream_zero_is_the_default_stream(gpu_library, rng, way):
    job, (other, _) = Job(gpu_library, rng), gpu_library.new_stream()
    function = evaluator(way, gpu_library, *job.table)
    function(job.x)
    job.write_x_late()
    with gpu_library.use(other):
        y = function(job.x, stream=0)
    job.check(y)


def test_scratch_and_results_belong_to_the_given_stream(gpu_library, rng):
    """Memory freed on the current stream is reused at once, while the given one is stalled."""
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    function = evaluator("aos", gpu_library, *job.table)
    other = evaluator("aos", gpu_library, *random_table(rng, 16, 3))
    function(job.x, stream=stream)
    with gpu_library.use(stream):
        job.write_x_late()
    function(job.x, stream=stream)  # its result is dropped before it is written
    y = function(job.x, stream=stream)
    bystander = other(job.source)
    job.check(y)
    assert_same_bits(gpu_library.numpy(bystander), gpu_library.numpy(other(job.source)))


def test_the_host_does_not_wait(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    functions = [evaluator(way, gpu_library, *job.table) for way in ("aos", "base", "table")]
    coeffs = gpu_library.array(job.table[0])
    with gpu_library.use(stream):
        for cycles in (1, 10 * STALL_CYCLES):  # the first round loads kernels and fills the pool
            gpu_library.synchronize()
            job.write_x_late(cycles)
            for function in functions:
                y = function(job.x)
            pypace.aos2soa(coeffs)
        assert not gpu_library.is_idle(stream)
    job.check(y)


def test_a_table_first_used_on_a_busy_stream_is_ready_on_another(gpu_library, rng):
    job = Job(gpu_library, rng)
    (busy, _), (idle, _) = gpu_library.new_stream(), gpu_library.new_stream()
    table = pypace.Table(*job.table)
    with gpu_library.use(busy):
        job.write_x_late()
        first = table(job.x)
    with gpu_library.use(idle):
        second = table(job.source)
    job.check(first)
    job.check(second)


def test_a_table_dropped_while_its_kernel_is_queued(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    table = pypace.Table(*job.table)
    table(job.x)  # the copy is allocated on the default stream, and used on another
    with gpu_library.use(stream):
        job.write_x_late(4 * STALL_CYCLES)
        y = table(job.x)
    del table
    gc.collect(0)
    successors = [pypace.Table(*random_table(rng, 16, 3)) for _ in range(4)]
    for successor in successors:
        successor(job.source)
    job.check(y)


@pytest.mark.gpu
@pytest.mark.parametrize("names", [("cupy", "torch-cuda"), ("torch-cuda", "cupy")], ids="+".join)
def test_another_librarys_stream_is_ordered_before_and_after(rng, names):
    ours, other = map(libraries.get, names)
    job, (stream, _), (other_stream, _) = Job(ours, rng), ours.new_stream(), other.new_stream()
    real, points = map(other.array, job.table)
    zeros, coeffs = (other.array(np.zeros_like(job.table[0])) for _ in range(2))
    other.stall(1), other.synchronize()
    with ours.use(stream), other.use(other_stream):
        for cycles in (1, STALL_CYCLES):  # the first round loads kernels and fills the pool
            other.stall(2 * cycles)
            other.assign(coeffs, real)
            y = pypace.pwpa(job.source, coeffs, points)
            job.write_x_late(cycles)
            late = pypace.pwpa(job.x, coeffs, points)
            other.assign(coeffs, zeros)
            job.check(y), job.check(late)


@pytest.mark.parametrize("producer", ["foreign", "jax"])
def test_a_dlpack_table_dropped_while_its_kernel_is_queued(gpu_library, rng, producer):
    if producer == "jax":
        jax = pytest.importorskip("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA plugin")

    def export(values):
        if producer == "jax":
            return jax.device_put(values).block_until_ready()
        return Foreign(gpu_library.array(values))

    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    for cycles in (1, 10 * STALL_CYCLES):  # the first round loads kernels and fills the pool
        gpu_library.synchronize()
        table = list(map(export, job.table))
        with gpu_library.use(stream):
            job.write_x_late(cycles)
            y = pypace.pwpa(job.x, *table)
        del table
        successors = [export(np.zeros_like(part)) for part in job.table * 4]
        job.check(y)
        del y, successors


def test_a_graph_of_pwpa_takes_a_dlpack_table(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    cupy = libraries.get("cupy")
    table = [Handmade(cupy.array(part), part.shape, device=CUDA) for part in job.table]
    pypace.pwpa(job.x, *table)
    with gpu_library.capture(stream) as replay:
        pypace.pwpa(job.source, *table, out=job.x)
    replay()
    job.check(job.x)
    job.check(pypace.pwpa(job.source, *table))


@pytest.mark.gpu
def test_cupys_per_thread_stream_with_a_pytorch_table():
    ours, other = libraries.get("cupy"), libraries.get("torch-cuda")
    with ours.cupy.cuda.Stream.ptds:
        assert pypace.pwpa(ours.array(np.ones(1)), *map(other.array, STEPS)).tolist() == [20]


def test_a_host_table_may_change_once_the_call_returns(gpu_library, rng):
    job = Job(gpu_library, rng)
    job.write_x_late()
    y = pypace.pwpa(job.x, *job.table)
    for part in job.table:
        part[...] = 0
    job.check(y)


@pytest.mark.parametrize("way", ["aos", "soa", "base", "table"])
@pytest.mark.parametrize(
    ("count", "dtype"), [(SMALL, "float64"), (MEDIUM, "float32"), (LARGE, "float16")]
)
def test_a_graph_replays_on_new_values(gpu_library, rng, way, count, dtype):
    job, (stream, _) = Job(gpu_library, rng, count, dtype), gpu_library.new_stream()
    function = evaluator(way, gpu_library, *job.table)
    with gpu_library.use(stream):
        function(job.x)
    with gpu_library.capture(stream) as replay:
        y = function(job.x)
    gpu_library.assign(job.x, job.source)
    gpu_library.synchronize()
    replay()
    job.check(y)


@pytest.mark.parametrize(("way", "count"), [("aos", MEDIUM), ("table", 2**25)])
def test_a_graph_keeps_its_workspace_from_later_arrays(gpu_library, rng, way, count):
    job, (stream, _) = Job(gpu_library, rng, count), gpu_library.new_stream()
    function, ones = evaluator(way, gpu_library, *job.table), np.ones(2**12, "uint8")
    with gpu_library.use(stream):
        function(job.source, out=job.x)
        with gpu_library.capture(stream) as replay:
            function(job.source, out=job.x)
        later = [gpu_library.array(ones) for _ in range(2**10)]  # they fill the pool's gaps
        replay(), replay()
        assert all(gpu_library.numpy(array).all() for array in later)
    job.check(job.x)


def test_a_graph_of_pwpa_replays_on_a_new_table(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    arrays = [gpu_library.array(part) for part in random_table(rng, 16, 3)]
    pypace.pwpa(job.source, *arrays)
    with gpu_library.capture(stream) as replay:
        pypace.pwpa(job.source, *arrays, out=job.x)
    for array, part in zip(arrays, job.table, strict=True):
        gpu_library.assign(array, gpu_library.array(part))
    gpu_library.synchronize()
    replay()
    job.check(job.x)


def test_a_host_table_cannot_be_captured(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    table = pypace.Table(*job.table)
    table(job.x)
    pypace.pwpa(job.x, *job.table)
    with gpu_library.capture(stream) as replay:
        with pytest.raises((RuntimeError, ValueError), match="Table"):
            pypace.pwpa(job.source, *job.table)
        y = table(job.source)
    replay()
    job.check(y)


@pytest.mark.parametrize("at_home", [True, False])
@pytest.mark.parametrize("way", ["plain", "gated", "dispatched"])
def test_a_graph_outlives_its_table(gpu_library, rng, way, at_home):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    table, watching = pypace.Table(*job.table), contextlib.nullcontext()
    options = {"gate": gpu_library.array(np.ones(MEDIUM, "float32"))} if way == "gated" else {}
    if way == "dispatched":
        watching = pytest.importorskip("torch").device("cuda")  # Any mode will do.
    home = {"stream": stream} if at_home else {}
    with watching:
        table(job.x, **options, **home)
        with gpu_library.capture(stream) as replay:
            y = table(job.source, **options)
    del table
    gc.collect(0)
    successors = [pypace.Table(*random_table(rng, 16, 3)) for _ in range(8)]
    for successor in successors:
        successor(job.x, **home)
    gpu_library.synchronize()
    replay()
    job.check(y)


def test_dropping_many_tables_does_not_break_another_threads_capture(gpu_library, rng):
    job, cupy = Job(gpu_library, rng), libraries.get("cupy")
    (capturing, _), streams = cupy.new_stream(), [gpu_library.new_stream()[0] for _ in range(2)]
    values, doubling = cupy.array(np.ones(2)), pypace.Table([[2, 0]], [0, 1])
    doubling(values)

    def drop_tables():
        large = np.ones((2**14, 16), "float32"), np.arange(2**14 + 1.0)
        for table in (pypace.Table(*large) for _ in range(50)):
            for stream in streams:
                table(job.x, out=job.x, stream=stream)

    drop_tables()  # This fills the pool, as no thread may call cudaMalloc during the capture.
    gpu_library.synchronize()
    with cupy.capture(capturing) as replay, ThreadPoolExecutor(1) as pool:
        doubling(values, out=values)
        pool.submit(drop_tables).result()
    replay()
    assert values.tolist() == [2, 2]


def test_dropping_a_table_does_not_break_a_capture(gpu_library, rng):
    job, (stream, _) = Job(gpu_library, rng), gpu_library.new_stream()
    table, dropped = pypace.Table(*job.table), pypace.Table(*STEPS)
    with gpu_library.use(stream):
        table(job.x)
        dropped(job.x)
    with gpu_library.capture(stream) as replay:
        del dropped
        y = table(job.source)
    replay()
    job.check(y)


def test_a_first_call_does_not_break_another_streams_capture(gpu_library, rng):
    job, cupy = Job(gpu_library, rng), libraries.get("cupy")
    (stream, _), (capturing, _) = gpu_library.new_stream(), cupy.new_stream()
    dropped, table, values = pypace.Table(*STEPS), pypace.Table(*job.table), cupy.array(np.ones(2))
    dropped(job.x), dropped(job.x, stream=stream), dropped(values)
    doubling = pypace.Table([[2, 0]], [0, 1])
    doubling(values)
    del dropped
    with cupy.capture(capturing) as replay:
        doubling(values, out=values)
        y = table(job.source, stream=stream)
    replay()
    job.check(y)
    assert values.tolist() == [2, 2]


@pytest.mark.gpu
@main_ways
def test_a_cupy_stream_chosen_with_use_stays_current(way):
    library = libraries.get("cupy")
    function, x = evaluator(way, library, *STEPS), library.array(np.ones(4))
    (chosen, _), given = library.new_stream(), library.new_stream()
    try:
        chosen.use()
        for stream in (*given, 0):
            function(x, stream=stream)
            assert library.cupy.cuda.get_current_stream() is chosen
    finally:
        library.cupy.cuda.Stream.null.use()


@pytest.mark.gpu
def test_cupys_async_allocator_frees_on_the_given_stream(rng):
    library = libraries.get("cupy")
    cuda, (stream, _) = library.cupy.cuda, library.new_stream()
    with cuda.using_allocator(cuda.malloc_async):
        y = pypace.Table(*STEPS)(library.array(np.ones(4)), stream=stream)
    assert y.data.mem.stream_ref() is stream


@pytest.mark.gpu
@each_way
def test_x_on_a_gpu_that_is_not_current(way):
    if libraries.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    library = libraries.get("cupy")
    with library.cupy.cuda.Device(1):
        x, function = library.array(np.float32([0.5, 2.5])), evaluator(way, library, *STEPS)
    y = function(x)
    assert (y.device.id, library.cupy.cuda.runtime.getDevice()) == (1, 0)
    assert library.numpy(y).tolist() == [10, 30]
