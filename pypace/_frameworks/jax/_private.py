"""Every private name of JAX that pypace uses. All serve sharded arrays alone."""

from __future__ import annotations

import contextlib
from typing import Any

import jax

if jax.__version_info__ < (0, 10):
    raise ImportError(f"pypace needs JAX 0.10 or later, but this is {jax.__version__}")


def lower_with_devices(primitive: Any) -> None:
    """Lets a primitive's lowering use `custom_partitioning` on several devices.

    Without the name, that lowering raises JAX's own error, and one device works as before.
    """
    with contextlib.suppress(ImportError):
        from jax._src.dispatch import prim_requires_devices_during_lowering

        prim_requires_devices_during_lowering.add(primitive)


def devices_and_tiles(sharding: Any, ndim: int) -> tuple[tuple[Any, ...], Any]:
    """A sharding's devices in order, and XLA's own description of it."""
    try:
        return tuple(sharding._device_assignment), sharding._to_xla_hlo_sharding(ndim)
    except AttributeError as error:
        raise RuntimeError(
            f"sharding needs a name that JAX {jax.__version__} lacks ({error}): upgrade pypace"
        ) from None


def sharding_of_tiles(devices: tuple[Any, ...], tiles: Any) -> Any:
    """The sharding for a grid of indices into `devices`, whose last axis holds the replicas."""
    from jax.extend.sharding import GSPMDSharding
    from jaxlib.xla_client import HloSharding, OpSharding

    hlo = HloSharding.subgroup_with_device_ordering(tiles, [OpSharding.Type.REPLICATED])
    return GSPMDSharding(devices, hlo)
