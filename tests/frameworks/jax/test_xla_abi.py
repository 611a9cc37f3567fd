"""The XLA structs that we declare ourselves, and the calls that we write for GPUs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import pypace
from helpers import ROOT, random_table, run
from jax_helpers import jax


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_sizes_and_offsets_are_jaxlibs():
    folders = [f"-I{jax.ffi.include_dir()}", f"-I{ROOT / 'libpace' / 'xla'}"]
    source = Path(__file__).with_name("check_abi.cpp")
    assert run(["c++", "-std=c++17", "-fsyntax-only", *folders, source]) == ""


@pytest.mark.skipif("cuda" not in pypace.build_info().backends, reason="built without CUDA")
def test_on_a_gpu_a_workspace_is_an_extra_result(rng):
    coeffs, points = random_table(rng, 16, 3)

    def results(function, count):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct((count,), np.float32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        (line,) = (line for line in text.splitlines() if "custom_call @pace_evaluate" in line)
        assert "backend = 1 " in line
        return line.rpartition("->")[2].count("tensor<")

    assert results(pypace.Table(coeffs, points), 100) == 1
    assert results(lambda x: pypace.pwpa(x, coeffs, points), 100) == 1
    assert results(lambda x: pypace.pwpa(x, coeffs, points), 2**28) == 2
