"""The derivatives of softmax and the norms, which are exactly those of the approximation.

A gradient is one kernel. Forward mode and higher orders differentiate the steps spelled out here.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from pypace._frameworks.jax.call import Call, Operands
from pypace._frameworks.jax.elementwise import evaluate
from pypace._frameworks.jax.kernel import KERNELS, bind, cast
from pypace._frameworks.jax.tangent import define_backward, fused_tangent, nonzero
from pypace._ops import BACKWARD, LAYER_NORM, RMS_NORM, SOFTMAX, Options


def _in_role(call: Call, operands: Operands, role: str, values: Any) -> Any:
    index = call.operation.tables.index(role)
    own = slice(index, index + 1)
    step = call._replace(tables=call.tables[own], marks=call.marks[own], options=Options(0, role))
    x = cast(values, call.tables[index].plan_dtype)
    return cast(evaluate(step, {"x": x, "table": operands[role]}), values.dtype)


def _in_steps(call: Call, operands: Operands) -> Any:
    x, axis = operands["x"], call.options.axis
    x = x.astype(jax.dtypes.canonicalize_dtype(call.tables[0].plan_dtype))
    if call.operation is SOFTMAX:
        differences = x - jnp.max(x, axis, keepdims=True, initial=-np.inf)
        weights = _in_role(call, operands, "exp", differences)
        y = weights * _in_role(call, operands, "reciprocal", jnp.sum(weights, axis, keepdims=True))
    else:
        if call.operation is LAYER_NORM:
            # A large offset would spoil the mean, so it goes first. It is an end of the row's
            # range, because XLA may round a computed number differently in each place that uses it.
            fixed = jax.lax.stop_gradient(x)
            low = jnp.min(fixed, -1, keepdims=True, initial=np.inf)
            x = x - jnp.clip(0, low, jnp.max(fixed, -1, keepdims=True, initial=-np.inf))
            x = x - jnp.mean(x, -1, keepdims=True)
        variance = jnp.mean(x * x, -1, keepdims=True) + call.options.eps
        y = x * _in_role(call, operands, "rsqrt", variance)
    for name, apply in (("weight", jnp.multiply), ("bias", jnp.add)):
        if name in operands:
            vector = operands[name].astype(y.dtype)
            y = apply(y, jnp.expand_dims(vector, range(call.batch, y.ndim - 1)))
    return cast(y, operands["x"].dtype)


def _tangent(call: Call, operands: Operands, tangents: Operands) -> Any:
    moving = {name: operands[name] for name in tangents}
    return jax.jvp(lambda values: _in_steps(call, operands | values), (moving,), (tangents,))[1]


def _jvp(primals: Any, given: Any, *, call: Call) -> Any:
    tangent = fused_tangent(call, primals, nonzero(call, given), _tangent, BACKWARD[call.operation])
    return [bind(call, call.named(primals))["x"]], [tangent]


for _operation in (SOFTMAX, LAYER_NORM, RMS_NORM):
    ad.primitive_jvps[KERNELS[_operation]] = _jvp
    define_backward(BACKWARD[_operation], _operation, _tangent)
