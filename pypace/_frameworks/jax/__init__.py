"""pypace's operations on JAX arrays, eager or traced: custom calls on XLA's own stream."""

from __future__ import annotations

import functools
from typing import Any

import jax

from pypace._binding import lib
from pypace._frameworks.jax import elementwise, rows
from pypace._frameworks.jax.call import Arrays, Call, Role
from pypace._frameworks.jax.operands import as_array, planned_table, raw_table, with_gate
from pypace._frameworks.jax.sharding import with_aligned_types
from pypace._runtime import sources
from pypace._runtime.plans import Plans
from pypace._spec.shapes import matrix_shape, row_axis


def _evaluate(call: Call, arrays: Arrays) -> Any:
    return with_aligned_types(functools.partial(elementwise.evaluate, call), arrays)


# The cache is keyed by sizes, modes and marks, so it holds no table.
_compiled = jax.jit(_evaluate, static_argnums=0, inline=True)


def evaluate(source: Plans | sources.Arrays, x: Any, gate: Any, out: Any, linear_scan: bool) -> Any:
    if out is not None:
        raise ValueError("out= cannot be used with JAX, whose arrays are immutable: use the result")
    arrays = with_gate(as_array(x, "x"), gate)
    if isinstance(source, Plans):
        table, table_arrays = planned_table(arrays[Role.X], source)
    else:
        table, table_arrays = raw_table(arrays[Role.X], source)
    call = Call((table,), flags=lib.PACE_LINEAR_SCAN if linear_scan else 0)
    # An eager transformation would compile for each mark. Explicit mesh axes do need the jit.
    direct = table.mark and not any(
        jax.typeof(array).sharding.mesh.explicit_axes for array in arrays.values()
    )
    return (_evaluate if direct else _compiled)(call, arrays | table_arrays)


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    coeffs = as_array(coeffs, "coeffs")
    return coeffs.reshape(matrix_shape(coeffs.shape, degree, from_aos)).T


def softmax(exp: Plans, reciprocal: Plans, x: Any, axis: int) -> Any:
    x = as_array(x, "x")
    return rows.run("softmax", (exp, reciprocal), {Role.X: x}, row_axis(axis, x.ndim) - x.ndim)


def normalize(rsqrt: Plans, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    x = as_array(x, "x")
    row_axis(-1, x.ndim)
    arrays = {Role.X: x}
    for role, name, value in ((Role.WEIGHT, "weight", weight), (Role.BIAS, "bias", bias)):
        if value is not None:
            arrays[role] = vector = as_array(value, name)
            if vector.shape != x.shape[-1:]:
                raise ValueError(f"{name} has shape {vector.shape}; expected {x.shape[-1:]}")
    return rows.run("layer_norm" if centred else "rms_norm", (rsqrt,), arrays, -1, eps)
