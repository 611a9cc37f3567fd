"""How many threads a call uses, and that its bits do not depend on them."""

import os
import textwrap
from pathlib import Path

import pytest

from helpers import run, run_python

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")

PRELUDE = """
import ctypes, os
import numpy as np
import pypace

spy = ctypes.CDLL(os.environ["LD_PRELOAD"].split()[-1])
started, refuse = (ctypes.c_int.in_dll(spy, n) for n in ("threads_started", "refuse_threads"))
cpus = sorted(os.sched_getaffinity(0))
rng = np.random.default_rng(0)
coeffs, points = rng.random((40, 4), "float32"), np.linspace(0, 1, 41, dtype="float32")
table, x = pypace.Table(coeffs, points), rng.random(2**21 + 77, "float32")

def threads_of(call):
    before = started.value
    call()
    return 1 + started.value - before

os.environ["OMP_NUM_THREADS"] = "1"
expected = table(x)
os.environ["OMP_NUM_THREADS"] = "2"
"""


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    spy = tmp_path_factory.mktemp("spy") / "count_threads.so"
    run(["cc", "-shared", "-fPIC", Path(__file__).parent / "count_threads.c", "-o", spy, "-ldl"])
    env = {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {spy}", "OMP_NUM_THREADS": "2"}

    def check(script):
        code = PRELUDE + textwrap.dedent(script) + "print('done')"
        assert run_python("-c", code, env=env, timeout=120) == "done\n"

    return check


def test_omp_num_threads_and_affinity_are_limits(check):
    check("""
        os.sched_setaffinity(0, cpus[:2])
        for setting, count in {"1": 1, "2": 2, "1,4": 1, "64": 2, "": 2, "0": 2, "many": 2}.items():
            os.environ["OMP_NUM_THREADS"] = setting
            assert threads_of(lambda: table(x)) == count, setting
        del os.environ["OMP_NUM_THREADS"]
        assert threads_of(lambda: table(x)) == 2
        assert threads_of(lambda: table(x[:10000])) == 1
        os.sched_setaffinity(0, cpus[:1])
        assert threads_of(lambda: table(x)) == 1
    """)


def test_threads_that_cannot_start_lose_nothing(check):
    check("""
        refuse.value = 1
        out = np.zeros_like(x)
        assert threads_of(lambda: table(x, out=out)) == 2
        assert np.array_equal(out, expected)
    """)


def test_a_fork_during_another_threads_call(check):
    check("""
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        stop = threading.Event()
        def keep_calling():
            while not stop.is_set():
                table(x)
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                out = np.zeros_like(x)
                threads = threads_of(lambda: table(x, out=out))
                os._exit(threads != 2 or not np.array_equal(out, expected))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


def test_the_gil_is_released(check):
    """With switching put off, the watcher sees a half-written result only if the call lets go."""
    check("""
        import sys, threading, time
        os.environ["OMP_NUM_THREADS"] = "1"
        sys.setswitchinterval(100)
        out, seen = np.zeros_like(x), threading.Event()
        def watch():
            while not (out[0] != 0 and out[-1] == 0):
                time.sleep(1e-4)
            seen.set()
        threading.Thread(target=watch, daemon=True).start()
        while not seen.is_set():
            out[0] = out[-1] = 0
            pypace.pwpa_base(x, coeffs, points, out=out)
    """)


def test_beside_pytorchs_threads_with_the_same_bits(check):
    pytest.importorskip("torch")
    check("""
        import torch
        exp, reciprocal, rsqrt = map(pypace.fit, ("exp", "reciprocal", "rsqrt"))
        tiny = pypace.Table(np.float32([[1e-40, 0]]), np.float32([0, 1]))
        v = torch.from_numpy(x[:2**21]).view(-1, 512)
        c = torch.tensor(coeffs, dtype=torch.float64, requires_grad=True)
        calls = [
            lambda: table(v),
            lambda: table(v[:, 3:400]),
            lambda: tiny(v).view(torch.int32),
            lambda: pypace.softmax(v, exp=exp, reciprocal=reciprocal),
            lambda: pypace.softmax(v, 0, exp=exp, reciprocal=reciprocal),
            lambda: pypace.layer_norm(v.view(-1, 32), rsqrt=rsqrt),
            lambda: torch.autograd.grad(pypace.pwpa(v, c, points), c, v)[0],
        ]
        for call in calls:
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_flush_denormal(False)
            alone = call()
            os.environ["OMP_NUM_THREADS"] = "2"
            torch.set_flush_denormal(True)
            torch.nn.functional.gelu(v)
            assert torch.equal(call(), alone)
            assert threads_of(call) >= 2
        assert torch.get_num_threads() == 2
    """)
