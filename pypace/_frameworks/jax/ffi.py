"""The custom calls to the handlers in libpace/xla, on arrays that one device holds."""

from __future__ import annotations

import ctypes
import functools
from importlib.resources import files
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pypace._binding import CPU, VERSION, build_info, ffi, lib, new_context
from pypace._frameworks.jax.call import NUMBERS, Call
from pypace._ops.launch import workspace_bytes
from pypace._ops.operation import ArrayType
from pypace._spec.dtypes import arithmetic_dtype

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""JAX's names for them when it lowers, and when it registers."""

_WORKSPACE_SLOT = 12
_ANY_COUNT = 2**40
"""The workspace for so many elements serves any number."""

_handlers = ctypes.CDLL(str(files("_libpace") / "libpace_xla.so"))


@functools.cache
def register(function: str) -> None:
    handler = jax.ffi.pycapsule(getattr(_handlers, f"pace_xla_{function}"))
    for platform in PLATFORMS.values():
        jax.ffi.register_ffi_target(f"pace_{function}", handler, platform=platform)


@functools.cache
def _gpus() -> tuple[int, ...]:
    """The ordinals that a program may run on; 0 for one that is lowered for another machine."""
    build_info()  # This starts libpace's CUDA runtime, so that no graph capture has to.
    ordinals = [d.local_hardware_id for d in jax.local_devices() if d.platform == "gpu"]
    return tuple(ordinal or 0 for ordinal in ordinals) or (0,)


def _workspace_bytes(call: Call, table: Any, x: Any, context: Any) -> int:
    table = ffi.new("pace_table*", table[0])
    table.plan = "coeffs" not in call.operands  # Only whether there is a plan counts.
    shape = x.shape[call.batch :]
    if any(map(jax.export.is_symbolic_dim, shape)):
        width = shape[-1] if call.operation.on_rows and call.sums else 1
        if jax.export.is_symbolic_dim(width):
            raise ValueError("the gradient of a norm's weight or bias needs rows of a fixed width")
        shape = _ANY_COUNT // max(width, 1), width
    return workspace_bytes(call.operation, table, ArrayType(shape, x.dtype.name), context)


def _slots(call: Call) -> list[int]:
    """What each operand and result is for, numbered as in libpace/xla/handlers.c."""
    operation = call.operation
    numbered = enumerate(operation.inputs), enumerate(operation.tables, 4), enumerate(NUMBERS, 6)
    slots = {name: slot for names in numbered for slot, name in names}
    results = [9 + operation.results.index(like) for like in call.results]
    return [slots[name] for name in call.operands] + results


def launch(call: Call, platform: str, *operands: Any) -> list[Any]:
    """The call's results. Sums are left in the arithmetic dtype, for adding across devices."""
    x, options, types = operands[0], call.options, []
    for like in call.results:
        model = call.named(operands).get(like, x)
        dtype = arithmetic_dtype(model.dtype.name) if like in call.sums else model.dtype
        types.append(jax.ShapeDtypeStruct(call.shape_of(like, operands), dtype))
    if x.size == 0 or call.tables[0].columns == 0:
        with jax.enable_x64():
            return [jnp.zeros(result.shape, result.dtype) for result in types]

    flags = call.tables[0].linear_scan * lib.PACE_LINEAR_SCAN
    contexts = [new_context(each, 0, flags) for each in (_gpus() if platform == "cuda" else [CPU])]
    members = call.operation.table_members(options)
    structs = [table.new_struct(**members) for table in call.tables]
    slots = _slots(call)
    if platform == "cuda" and (
        size := max(_workspace_bytes(call, structs[0], x, context) for context in contexts)
    ):
        slots.append(_WORKSPACE_SLOT)
        types.append(jax.ShapeDtypeStruct((size,), np.uint8))
    results = jax.ffi.ffi_call(f"pace_{call.operation.function}", types)(
        *operands,
        version=VERSION,
        slots=np.array(slots, np.int64),
        tables=np.concatenate([np.frombuffer(ffi.buffer(struct), np.int64) for struct in structs]),
        backend=np.int64(contexts[0].backend),
        flags=np.int64(flags),
        batch=np.int64(call.batch),
        axis=np.int64(options.axis),
        eps=np.float64(options.eps),
    )
    return list(results[: len(call.results)])
