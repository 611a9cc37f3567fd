"""Two GPUs, full memory and late kernels, on mocks that need no GPU."""

import sys
from pathlib import Path

import pytest

from helpers import ROOT, run, run_python

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "scenario",
    [
        "x_on_the_gpu_that_is_not_current",
        "one_table_on_both_gpus",
        "arrays_on_different_gpus",
        "tables_dropped_in_flight",
        "foreign_arrays_dropped_in_flight",
        "a_stream_chosen_with_use_stays_current",
        "dropped_tables_leak_nothing_and_never_stop_the_device",
        "a_graph_keeps_its_table_until_it_is_gone",
        "a_producer_of_unknown_stream_finds_its_result_ready",
        "out_of_memory_at_every_allocation",
        "threads_on_their_own_streams_and_gpus",
    ],
)
def test_pypace(scenario):
    assert run_python("-m", "mock_gpus.scenarios", scenario, cwd=HERE.parent) == "survived\n"


def test_libpace_launches_on_the_calls_gpu_and_restores_the_current_one(tmp_path):
    source, driver = ROOT / "libpace" / "src", tmp_path / "libcuda.so.1"
    sources = HERE / "launcher.cpp", source / "cuda" / "runtime.cu", source / "failure.cpp"
    includes = [f"-I{folder}" for folder in (HERE, source, ROOT / "libpace" / "include")]
    defines = ['-DPACE_CUDA_ARCHITECTURES="mock"', "-DPACE_LOADS_IN_FLIGHT=2", "-DPACE_PREFETCH=1"]
    shared = ["-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver]
    run(["c++", "-std=c++17", *includes, *defines, *shared, "-x", "c++", *sources, "-ldl"])
    program = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).run())"
    assert run([sys.executable, "-c", program, driver]) == "0\n"
