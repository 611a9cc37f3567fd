"""Runs a call shard by shard, where XLA left alone would gather its operands.

It works on XLA's own description of a sharding. A `PartitionSpec` cannot express all that XLA
comes up with, after a reshape for example.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata

from pypace._binding import VERSION
from pypace._frameworks.jax._private import devices_and_tiles, sharding_of_tiles
from pypace._frameworks.jax.call import Call, Operands

if TYPE_CHECKING:
    from numpy.typing import NDArray

Launch = Callable[..., list[Any]]

_ALL_DEVICES = "pypace_devices"


def outside_any_mesh() -> Any:
    """A context in which the caller's `jax.set_mesh` has no effect on types."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def partitions(sharding: Any) -> tuple[Any, ...]:
    """The mesh axes along each dimension. JAX 0.10.0 has no `spec.partitions`."""
    return tuple(sharding.spec.update(reduced=frozenset(), unreduced=frozenset()))


def with_aligned_types(function: Callable[[Operands], Any], operands: Operands) -> Any:
    """`function(operands)`, with x and the gate sharded alike on explicit axes, the rest whole."""
    types = {name: jax.typeof(array) for name, array in operands.items()}
    for name, type_ in types.items():
        if axes := type_.sharding.spec.unreduced | type_.manual_axis_type.unreduced:
            raise ValueError(
                f"{name} is unreduced along the mesh axes {set(axes)}, but pypace's functions are "
                "not linear: add up its parts first"
            )
    like_x = {name: types[name].sharding for name in ("x", "gate") if name in types}
    target = next((each for each in like_x.values() if any(partitions(each))), like_x["x"])
    for name, type_ in types.items():
        whole = type_.sharding.spec.update(partitions=[None] * type_.ndim)
        sharding = target if name in like_x else type_.sharding.update(spec=whole)
        # The gradient of such an array would come out multiplied by the number of devices.
        if type_.sharding.spec.reduced - sharding.spec.reduced:
            raise ValueError("x and gate must be marked as reduced along the same mesh axes")
        if sharding.spec != type_.sharding.spec:
            operands = operands | {name: jax.sharding.reshard(operands[name], sharding)}
    return function(operands)


class _Tiling(NamedTuple):
    """How x is spread over devices."""

    devices: tuple[Any, ...]
    grid: NDArray[np.int64]
    """Indices into `devices`, along x's axes and then one of replicas."""

    @classmethod
    def of(cls, array: Any, ndim: int) -> _Tiling:
        """The tiling of an array's first `ndim` axes."""
        sharding = array.sharding or jax.sharding.SingleDeviceSharding(jax.devices()[0])
        devices, hlo = devices_and_tiles(sharding, len(array.shape))
        if not hlo.is_tiled():
            return cls(devices, np.arange(len(devices)).reshape(*[1] * ndim, -1))
        counts = hlo.tile_assignment_dimensions()[:ndim]
        return cls(devices, np.reshape(hlo.tile_assignment_devices(), (*counts, -1)))

    @property
    def counts(self) -> tuple[int, ...]:
        """Of shards along each of x's axes."""
        return self.grid.shape[:-1]

    def whole_along(self, axes: Sequence[int]) -> _Tiling:
        """With replicas in place of the shards along these axes."""
        counts = [1 if axis in axes else count for axis, count in enumerate(self.counts)]
        grid = np.moveaxis(self.grid, axes, range(-len(axes), 0))
        return self._replace(grid=grid.reshape(*counts, -1))

    def sharding(self, shared_dims: int, ndim: int) -> Any:
        """For an array whose first dimensions are x's, and which is whole along the others."""
        grid = self.grid.reshape(*self.counts[:shared_dims], *[1] * (ndim - shared_dims), -1)
        return sharding_of_tiles(self.devices, np.ascontiguousarray(grid, np.int64))

    def peers(self, batch: int) -> list[list[int]]:
        """Groups of devices that between them hold one copy of the same members of the batch."""
        axes = range(batch, len(self.counts))
        grid = np.moveaxis(self.grid, axes, range(-len(axes), 0))
        groups: list[list[int]] = grid.reshape(-1, math.prod(self.counts[batch:])).tolist()
        return groups

    def without_padding(self, shard: Any, shape: Sequence[int]) -> Any:
        """Zeroes the arbitrary values with which XLA fills up uneven shards."""
        positions = np.unravel_index(np.argsort(self.grid, axis=None), self.grid.shape)
        for axis, count in enumerate(self.counts):
            if shape[axis] % count:
                lengths = np.maximum(shape[axis] - positions[axis] * shard.shape[axis], 0)
                length = jnp.asarray(lengths)[jax.lax.axis_index(_ALL_DEVICES)]
                indices = jax.lax.broadcasted_iota(length.dtype, shard.shape, axis)
                shard = jnp.where(indices < length, shard, 0)
        return shard


