"""One of two JAX processes on this machine, with two CPU devices each: jax_ranks.py PORT RANK."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

import pypace

# JAX has no setting for it, and Gloo would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(jax.devices(), ("a",))


def spread(array, *axes):
    sharding = jax.NamedSharding(mesh, jax.P(*axes))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def check(result, expected):
    assert not result.is_fully_addressable
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])


# Small integers, so that sums are exact.
host_x = np.arange(-8, 8, dtype=np.float32)
host_coeffs, host_points = np.float32([[2, 1], [3, -1]]), np.float32([-9, 0, 9])
right = host_x >= 0
y = np.where(right, 3 * host_x - 1, 2 * host_x + 1)
x, coeffs, points = spread(host_x, "a"), spread(host_coeffs), spread(host_points)

table = pypace.Table(coeffs, points)
if rank == 0:  # placing a plan must not wait for the other process
    check(table(x), y)
check(jax.jit(table)(x), y)
check(pypace.pwpa(x, host_coeffs, host_points), y)

backward = jax.jit(jax.grad(lambda *arrays: pypace.pwpa(*arrays).sum(), (0, 1)))
for_x, for_coeffs = backward(x, coeffs, points)
check(for_x, np.where(right, 3, 2))
check(for_coeffs, np.float32([[-36, 8], [28, 8]]))

local_x = jax.device_put(host_x, jax.local_devices()[1])
np.testing.assert_array_equal(pypace.pwpa(local_x, coeffs, points), y)
with np.testing.assert_raises_regex(ValueError, "index 1"):
    pypace.pwpa(x, coeffs, spread(host_points[::-1]))
print("passed")
