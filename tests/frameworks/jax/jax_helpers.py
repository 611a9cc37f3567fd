"""What the JAX tests share. Importing it skips them where JAX is missing."""

import re

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return jax.devices(request.param)[0]


@pytest.fixture(autouse=True)
def default_device(request):
    """`device` for the tests that ask for it, and the CPU for the others."""
    asked = "device" in request.fixturenames
    with jax.default_device(request.getfixturevalue("device") if asked else jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Wraps a function in `jax.jit`, or leaves it."""
    return jax.jit if request.param == "jit" else lambda function: function


def plain_pwpa(x, coeffs, points):
    """In JAX's own operations, whose derivatives are the reference."""
    rows = jnp.asarray(coeffs)[(x[..., None] >= points[1:-1]).sum(-1)]
    y = rows[..., 0]
    for power in range(1, rows.shape[-1]):
        y = y * x + rows[..., power]
    return y


def assert_close(actual, expected, tolerance=1e-5):
    """Trees of arrays, to a tolerance that is relative to each array's largest value."""
    leaves = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for got, wanted in zip(*leaves, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=0))


def compiled_text(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


def custom_calls(text):
    return sorted(re.findall(r'custom_call_target="(\w+)"', text))
