"""Checks a call's arguments and turns them into operands of JAX's."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jax.sharding import NamedSharding, PartitionSpec

from pypace._arrays import library_of
from pypace._arrays.numpy import dtype_name
from pypace._binding import CPU, check, ffi, lib
from pypace._frameworks.jax.call import Operands
from pypace._frameworks.jax.sharding import outside_any_mesh
from pypace._ops.operation import ArrayType
from pypace._runtime.frame import host_values
from pypace._runtime.plans import Plans
from pypace._runtime.sources import Source
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import CODES, require_supported, to_bits

_MARK_BYTES = 16

_copies: weakref.WeakKeyDictionary[Plans, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def as_array(value: Any, name: str) -> Any:
    """A JAX array of floats. Host data is converted as by `jax.numpy.array`."""
    if not isinstance(value, jax.Array):
        library = library_of(value)
        if library.name != "numpy" and library.view(value, name).device != CPU:
            raise TypeError(f"{name} is a {library.name} array on a GPU; expected a JAX array")
        values, dtype = host_values(value, name)
        value = jnp.asarray(values.copy(), jax.dtypes.canonicalize_dtype(dtype))
    require_supported(dtype_name(value.dtype), name)
    return value


def is_eager(x: Any) -> bool:
    """Whether x has its values, and no transformation is under way."""
    return not isinstance(x, Tracer) and get_opaque_trace_state() == _NO_TRACE


def _place(plan: Any, x: Any) -> Any:
    """A copy on each of x's devices, which pins a computation there only if x does."""
    sharding = x.sharding
    with jax.ensure_compile_time_eval(), outside_any_mesh(), jax.transfer_guard("allow"):
        if isinstance(sharding, NamedSharding):
            # Across processes, device_put would have them all take part and compare their plans.
            replicated = NamedSharding(sharding.mesh, PartitionSpec())
            return jax.make_array_from_callback(plan.shape, replicated, plan.__getitem__)
        if sharding.num_devices > 1:
            return plan
        with jax.default_device(x.device):
            return jax.device_put(plan, sharding if x.committed else None)


def plan_beside(x: Any, plans: Any, dtype: str, has_role: Any) -> tuple[Description, bytes, Any]:
    """The description, mark and plan for this dtype.

    The plan is a constant of the trace, or else a lasting copy on x's devices.
    """
    copies = _copies.setdefault(plans, {})
    if dtype not in copies:
        bare = plans.on_host(dtype).tobytes()
        plan = np.frombuffer(bare + hashlib.sha256(bare).digest()[:_MARK_BYTES], np.uint8)
        description = plans.description._replace(plan_dtype=dtype, points_dtype="float32")
        copies[dtype] = description, plan
    description, plan = copies[dtype]
    if description.modes.arithmetic.is_hardware and not has_role:
        # An empty call raises now what the real one would raise when it runs.
        struct = description.new_struct(plan=plans.on_host(dtype).ctypes.data)
        check(lib.pace_evaluate_contiguous(struct, CODES[dtype], 0, 0, 0, ffi.NULL))
    mark = b"" if get_opaque_trace_state() == _NO_TRACE else plan[-_MARK_BYTES:].tobytes()
    if not isinstance(x, Tracer):
        key = dtype, x.sharding, x.committed
        placed = copies.get(key)
        plan = copies.setdefault(key, _place(plan, x)) if placed is None else placed
    return description, mark, plan


def _is_on_host(array: Any) -> bool:
    if isinstance(array, Tracer) or not (array.is_fully_addressable or array.is_fully_replicated):
        return False
    return bool(next(iter(array.devices())).platform == "cpu")


def _table_array(x: Any, value: Any, name: str) -> tuple[Any, ArrayType]:
    """The operand, with the shape and dtype that it stands for.

    Host data becomes bytes: a copy, as JAX may read them later. So does a JAX array that is
    pinned to the CPU, unless x is known to be beside it.
    """
    if isinstance(value, jax.Array):
        dtype = require_supported(dtype_name(value.dtype), name)
        pinned = _is_on_host(value) and value.committed
        if not pinned or (not isinstance(x, Tracer) and x.devices() == value.devices()):
            return value, ArrayType(value.shape, dtype)
    values, dtype = host_values(value, name)
    return np.frombuffer(to_bits(values, dtype).tobytes(), np.uint8), ArrayType(values.shape, dtype)


def raw_table(x: Any, source: Source) -> tuple[Description, Operands]:
    coeffs, coeffs_type = _table_array(x, source.arrays[0], "coeffs")
    points, points_type = _table_array(x, source.arrays[1], "partition_points")
    description = from_text(source.settings).of_arrays(coeffs_type, points_type)
    if isinstance(points, np.ndarray) or _is_on_host(points):
        readable = np.ascontiguousarray(points)
        address = readable.ctypes.data  # The coefficients are not read.
        check(lib.pace_check_table(description.new_struct(points=address, coeffs=address)))
    numbers = {"coeffs": coeffs, "points": points}
    if source.arrays[2] is not None:
        numbers["origins"], origins_type = _table_array(x, source.arrays[2], "origins")
        description.require_origins(origins_type)
    return description, numbers
