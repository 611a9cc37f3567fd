"""The custom calls to the handlers in libpace/xla, on arrays that one device holds."""

from __future__ import annotations

import ctypes
import functools
import math
from importlib.resources import files
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pypace._binding import CPU, VERSION, build_info, check, ffi, lib, new_context
from pypace._frameworks.jax.call import Call, Role
from pypace._spec.dtypes import CODES, arithmetic_dtype

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""JAX's names for them when it lowers, and when it registers."""

_ANY_COUNT = 2**40
"""The workspace for so many elements serves any number."""

_handlers = ctypes.CDLL(str(files("_libpace") / "libpace_xla.so"))


def register(operation: str) -> None:
    handler = jax.ffi.pycapsule(getattr(_handlers, f"pace_xla_{operation}"))
    for platform in PLATFORMS.values():
        jax.ffi.register_ffi_target(f"pace_{operation}", handler, platform=platform)


@functools.cache
def _gpus() -> tuple[int, ...]:
    """The ordinals that a program may run on; 0 for one that is lowered for another machine."""
    build_info()  # starts libpace's CUDA runtime, which is best not left to a graph capture
    ordinals = [d.local_hardware_id for d in jax.local_devices() if d.platform == "gpu"]
    return tuple(ordinal or 0 for ordinal in ordinals) or (0,)


def _workspace_bytes(call: Call, x: Any, device: int) -> int:
    if call.axis is not None:  # row operations use none
        return 0
    table = call.tables[0].new_struct(derivative=call.order, plan=Role.PLAN in call.operands)
    operation = lib.PACE_GRADIENT_COEFFS if Role.SUMS in call.results else lib.PACE_EVALUATE
    context, size = new_context(device, 0, call.flags), ffi.new("size_t*")
    count = math.prod(x.shape[call.batch :])
    if jax.export.is_symbolic_dim(count):
        count = _ANY_COUNT
    check(lib.pace_workspace_bytes(table, operation, CODES[x.dtype.name], count, context, size))
    return int(size[0])


def launch(operation: str, call: Call, platform: str, *operands: Any) -> list[Any]:
    """The call's results. Sums are left in the arithmetic dtype, for adding across devices."""
    x = operands[0]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * (Role.OUT in call.results)
    if Role.SUMS in call.results:
        coeffs = call.named(operands)[Role.COEFFS]
        types.append(jax.ShapeDtypeStruct(coeffs.shape, arithmetic_dtype(coeffs.dtype.name)))
    if x.size == 0:
        with jax.enable_x64():
            return [jnp.zeros(result.shape, result.dtype) for result in types]

    devices = _gpus() if platform == "cuda" else (CPU,)
    roles = [*call.operands, *call.results]
    # As a result, the workspace is planned by XLA with all other memory.
    if size := max(_workspace_bytes(call, x, device) for device in devices):
        roles.append(Role.WORKSPACE)
        types.append(jax.ShapeDtypeStruct((size,), np.uint8))
    context = new_context(devices[0], 0, call.flags)
    structs = [table.new_struct(derivative=call.order) for table in call.tables]
    results = jax.ffi.ffi_call(f"pace_{operation}", types)(
        *operands,
        version=VERSION,
        roles=np.array(roles, np.int64),
        tables=np.concatenate([np.frombuffer(ffi.buffer(struct), np.int64) for struct in structs]),
        backend=np.int64(context.backend),
        flags=np.int64(context.flags),
        batch=np.int64(call.batch),
        axis=np.int64(call.axis or 0),
        eps=np.float64(call.eps),
    )
    return list(results[: len(call.results)])
