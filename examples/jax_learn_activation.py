"""Trains a small network in JAX whose activation is a piecewise polynomial that it also learns.

The batch is sharded over all of JAX's devices. To try several on a CPU, set JAX_NUM_CPU_DEVICES=4.
"""

import jax
import jax.numpy as jnp

import pypace

Parameters = dict[str, jax.Array]

COEFFS, POINTS = pypace.fit("tanh", pieces=8, degree=1).to_pwpa()


def loss(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
    hidden = pypace.pwpa(x @ parameters["first"] + parameters["bias"], parameters["coeffs"], POINTS)
    return jnp.mean((hidden @ parameters["second"] - y) ** 2)


@jax.jit
def train(parameters: Parameters, x: jax.Array, y: jax.Array) -> tuple[Parameters, jax.Array]:
    def step(parameters: Parameters, _: None) -> tuple[Parameters, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(parameters, x, y)
        return jax.tree.map(lambda p, g: p - 0.03 * g, parameters, gradients), value

    return jax.lax.scan(step, parameters, length=500)


def main() -> None:
    first, bias, second = jax.random.normal(jax.random.key(0), (3, 16))
    parameters = {
        "first": first[None],
        "bias": bias,
        "second": second[:, None] / 4,
        "coeffs": jnp.asarray(COEFFS),
    }
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    x = jnp.linspace(-2, 2, 64 * mesh.size)[:, None]
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    trained, losses = train(parameters, x, jnp.sin(2 * x))
    change = jnp.abs(trained["coeffs"] - parameters["coeffs"]).max()
    print(f"{mesh.size} device(s): loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(f"the activation's coefficients moved by up to {change:.3f}")


if __name__ == "__main__":
    main()
