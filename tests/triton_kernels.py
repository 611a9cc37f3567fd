"""Runs Triton kernels in the interpreter, and compiles them, where there is no GPU.

Triton decides at its import whether to interpret, so a test file runs itself again to do that.
"""

import contextlib
import os

import pytest
import triton
from triton.backends.compiler import GPUTarget

from helpers import run_python

IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETING else "cuda"

# The marks of a test that runs kernels, and of one that does not.
runs_kernels = (
    pytest.mark.filterwarnings("ignore::RuntimeWarning") if IS_INTERPRETING else pytest.mark.gpu
)
not_interpreted = pytest.mark.skipif(IS_INTERPRETING, reason="this run is the interpreter's")


def run_in_interpreter(test_file):
    options = "-q", "-x", "-m", "not gpu", "-p", "no:cacheprovider"
    assert "passed" in run_python(
        "-m", "pytest", *options, test_file, env={"TRITON_INTERPRET": "1"}
    )


class _AbsentGpu:
    """Enough of a driver for `kernel.warmup`, which compiles without running."""

    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return self._capability

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(capability):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", _AbsentGpu(capability))
        yield