def _choose_tiling(call: Call, arrays: Sequence[Any]) -> _Tiling:
    """The finest among the operands and results that are shaped like x, with whole rows."""
    named = zip(call.operands + call.results, arrays, strict=False)
    ndim = len(arrays[0].shape)
    tilings = [_Tiling.of(array, ndim) for name, array in named if call.is_like_x(name)]
    if call.operation.has_axis:
        tilings = [each.whole_along([len(each.counts) + call.options.axis]) for each in tilings]
    finest = max(tilings, key=lambda tiling: math.prod(tiling.counts))
    if call.sums and finest.grid.size < len(finest.devices):
        # In a shard_map over part of a mesh, XLA does not say which devices would have to add up.
        return finest.whole_along(range(call.batch, len(finest.counts)))
    return finest


def _shardings(call: Call, tiling: _Tiling, names: Sequence[str], arrays: Any) -> tuple[Any, ...]:
    return tuple(
        tiling.sharding(call.shared_dims(name, len(tiling.counts)), len(array.shape))
        for name, array in zip(names, arrays, strict=True)
    )


def _infer(call: Call, _mesh: Any, operands: Any, results: Any) -> list[Any]:
    return list(_shardings(call, _choose_tiling(call, operands), call.results, results))


def _partition(call: Call, launch: Launch, _mesh: Any, operands: Any, results: Any) -> Any:
    tiling = _choose_tiling(call, [*operands, *results])

    def launch_and_add(*shards: Any) -> list[Any]:
        # Under an explicit mesh JAX would write shardings that XLA refuses inside a shard.
        with outside_any_mesh():
            if not (call.sums and math.prod(tiling.counts[call.batch :]) > 1):
                return launch(*shards)
            cleared = [
                tiling.without_padding(shard, operands[0].shape) if call.is_like_x(name) else shard
                for name, shard in call.named(shards).items()
            ]
            peers = tiling.peers(call.batch)
            return [
                jax.lax.psum(part, _ALL_DEVICES, axis_index_groups=peers)
                if like in call.sums
                else part
                for like, part in zip(call.results, launch(*cleared), strict=True)
            ]

    return (
        jax.sharding.Mesh(np.array(tiling.devices), (_ALL_DEVICES,)),
        launch_and_add,
        list(_shardings(call, tiling, call.results, results)),
        _shardings(call, tiling, call.operands, operands),
    )


def _rule(call: Call, operands: Sequence[Any]) -> SdyShardingRule:
    """Which dimensions go together, for Shardy to carry shardings through the call."""
    x_ndim, arrays = operands[0].ndim, call.named(operands)
    whole = [f"x{x_ndim + call.options.axis}"] if call.operation.has_axis else []

    def mapping(name: str) -> ArrayMapping:
        shared = call.shared_dims(name, x_ndim)
        rank = x_ndim + 1 if name == "values" else arrays[name].ndim
        own = [f"own{len(whole)}_{dim}" for dim in range(shared, rank)]
        whole.extend(own)
        return ArrayMapping(*[f"x{dim}" for dim in range(shared)], *own)

    mappings = tuple(map(mapping, call.operands)), tuple(map(mapping, call.results))
    return SdyShardingRule(*mappings, need_replication_factors=tuple(whole))


def on_shards(call: Call, launch: Launch, *operands: Any) -> Any:
    """`launch(*operands)`, which is traced again for the shape of a shard."""
    partitioned = custom_partitioning(lambda *arrays: launch(*arrays))
    partitioned.def_partition(
        functools.partial(_partition, call, launch),
        functools.partial(_infer, call),
        decode_shardings=False,
        sharding_rule=_rule(call, operands),
    )
    # The program holds only the address of these callbacks, which a later call's may get too. So
    # it must also say what they do, or the persistent cache could return that other call's code.
    identity = repr((VERSION, call._replace(marks=())))
    with set_xla_metadata(pace_call=hashlib.sha256(identity.encode()).hexdigest()):
        return partitioned(*operands)
