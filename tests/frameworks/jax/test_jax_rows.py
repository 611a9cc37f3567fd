"""softmax, layer_norm and rms_norm on JAX arrays."""

import dataclasses
import functools

import numpy as np
import pytest

import pypace
from helpers import random_values
from jax_helpers import (
    assert_close,
    compiled_text,
    custom_calls,
    default_device,
    device,
    jax,
    jnp,
    run,
    x64,
)

NAMES = ["softmax", "layer_norm", "rms_norm"]
HARDWARE = {"arithmetic": "pace", "dtype": "float16", "pieces": 16, "degree": 2}


@functools.cache
def tables(**options):
    return {name: pypace.fit(name, **options) for name in ("exp", "reciprocal", "rsqrt")}


def approximate(name, **options):
    """The operation as a function of x, a weight and a bias."""
    exp, reciprocal, rsqrt = tables(**options).values()
    return {
        "softmax": lambda x, w, b: pypace.softmax(x, 0, exp=exp, reciprocal=reciprocal),
        "layer_norm": lambda x, w, b: pypace.layer_norm(x, w, b, rsqrt=rsqrt),
        "rms_norm": lambda x, w, b: pypace.rms_norm(x, w, rsqrt=rsqrt),
    }[name]


EXACT = {
    "softmax": lambda x, w, b: jax.nn.softmax(x, 0),
    "layer_norm": lambda x, w, b: jax.nn.standardize(x - x.mean(-1, keepdims=True)) * w + b,
    "rms_norm": lambda x, w, b: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
}


def arguments(rng, dtype="float32"):
    return [random_values(rng, shape, dtype) for shape in ((4, 7), 7, 7)]


def gradients(function):
    return jax.jit(jax.grad(lambda *a: jnp.sin(function(*a).astype(float)).sum(), (0, 1, 2)))


@pytest.mark.parametrize("name", NAMES)
def test_values_are_numpys_from_one_custom_call(device, name, dtype, rng):
    function, host = approximate(name), arguments(rng, dtype)
    with jax.enable_x64(dtype == "float64"):
        arrays = [jnp.asarray(array) for array in host]
        for result in (function(*arrays), jax.jit(function)(*arrays)):
            assert isinstance(result, jax.Array)
            assert_close(result, function(*host), float(jnp.finfo(dtype).eps) + 1e-6)
        text = compiled_text(function, *arrays)
    assert custom_calls(text) == [f"pace_{name}"]
    assert " fusion(" not in text


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_are_those_of_the_approximation(name, x64, rng):
    """The tables are so coarse that the exact functions' derivatives would fail."""
    from jax.test_util import check_grads

    function, arrays = approximate(name, pieces=1, degree=2), arguments(rng, "float64")
    check_grads(jax.jit(function), arrays, order=2, eps=1e-6)
    ours, exact = (gradients(f)(*arrays)[0] for f in (function, EXACT[name]))
    assert abs(ours - exact).max() > 1e-4


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({}, "float32", 1e-3),
        ({}, "bfloat16", 3e-2),
        ({"dtype": "float64"}, "float32", 1e-3),
    ],
    ids=["float32", "bfloat16", "float64-tables-without-x64"],
)
@pytest.mark.parametrize("name", NAMES)
def test_good_tables_give_nearly_the_exact_gradients(name, options, dtype, tolerance, rng):
    arrays = arguments(rng, dtype)
    exact = gradients(lambda *a: EXACT[name](*(array.astype(float) for array in a)))
    assert_close(gradients(approximate(name, **options))(*arrays), exact(*arrays), tolerance)


@pytest.mark.parametrize("axes", [(2, None, None), (1, 0, None), (None, None, 1)])
@pytest.mark.parametrize("name", NAMES)
def test_vmap(name, axes, rng):
    function, members = approximate(name), [arguments(rng) for _ in range(3)]
    for member in members:
        member[:] = [members[0][i] if axis is None else member[i] for i, axis in enumerate(axes)]
    stacked = [
        each[0] if axis is None else np.stack(each, axis)
        for each, axis in zip(zip(*members, strict=True), axes, strict=True)
    ]
    for f in (function, gradients(function)):
        expected = jax.tree.map(lambda *each: np.stack(each), *(f(*m) for m in members))
        assert_close(jax.vmap(f, axes)(*stacked), expected)


