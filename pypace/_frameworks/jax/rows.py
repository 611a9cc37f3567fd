"""Softmax and the norms: one kernel for the value, and the same steps spelled out for derivatives.

The steps go through the tables, so the derivatives are those of the approximation.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from pypace._arrays.numpy import dtype_name
from pypace._frameworks.jax import elementwise
from pypace._frameworks.jax.call import PLANS, Arrays, Call, Role, TableType
from pypace._frameworks.jax.kernel import Kernel, cast
from pypace._frameworks.jax.operands import plan_beside
from pypace._frameworks.jax.sharding import with_aligned_types
from pypace._frameworks.steps import softmax_cutoff, widened
from pypace._runtime.plans import Plans
from pypace._spec.dtypes import arithmetic_dtype

_KERNELS = {name: Kernel(name) for name in ("softmax", "layer_norm", "rms_norm")}


class _Step(NamedTuple):
    """A table as the derivatives use it."""

    table: TableType
    input_dtype: str
    """What its input is rounded to."""

    def apply(self, plan: Any, values: Any) -> Any:
        x = values.astype(self.table.plan_dtype)
        if self.input_dtype != self.table.plan_dtype:
            fixed = jax.lax.stop_gradient(x)
            # Without the barrier XLA may drop the rounding.
            rounded = jax.lax.optimization_barrier(fixed.astype(self.input_dtype))
            x = rounded.astype(x.dtype) + (x - fixed)
        y = elementwise.evaluate(Call((self.table,)), {Role.X: x, Role.PLAN: plan})
        return y.astype(values.dtype)


class _Operation(NamedTuple):
    name: str
    call: Call
    steps: tuple[_Step, ...]
    dtype: str
    """Of the steps: the arithmetic dtype, or float32 where JAX has no float64."""
    cutoff: float
    """A softmax gives 0 for differences below it."""


def _softmax_steps(operation: _Operation, x: Any, exp: Any, reciprocal: Any) -> Any:
    axis = operation.call.axis
    differences = x - jnp.max(x, axis, keepdims=True, initial=-np.inf)
    masked = differences < operation.cutoff
    weights = jnp.where(masked, 0, exp(jnp.where(masked, 0, differences)))
    return weights * reciprocal(jnp.sum(weights, axis, keepdims=True))


def _norm_steps(operation: _Operation, x: Any, rsqrt: Any) -> Any:
    if operation.name == "layer_norm":
        # The first mean takes out a large offset, which would spoil the second.
        x = x - jax.lax.stop_gradient(jnp.mean(x, -1, keepdims=True))
        x = x - jnp.mean(x, -1, keepdims=True)
    return x * rsqrt(jnp.mean(x * x, -1, keepdims=True) + operation.call.eps)


def _in_steps(operation: _Operation, arrays: Arrays, step_plans: Any) -> Any:
    pairs = zip(operation.steps, step_plans, strict=True)
    tables = [functools.partial(step.apply, plan) for step, plan in pairs]
    steps = _softmax_steps if operation.name == "softmax" else _norm_steps
    y = steps(operation, arrays[Role.X].astype(operation.dtype), *tables)
    for role, apply in ((Role.WEIGHT, jnp.multiply), (Role.BIAS, jnp.add)):
        if role in arrays:
            y = apply(y, jax.lax.broadcast_to_rank(arrays[role].astype(y.dtype), y.ndim))
    return cast(y, arrays[Role.X].dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(operation: _Operation, arrays: Arrays, step_plans: Any) -> Any:
    return _KERNELS[operation.name](operation.call, arrays)[0]


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(operation: _Operation, primals: Any, tangents: Any) -> Any:
    arrays, step_plans = primals
    moving = {
        role: tangent
        for role, tangent in tangents[0].items()
        if role not in PLANS and not isinstance(tangent, SymbolicZero)
    }

    # The checkpoint has reverse mode keep only the inputs.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_moving(values: Arrays) -> Any:
        return _in_steps(operation, {**arrays, **values}, step_plans)

    _, tangent = jax.jvp(of_moving, ({role: arrays[role] for role in moving},), (moving,))
    return _fused(operation, arrays, step_plans), tangent


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _compiled(operation: _Operation, arrays: Arrays, step_plans: Any) -> Any:
    return with_aligned_types(lambda aligned: _fused(operation, aligned, step_plans), arrays)


def _step(x: Any, plans: Plans, dtype: str) -> tuple[_Step, Any]:
    """With its plan. The hardware's tables go in float32, which leaves the polynomial unrounded."""
    input_dtype = dtype
    if plans.description.modes.arithmetic.is_hardware:
        input_dtype, dtype, plans = plans.description.dtype, "float32", widened(plans)
    table, plan = plan_beside(x, plans, dtype)
    return _Step(table, input_dtype), plan


def run(name: str, tables: tuple[Plans, ...], arrays: Arrays, axis: int, eps: float = 0.0) -> Any:
    """The operation of this name on checked arrays. `axis` is negative."""
    x = arrays[Role.X]
    dtype = arithmetic_dtype(dtype_name(x.dtype), *(plans.description.dtype for plans in tables))
    types, fused_plans = zip(*(plan_beside(x, plans, dtype) for plans in tables), strict=True)
    call = Call(types, axis=axis, eps=eps)
    step_dtype = dtype_name(jax.dtypes.canonicalize_dtype(dtype))
    steps, step_plans = zip(*(_step(x, plans, step_dtype) for plans in tables), strict=True)
    cutoff = softmax_cutoff(tables[0], dtype) if name == "softmax" else 0.0
    operation = _Operation(name, call, steps, step_dtype, cutoff)
    return _compiled(operation, arrays | dict(zip(PLANS, fused_plans, strict=False)), step_plans)
