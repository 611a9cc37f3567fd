"""What a call allocates, and counts past 32 bits."""

import gc
import tracemalloc

import numpy as np
import pytest

import libraries
import oracle
from calls import STEPS, each_way, evaluator, main_ways
from helpers import random_table, run_python

MEGABYTE = 2**20


def require_gpu_memory(cupy, size):
    if cupy.cuda.runtime.memGetInfo()[0] < size + 2**30:
        pytest.skip("not enough GPU memory")


@each_way
def test_x_is_not_copied_on_the_host(rng, way):
    function = evaluator(way, libraries.get("numpy"), *random_table(rng, 16, 3))
    x = np.ones((1024, 2048), "float32")[::-1, ::2]
    function(x[:1])
    tracemalloc.start()
    y = function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.nbytes <= peak < y.nbytes + MEGABYTE


@pytest.mark.gpu
@each_way
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_call_takes_its_result_and_a_bounded_workspace(rng, way, dtype):
    library = libraries.get("cupy")
    function = evaluator(way, library, *random_table(rng, 256, 3))
    extra = []
    for count in (2**24, 2**26):
        x = library.cupy.zeros(2 * count, dtype)[::2]
        function(x)
        pool = library.cupy.cuda.MemoryPool()
        with library.cupy.cuda.using_allocator(pool.malloc):
            y = function(x)
        library.synchronize()
        extra.append(pool.total_bytes() - y.nbytes)
    assert 0 <= extra[1] <= extra[0] < 2 * MEGABYTE


@pytest.mark.gpu
@pytest.mark.pooled
@main_ways
def test_pytorch_results_come_from_its_allocator(rng, way):
    library = libraries.get("torch-cuda")
    cuda, function = library.torch.cuda, evaluator(way, library, *random_table(rng, 256, 3))
    x = library.torch.zeros(4096, 4096, device="cuda")[:, ::2].T
    function(x)
    gc.collect()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    y = function(x)
    assert y.nbytes <= cuda.max_memory_allocated() - before < y.nbytes + 2 * MEGABYTE


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["host", "table"])
def test_the_call_after_running_out_of_gpu_memory(way):
    library = libraries.get("cupy")
    cuda, x = library.cupy.cuda, library.array(np.full(2**17, 2.5, "float32"))
    for room in (1, x.nbytes):  # for nothing, then for only one of the table and the result
        function, pool = evaluator(way, library, *STEPS), cuda.MemoryPool()
        pool.set_limit(size=room)
        with cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
            function(x)
        assert (library.numpy(function(x)) == 30).all()


def test_limits_are_refused_under_a_memory_cap():
    """Broadcast arrays take no memory, unless they are converted before being measured."""
    program = """
import resource, ml_dtypes, numpy as np, pypace, pytest
fit, from_words = pypace.fit, pypace.hardware.from_words
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)

def refused(function, *arguments, **options):
    with pytest.raises(ValueError, match=r"\\d"):
        function(*arguments, **options)

for dtype in ("float32", "bfloat16", "int8", ">f8"):
    huge = lambda *shape: np.broadcast_to(np.ones(1, dtype), shape)
    n = 2**32
    for table in [(huge(n, 4), huge(n + 1)), (huge(2, n), huge(3)), ([[1]], huge(n))]:
        refused(pypace.Table, *table)
        refused(pypace.pwpa, [0.0], *table)
    refused(pypace.Table, [[1]], [0, 1], origins=huge(2**32))
refused(fit, "gelu", pieces=2**32)
refused(fit, "gelu", degree=2**32)
refused(from_words, [0], dtype="float32", degree=2**32, pieces=2**32)
print(pypace.pwpa(0.5, [[2, 0]], [0, 1]))
"""
    assert run_python("-c", program) == "1.0\n"


@main_ways
def test_offsets_past_32_bits_on_the_host(way):
    """The pages in between are never touched, so they take no memory."""
    room = np.zeros(2**32 + 64, "uint8").view("float32")
    x, out = room[:: 2**29], room[1 :: 2**29].copy()
    x[:] = [1, 2, 3]
    function = evaluator(way, libraries.get("numpy"), np.float32([[2, 0]]), np.float32([0, 1]))
    assert function(x, out=out).tolist() == [2, 4, 6]
    function(out, out=x)
    assert x.tolist() == [4, 8, 12]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "count"), [("float32", 2**31 + 8), ("float16", 2**32 + 8)], ids=["2^31", "2^32"]
)
def test_more_elements_than_32_bits_count(rng, dtype, count):
    library = libraries.get("cupy")
    cupy, size = library.cupy, count * np.dtype(dtype).itemsize
    require_gpu_memory(cupy, 2 * size)
    table = random_table(rng, 16, 3)
    usual, last = oracle.evaluate(np.array([0, 1], dtype), *table)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        x, out = cupy.zeros(count, dtype), cupy.empty(count, dtype)
        library.assign(x[-1:], library.array(np.ones(1, dtype)))
        find_others = cupy.ElementwiseKernel(
            "T y, T usual", "raw int32 seen", "if (!(y == usual)) seen[0] = 1", "find_others"
        )
        for way, strided in [("aos", False), ("base", False), ("table", False), ("table", True)]:
            out.data.memset_async(0xFF, size)
            # Reversing the rows of both leaves each answer in its place.
            views = [flat.reshape(-1, 8)[::-1] if strided else flat for flat in (x, out)]
            evaluator(way, library, *table)(views[0], out=views[1])
            seen = cupy.zeros(1, "int32")
            find_others(out[:-1], usual, seen)
            assert seen.get() == 0, way
            assert out[-1:].get() == last, way
    del x, out, views
    pool.free_all_blocks()