def test_each_branch_under_vmap_keeps_its_own_table(rng):
    rsqrt = tables()["rsqrt"]
    steeper = pypace.Table.from_definition(
        dataclasses.replace(rsqrt.definition, coeffs=rsqrt.local_coeffs * 2)
    )
    branches = [functools.partial(pypace.rms_norm, rsqrt=table) for table in (rsqrt, steeper)]
    row = random_values(rng, 7)
    gradient = jax.grad(lambda x, i: jax.lax.switch(i, branches, x).sum())
    first, second = jax.jit(jax.vmap(gradient))(np.stack([row, row]), np.arange(2))
    expected = jax.jit(jax.grad(lambda x: EXACT["rms_norm"](x, 1, 0).sum()))(row)
    assert_close([first, second], [expected, expected * 2], 1e-3)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -11])
def test_masked_entries_have_no_weight_and_no_gradient(device, mask):
    exp, reciprocal = pypace.fit("exp", (-10, 0)), tables()["reciprocal"]
    softmax = functools.partial(pypace.softmax, exp=exp, reciprocal=reciprocal)
    x = jnp.array([0.5, mask, 1.0])
    assert softmax(x)[1] == 0
    jacobian = jax.jit(jax.jacrev(softmax))(x)
    assert not jacobian[1].any()
    assert not jacobian[:, 1].any()
    assert_close(jacobian[::2, ::2], jax.jacrev(jax.nn.softmax)(x[::2]), 1e-2)


def test_layer_norms_gradient_is_accurate_at_a_large_mean(rng):
    x, weight, bias = arguments(rng)
    x = np.round(x * 8) / 8
    backward = gradients(approximate("layer_norm"))
    assert_close(backward(x + 2**20, weight, bias), backward(x, weight, bias))


@pytest.mark.parametrize("name", NAMES)
def test_backward_keeps_only_the_inputs(name, rng):
    x, weight, bias = map(jnp.asarray, arguments(rng))
    kept = jax.tree.leaves(jax.vjp(approximate(name), x, weight, bias)[1])
    floats = [array for array in kept if array.dtype == x.dtype]
    assert floats
    assert all(any(np.array_equal(a, given) for given in (x, weight, bias)) for a in floats)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("name", NAMES)
def test_empty_arrays(device, name, shape):
    x, weight = jnp.ones(shape), jnp.ones(shape[1])
    assert approximate(name)(x, weight, weight).shape == shape
    assert gradients(approximate(name))(x, weight, weight)[0].shape == shape


def test_errors(run):
    exp, reciprocal, rsqrt = tables().values()
    for call, error, message in [
        (lambda x: pypace.softmax(x, 2, exp=exp, reciprocal=reciprocal), ValueError, "axis 2"),
        (lambda x: pypace.softmax(x, exp=rsqrt, reciprocal=reciprocal), ValueError, "as exp"),
        (lambda x: pypace.layer_norm(x, bias=x, rsqrt=rsqrt), ValueError, r"bias.*\(2, 3\)"),
        (lambda x: pypace.rms_norm(x[0, 0], rsqrt=rsqrt), ValueError, "axis"),
        (lambda x: pypace.rms_norm(x.astype(int), rsqrt=rsqrt), TypeError, "int32"),
    ]:
        with pytest.raises(error, match=message):
            run(call)(jnp.ones((2, 3)))


def test_a_hardware_tables_gradient_is_that_of_its_unrounded_polynomial(rng):
    _, reciprocal, _ = tables().values()
    exp = tables(**HARDWARE)["exp"]
    x = np.round(random_values(rng, (4, 7)) * 64) / 64  # differences that float16 holds

    def jacobian(exp):
        return jax.jit(jax.jacfwd(lambda x: pypace.softmax(x, exp=exp, reciprocal=reciprocal)))(x)

    points = np.nextafter(exp.partition_points.astype(np.float32), np.inf)  # its ties go left
    # The slopes are not rounded, but the weights beside them are the unit's own float16 ones.
    assert_close(jacobian(exp), jacobian(pypace.Table(exp.local_coeffs, points)), 2**-9)
    arrays = arguments(rng)
    ours = gradients(approximate("rms_norm", **HARDWARE))
    assert_close(ours(*arrays), gradients(EXACT["rms_norm"])(*arrays), 2e-2)


def test_a_hardware_table_called_directly_refuses_another_dtype(run):
    table = tables(**HARDWARE)["rsqrt"]
    x = np.linspace(0.1, 9, 50, dtype=np.float16)
    np.testing.assert_array_equal(run(table)(jnp.asarray(x)), table(x))
    with pytest.raises(ValueError, match=r"float32.*float16"):
        run(table)(jnp.ones(3))
