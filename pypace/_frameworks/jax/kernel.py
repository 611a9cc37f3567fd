"""A libpace function as a JAX primitive, with every rule but those for derivatives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from pypace._frameworks.jax import ffi
from pypace._frameworks.jax.call import LIKE_X, PLANS, Arrays, Call, Role
from pypace._frameworks.jax.sharding import on_shards


def new_primitive(name: str) -> Any:
    """A primitive with a list of results, whose lowering may use `on_shards`."""
    primitive = Primitive(f"pace_{name}")
    primitive.multiple_results = True
    primitive.def_impl(
        lambda *operands, call: xla.apply_primitive(primitive, *operands, call=call.unmarked())
    )
    prim_requires_devices_during_lowering.add(primitive)
    return primitive


def cast(array: Any, dtype: Any) -> Any:
    """As `astype`, which narrows to float32 once the `jax.enable_x64` that made an array ends."""
    with jax.enable_x64():
        return array.astype(dtype)


def result_types(*types: Any, call: Call) -> list[Any]:
    like = {Role.OUT: types[0], Role.SUMS: call.named(types[: len(call.operands)]).get(Role.COEFFS)}
    return [like[role].update(weak_type=False) for role in call.results]


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, marks each array as varying along the mesh axes that any does.

    The transpose of that mark is what adds a table's gradient across shards.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [
        jax.lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]


def _marked_plan(rows: Any, mark: bytes) -> Any:
    """The plan among those of a batch, or zeros if no member needs it.

    Under `vmap`, `cond` runs every branch on every member. The branches share the arrays that they
    keep for the backward pass, so a member that took another one may hold any bytes there.
    """
    ours = (rows[:, rows.shape[1] - len(mark) :] == np.frombuffer(mark, np.uint8)[None]).all(1)
    return jnp.max(jnp.where(ours[:, None], rows, 0), 0, initial=0)


class Kernel:
    def __init__(self, operation: str) -> None:
        ffi.register(operation)
        self._operation = operation
        self.primitive = new_primitive(operation)
        self.primitive.def_abstract_eval(result_types)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        for platform in ffi.PLATFORMS:
            lowering = mlir.lower_fun(functools.partial(self._lower, platform))
            mlir.register_lowering(self.primitive, lowering, platform=platform)

    def __call__(self, call: Call, arrays: Arrays) -> Any:
        """The list of the call's results. Arrays that are None are left out."""
        roles = tuple(sorted(role for role, array in arrays.items() if array is not None))
        operands = _varying_alike([arrays[role] for role in roles])
        return self.primitive.bind(*operands, call=call._replace(operands=roles))

    def _lower(self, platform: str, *operands: Any, call: Call) -> list[Any]:
        launch = functools.partial(ffi.launch, self._operation, call, platform)
        results = on_shards(self._operation, call, launch, *operands)
        types = result_types(*map(jax.typeof, operands), call=call)
        return [cast(result, type_.dtype) for result, type_ in zip(results, types, strict=True)]

    def _batch(self, axis: Any, operands: Any, mapped: Any, *, call: Call) -> Any:
        """One larger call where the table is shared; else the handler loops over the batch."""
        arrays, dims = call.named(operands), call.named(mapped)
        for role, table in zip(PLANS, call.tables, strict=False):
            if (dim := dims.pop(role, None)) is not None:
                arrays[role] = _marked_plan(jnp.moveaxis(arrays[role], dim, 0), table.mark)
        given = {role: dim for role, dim in dims.items() if dim is not None}
        if not given:
            return self(call, arrays), [None] * len(call.results)

        if Role.SUMS in call.results or any(role not in LIKE_X for role in given):
            moved, place = [role for role in arrays if role not in PLANS], 0
            call = call._replace(batch=call.batch + 1)
        else:
            moved, place = [role for role in arrays if role in LIKE_X], call.batch
            if call.axis is None:  # any place after the batch will do, and this one needs no copy
                place = max(place, next(iter(given.values())))
        for role in moved:
            if role in given:
                arrays[role] = jnp.moveaxis(arrays[role], given[role], place)
            else:
                size, mesh_axis = axis.size, axis.explicit_mesh_axis
                arrays[role] = batching.broadcast(arrays[role], size, place, mesh_axis)
        return self(call, arrays), [place] * len(call.results)
