"""Memory that calls and tables must give back. `--leak-calls 1000000` makes a long run."""

import gc
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import libraries
import pypace
from helpers import random_table

pytestmark = pytest.mark.pooled


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_many_calls_with_a_new_table_each(library, rng, request, record_property):
    parts, x = random_table(rng, 16, 3), library.array(np.ones(8, "float32"))
    arrays, lasting = [library.array(part) for part in parts], pypace.Table(*parts)
    other = library.new_stream()[0] if library.on_gpu else None

    def memory_after(calls):
        for call in range(calls):
            table = pypace.Table(*parts)
            table(x), lasting(x), pypace.pwpa(x, *arrays)
            if call % 8 == 0:
                table(x, stream=other), pypace.pwpa(x, *parts)
        library.synchronize()
        gc.collect()
        return np.array([resident_bytes(), library.reserved_bytes()])

    calls = request.config.getoption("--leak-calls")
    before = memory_after(calls // 10)
    on_host, on_gpu = (memory_after(calls) - before).tolist()
    record_property("growth in bytes, host and GPU", (on_host, on_gpu))
    assert on_host < 2**23
    assert on_gpu <= 2**25 * library.on_gpu  # dropped tables that two streams have used


@pytest.mark.gpu
def test_dropped_tables_give_their_gpu_memory_back(rng):
    library = libraries.get("cupy")
    x, table = library.array(np.ones(8, "float32")), random_table(rng, 4096, 15)
    pool = library.cupy.cuda.MemoryPool()
    with library.cupy.cuda.using_allocator(pool.malloc):
        for _ in range(300):
            pypace.Table(*table)(x)
    library.synchronize()
    assert pool.total_bytes() < 150 * table[0].nbytes


def test_calls_and_tables_leak_no_host_memory(rng):
    table, x = random_table(rng, 16, 3), np.ones(8, "float32")

    def growth(calls):
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(calls):
            pypace.Table(*table)(x)
            pypace.pwpa(x, *table)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before

    tracemalloc.start()
    # The interpreter's own tables grow now and then; a leak would show in every round.
    leaks = all(growth(500) >= 8 * 500 for _ in range(6))
    tracemalloc.stop()
    assert not leaks
