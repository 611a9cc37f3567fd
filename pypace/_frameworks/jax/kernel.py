"""Each operation as a JAX primitive, with every rule but those for derivatives."""

from __future__ import annotations

import functools
import math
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
from pypace._frameworks.jax.sharding import on_shards, partitions
from pypace._ops import CHANNELS, OPERATIONS, SCALAR, Operation
from pypace._ops.operation import batch_becomes_columns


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


def result_types(*types: Any, call: Call, **_: Any) -> list[Any]:
    """Any types beyond those of the call's operands are ignored."""
    x, named = types[0], call.named(types[: len(call.operands)])
    if "values" in call.results:
        sharding = x.sharding.update(
            spec=x.sharding.spec.update(partitions=(*partitions(x.sharding), None))
        )
        named["values"] = x.update(shape=(*x.shape, call.tables[0].columns), sharding=sharding)
    return [named[like].update(weak_type=False) for like in call.results]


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


def _launch(call: Call, platform: str, *operands: Any) -> list[Any]:
    """The results on one device. A batch of scalar tables becomes one table with columns."""
    arrays, table, batch = call.named(operands), call.tables[0], call.batch
    x, coeffs = arrays["x"], arrays.get("coeffs")
    if not (
        batch
        and call.shares_points
        and call.operation in SCALAR
        and coeffs is not None
        and coeffs.dtype != np.uint8
        and not any(map(jax.export.is_symbolic_dim, x.shape))
        and batch_becomes_columns(table, coeffs.size, x.shape[batch:], platform == "cuda")
    ):
        return ffi.launch(call, platform, *operands)
    columns = math.prod(x.shape[:batch])
    sizes = (table.pieces, table.degree + 1)[:: -1 if table.soa else 1]
    flat = [
        jnp.moveaxis(array.reshape(columns, *sizes), 0, -1)
        if name == "coeffs"
        else array.reshape(columns, *array.shape[batch:])[0 if name in NUMBERS else ...]
        for name, array in arrays.items()
    ]
    along = call._replace(
        operation=CHANNELS[SCALAR.index(call.operation)],
        tables=(table._replace(columns=columns),),
        options=call.options._replace(axis=0),
        batch=0,
    )
    return [
        (jnp.moveaxis(result, -1, 0) if like == "coeffs" else result).reshape(arrays[like].shape)
        for like, result in zip(call.results, ffi.launch(along, platform, *flat), strict=True)
    ]


def _lower(platform: str, *operands: Any, call: Call) -> list[Any]:
    results = on_shards(call, functools.partial(_launch, call, platform), *operands)
    types = result_types(*map(jax.typeof, operands), call=call)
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
        shares_points = call.shares_points and not given.keys() & NUMBERS[1:]
        call = call._replace(batch=call.batch + 1, shares_points=shares_points)
    else:
        moved, place = list(filter(call.is_like_x, arrays)), call.batch
        if not (call.operation.has_axis or call.operation.has_values):
            # Any place after the batch will do, and this one needs no copy.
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
    primitive.def_abstract_eval(result_types)
    batching.fancy_primitive_batchers[primitive] = _batch
    for platform in ffi.PLATFORMS:
        lowering = mlir.lower_fun(functools.partial(_lower, platform))
        mlir.register_lowering(primitive, lowering, platform=platform)
    return primitive


KERNELS = {operation: _new_kernel(operation) for operation in OPERATIONS.values()}
