"""Each operation as a JAX primitive, with every rule but those for derivatives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from pypace._frameworks.jax import ffi
from pypace._frameworks.jax._private import lower_with_devices
from pypace._frameworks.jax.call import NUMBERS, Call, Operands
from pypace._frameworks.jax.sharding import on_shards
from pypace._ops import OPERATIONS, Operation


def new_primitive(name: str) -> Any:
    """A primitive with a list of results, whose lowering may use `on_shards`."""
    primitive = Primitive(f"pace_{name}")
    primitive.multiple_results = True

    def run_eagerly(*operands: Any, call: Call, **parameters: Any) -> Any:
        # Without its marks, one compiled program serves all tables of the same sizes and modes.
        return xla.apply_primitive(primitive, *operands, call=call._replace(marks=()), **parameters)

    primitive.def_impl(run_eagerly)
    lower_with_devices(primitive)
    return primitive


def bind(call: Call, operands: Operands) -> Operands:
    """The results of the call's operation."""
    operation = call.operation
    names = [name for name in (*operation.inputs, *operation.tables, *NUMBERS) if name in operands]
    call = call._replace(operands=tuple(names))
    results = KERNELS[operation].bind(*_varying_alike([operands[n] for n in names]), call=call)
    return dict(zip(call.results, results, strict=True))


def cast(array: Any, dtype: Any) -> Any:
    """As `astype`, which narrows to float32 once the `jax.enable_x64` that made an array ends."""
    with jax.enable_x64():
        return array.astype(dtype)


def _result_types(*types: Any, call: Call) -> list[Any]:
    return [call.named(types)[like].update(weak_type=False) for like in call.results]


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


def _lower(platform: str, *operands: Any, call: Call) -> list[Any]:
    results = on_shards(call, functools.partial(ffi.launch, call, platform), *operands)
    types = _result_types(*map(jax.typeof, operands), call=call)
    return [cast(result, type_.dtype) for result, type_ in zip(results, types, strict=True)]


def _batch(axis: Any, operands: Any, mapped: Any, *, call: Call) -> Any:
    """One larger call where the table is shared; else the handler loops over the batch."""
    arrays, dims, plans = call.named(operands), call.named(mapped), call.operation.tables
    for name, mark in zip(plans, call.marks, strict=False):
        if (dim := dims.pop(name)) is not None:
            arrays[name] = _marked_plan(jnp.moveaxis(arrays[name], dim, 0), mark)
    given = {name: dim for name, dim in dims.items() if dim is not None}
    if not given:
        return list(bind(call, arrays).values()), [None] * len(call.results)

    if call.sums or not all(map(call.is_like_x, given)):
        moved, place = [name for name in arrays if name not in plans], 0
        call = call._replace(batch=call.batch + 1)
    else:
        moved, place = list(filter(call.is_like_x, arrays)), call.batch
        if not call.operation.on_rows:  # Any place after the batch will do, and this needs no copy.
            place = max(place, next(iter(given.values())))
    for name in moved:
        if name in given:
            arrays[name] = jnp.moveaxis(arrays[name], given[name], place)
        else:
            size, mesh_axis = axis.size, axis.explicit_mesh_axis
            arrays[name] = batching.broadcast(arrays[name], size, place, mesh_axis)
    return list(bind(call, arrays).values()), [place] * len(call.results)


def _new_kernel(operation: Operation) -> Any:
    ffi.register(operation.function)
    primitive = new_primitive(operation.name)
    primitive.def_abstract_eval(_result_types)
    batching.fancy_primitive_batchers[primitive] = _batch
    for platform in ffi.PLATFORMS:
        lowering = mlir.lower_fun(functools.partial(_lower, platform))
        mlir.register_lowering(primitive, lowering, platform=platform)
    return primitive


KERNELS = {operation: _new_kernel(operation) for operation in OPERATIONS}
