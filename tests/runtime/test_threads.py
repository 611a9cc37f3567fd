"""Threads and child processes."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oracle
import pypace
from calls import MEDIUM
from helpers import assert_same_bits, random_table, random_values, run_python

THREADS = 6


def in_threads(work):
    start = threading.Barrier(THREADS)

    def begin(index):
        start.wait()
        work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(begin, range(THREADS)))


def test_threads_race_to_a_tables_first_call(library, rng):
    coeffs, points = random_table(rng, 100, 3)
    tables = [pypace.Table(coeffs, points) for _ in range(8)]
    inputs = [random_values(rng, 997, dtype) for dtype in ("float32", "float16", "float64")]

    def work(index):
        x = inputs[index % len(inputs)]
        expected = np.resize(oracle.evaluate(x, coeffs, points), MEDIUM)
        with library.use(library.new_stream()[0]) if library.on_gpu else contextlib.nullcontext():
            array = library.array(np.resize(x, MEDIUM))
            for table in tables:
                assert_same_bits(library.numpy(table(array)), expected)

    in_threads(work)


def test_each_thread_keeps_its_own_table_and_errors(library):
    def work(index):
        x = library.array(np.zeros(MEDIUM, "float32"))
        bad_points = np.zeros(200)
        bad_points[100 + index] = np.nan
        for _ in range(20):
            assert (library.numpy(pypace.pwpa(x, [[index]], [0, 1])) == index).all()
            with pytest.raises(ValueError, match=str(100 + index)):
                pypace.pwpa(x, np.ones((199, 1)), bad_points)

    in_threads(work)


def test_threads_repeat_calls_while_the_cache_of_them_overflows(library):
    table = pypace.Table([[2.0, 0.0]], [0, 1])

    def work(index):
        with library.use(library.new_stream()[0]) if library.on_gpu else contextlib.nullcontext():
            for count in range(1, 100):
                x = library.array(np.full(count, index, "float32"))
                for y in [table(x, gate=x) for _ in range(3)]:
                    assert (library.numpy(y) == 2 * index**2).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        in_threads(work)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_after_a_large_call(method):
    program = f"""
import multiprocessing, numpy as np, pypace
table, x = pypace.Table([[2.0, 1.0]], [0, 1]), np.ones(2**21)
table(x)
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    print(np.unique(pool.apply(table, [x])))
"""
    assert run_python("-c", program, env={"OMP_NUM_THREADS": "2"}, timeout=60) == "[3.]\n"
