"""Tables with columns, and origins, under JAX's transformations and on several devices."""

import numpy as np
import pytest

import pypace
from helpers import assert_same_bits, random_values
from jax_helpers import assert_close, compiled_text, default_device, jax, jnp

POINTS = np.float32([-4, -1, 0.25, 1.5, 4])


def reference(x, coeffs, axis):
    x = x[..., None] if axis is None else jnp.moveaxis(x, axis, -1)
    piece, y = jnp.searchsorted(POINTS[1:-1], x, side="right"), 0
    for k in range(coeffs.shape[1]):
        y = y * (x - jnp.asarray(POINTS)[piece]) + coeffs[piece, k, jnp.arange(coeffs.shape[2])]
    return y if axis is None else jnp.moveaxis(y, -1, axis)


def ours(x, coeffs, axis):
    return pypace.pwpa(x, coeffs, POINTS, origins=POINTS[:-1], axis=axis)


def inputs(rng):
    return jnp.asarray(random_values(rng, (8, 3))), jnp.asarray(random_values(rng, (4, 3, 3)) / 8)


def loss(function, axis):
    return lambda x, coeffs: jnp.sin(function(x, coeffs, axis)).sum()


TRANSFORMS = {
    "both": lambda f: jax.grad(f, (0, 1)),
    "x": jax.grad,
    "coeffs": lambda f: jax.grad(f, 1),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "twice in reverse": lambda f: jax.jacrev(jax.grad(f, (0, 1)), (0, 1)),
    "vmap": lambda f: lambda x, c: jax.vmap(jax.grad(f, (0, 1)), (0, None))(jnp.stack([x, -x]), c),
}


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(rng, axis, name):
    found, expected = (jax.jit(TRANSFORMS[name](loss(f, axis))) for f in (ours, reference))
    arrays = inputs(rng)
    assert_close(found(*arrays), expected(*arrays), 1e-4)


@pytest.mark.parametrize("axis", [None, 1])
def test_a_table_gives_numpys_bits(rng, axis):
    x, coeffs = inputs(rng)
    table = pypace.Table(coeffs, POINTS, origins=POINTS[:-1])
    for y in (table(x, axis=axis), ours(x, coeffs, axis)):
        assert_same_bits(np.asarray(y), table(np.asarray(x), axis=axis))
    gradient = jax.grad(lambda x: jnp.sin(table(x, axis=axis)).sum())(x)
    assert_close(gradient, jax.grad(loss(reference, axis))(x, coeffs), 1e-5)
    with pytest.raises(ValueError, match=r"\(8, 3\); expected a length of 3"):
        table(x, axis=0)


def test_a_batch_of_scalar_tables(rng):
    x, coeffs = inputs(rng)
    found = jax.vmap(jax.grad(loss(ours, None), (0, 1)), (1, 2), (1, 2))(x, coeffs)
    assert_close(found, jax.grad(loss(reference, 1), (0, 1))(x, coeffs), 1e-5)


def test_origins_have_no_gradient(rng):
    x, coeffs = inputs(rng)
    with pytest.raises(ValueError, match="origins has no gradient"):
        jax.grad(lambda o: pypace.pwpa(x, coeffs, POINTS, origins=o).sum())(jnp.zeros(4))


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_x_stays_sharded(rng, axis, kind):
    devices = jax.devices("cpu")
    mesh = jax.sharding.Mesh(devices, ("a",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    x, coeffs = (np.asarray(array) for array in inputs(rng))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))
    gradient = jax.value_and_grad(loss(ours, axis), (0, 1))
    with jax.set_mesh(mesh):
        assert len(ours(sharded, coeffs, axis).addressable_shards[0].data) == 8 // len(devices)
        assert "all-gather" not in compiled_text(gradient, sharded, coeffs)
        found = jax.jit(gradient)(sharded, coeffs)
    assert_close(found, gradient(jnp.asarray(x), jnp.asarray(coeffs)), 1e-5)
