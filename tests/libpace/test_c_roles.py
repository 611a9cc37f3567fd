"""Tables in their roles: what the row operations apply, and pace_evaluate gives on request."""

import functools

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits

POWERS = {"reciprocal": -1.0, "rsqrt": -0.5}
COUNTS = [50, 5000]  # below and above the count from which the CPU works in batches


@functools.cache
def unit_table(name, domain=None, dtype="float16"):
    return pypace.fit(name, domain, pieces=8, degree=2, dtype=dtype, arithmetic="pace")


@pytest.mark.parametrize("role", POWERS)
@pytest.mark.parametrize("domain", [(1, 2), (1, 4), (0.01, 0.05), (300, 1500)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inputs_are_scaled_into_a_table_s_range(c, role, domain, dtype):
    fitted, power = pypace.fit(role, domain, pieces=32, degree=4), POWERS[role]
    table = c.fitted(fitted, dtype)
    for count in COUNTS:
        x = np.logspace(-15, 15, count).astype(dtype)
        np.testing.assert_allclose(c.in_role(table, role, x), x**power, rtol=1e-5)
        slope = power * oracle.wide(x) ** (power - 1)
        np.testing.assert_allclose(c.in_role(table, role, x, 1), slope, rtol=1e-3)
        inside = np.linspace(*domain, count).astype(dtype)
        assert_same_bits(c.in_role(table, role, inside), fitted(inside))


@pytest.mark.parametrize("role", POWERS)
@pytest.mark.parametrize("domain", [None, (1, 4)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nothing_overflows_float16(c, role, domain, dtype):
    fitted, power = unit_table(role, domain), POWERS[role]
    table = c.fitted(fitted, dtype, domain)
    x = np.logspace(-15, 15, 999).astype(dtype)
    np.testing.assert_allclose(c.in_role(table, role, x), x**power, rtol=5e-3)
    slope = power * oracle.wide(x) ** (power - 1)
    np.testing.assert_allclose(c.in_role(table, role, x, 1), slope, rtol=0.1)
    inside = np.linspace(1, 4, 999).astype(dtype)
    expected = fitted(oracle.round_to(inside, "float16")).astype(dtype)
    assert_same_bits(c.in_role(table, role, inside), expected)


@pytest.mark.parametrize("format", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("count", [*COUNTS, 2**18])
def test_the_hardware_s_exp_is_zero_below_its_domain(c, format, count):
    fitted = unit_table("exp", (-8, 0), format)
    table = c.fitted(fitted, "float32", (-8, 0))
    x = np.float32([*np.linspace(-12, 0, count), -8, -1e9, -np.inf])
    rounded = oracle.round_to(np.maximum(x, -8), format)
    expected = np.where(x < -8, 0, fitted(rounded).astype("float32"))
    assert_same_bits(c.in_role(table, "exp", x), expected)
    slopes = c.in_role(table, "exp", x, 1)
    assert not slopes[x < -8].any()
    assert_same_bits(slopes[x >= -8], c.in_role(table, "exp", np.float32(rounded), 1)[x >= -8])
    np.testing.assert_allclose(slopes[x >= -8], np.exp(x[x >= -8]), atol=0.1)
    assert np.isnan(c.in_role(table, "exp", np.float32([np.nan]))).all()


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_range_reduced_exp_is_itself(c, order):
    table = c.fitted(pypace.fit("exp", pieces=8, degree=4), "float32")
    x = np.float32([*np.linspace(-80, 0, 999), -200, -np.inf])
    assert_same_bits(c.in_role(table, "exp", x, order), c.in_role(table, None, x, order))


@pytest.mark.parametrize("width", [40, 1000, 128256])
@pytest.mark.parametrize("hardware", [False, True])
def test_softmax_applies_the_roles(c, rng, width, hardware):
    if hardware:
        exp = c.fitted(unit_table("exp", (-8, 0)), "float32", (-8, 0))
        reciprocal = c.fitted(unit_table("reciprocal"), "float32")
    else:
        exp = c.fitted(pypace.fit("exp", (-8, 0), pieces=4, degree=2), "float32")
        reciprocal = c.fitted(pypace.fit("reciprocal", (1, 2), pieces=2, degree=1), "float32")
    x = np.float32(rng.normal(0, 1, (18, width)) * np.resize([0, 1, 9], (18, 1)))
    weights = c.in_role(exp, "exp", x - x.max(-1, keepdims=True))
    sums = np.float32(oracle.wide(weights).sum(-1, keepdims=True))
    array, out = c.library.array(x), c.library.array(np.zeros_like(x))
    c.check(c.lib.pace_softmax(exp, reciprocal, c.array(array), -1, c.array(out), c.context()))
    expected = weights * c.in_role(reciprocal, "reciprocal", sums)
    np.testing.assert_allclose(c.library.numpy(out), expected, rtol=2e-3 if hardware else 1e-5)


@pytest.mark.parametrize("size", [1e-6, 300, 1e12])
@pytest.mark.parametrize("width", [2, 512])
def test_a_variance_beyond_float16(backend, size, width):
    signs = np.resize(np.float32([1, -1]), (20, width))
    y = pypace.layer_norm(backend.array(signs * size), eps=0, rsqrt=unit_table("rsqrt"))
    np.testing.assert_allclose(backend.numpy(y), signs, rtol=2e-3)


@pytest.mark.parametrize("format", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("count", [*COUNTS, 2**19])
@pytest.mark.parametrize("name", ["gelu", "rsqrt"])
def test_an_activation_on_the_hardware_takes_any_dtype(c, host, rng, name, dtype, format, count):
    fitted = unit_table(name, dtype=format)
    table, exact = c.fitted(fitted, dtype), host.fitted(fitted, "float64")
    x = oracle.round_to(np.r_[0, -0.0, np.inf, -np.inf, rng.normal(0, 3, count)], dtype)
    rounded = oracle.round_to(x, format)
    assert_same_bits(c.in_role(table, "activation", x), oracle.round_to(fitted(rounded), dtype))
    slopes = host.in_role(exact, "activation", oracle.wide(rounded[4:50]), 1)
    actual = oracle.wide(c.in_role(table, "activation", x, 1)[4:50])
    np.testing.assert_allclose(actual, slopes, rtol=1e-5 if x.itemsize > 2 else 8e-3, atol=1e-5)
