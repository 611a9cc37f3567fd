"""Settings and fixtures for the whole suite. The helper modules beside this file are importable."""

import contextlib
import os
import zlib

# JAX reads these once, when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import numpy as np
import pytest

pytest.register_assert_rewrite("helpers")

import libraries  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--without-pools",
        action="store_true",
        help="allocate each GPU array on its own, so that compute-sanitizer sees its ends",
    )
    parser.addoption("--leak-calls", type=int, default=1000, help="calls in each test for leaks")


@pytest.fixture(autouse=True)
def _pools(request):
    marker = request.node.get_closest_marker
    with contextlib.ExitStack() as stack:
        if request.config.getoption("--without-pools") and marker("gpu") and not marker("pooled"):
            for name in ("cupy", "torch-cuda"):
                stack.enter_context(libraries.get(name).without_pool())
        yield


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not libraries.gpu_count():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


def _library_fixture(*names):
    @pytest.fixture(scope="session", params=libraries.params(*names))
    def fixture(request):
        return libraries.get(request.param)

    return fixture


# Every array library on every device.
library = _library_fixture("numpy", "torch-cpu", "torch-cuda", "cupy")
# One library for each back end of libpace, for tests of the kernels rather than the adapters.
backend = _library_fixture("numpy", "cupy")
gpu_library = _library_fixture("torch-cuda", "cupy")
torch_library = _library_fixture("torch-cpu", "torch-cuda")


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    """The name of a dtype. NumPy knows "bfloat16" once ml_dtypes is imported."""
    return request.param


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
