"""The derivatives of vector values.

A gradient is one call. All else goes through a column for each index along a new axis of x.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad

from pypace._frameworks.jax.call import Call, Operands
from pypace._frameworks.jax.elementwise import tangent_of
from pypace._frameworks.jax.kernel import KERNELS, bind
from pypace._frameworks.jax.tangent import define_backward, fused_tangent, nonzero
from pypace._ops import CHANNELS, SUM_SLOPES, VALUES


def _tangent(call: Call, operands: Operands, tangents: Operands) -> Any:
    def expanded(arrays: Operands) -> Operands:
        shape = *operands["x"].shape, call.tables[0].columns
        return {
            n: jnp.broadcast_to(a[..., None], shape) if n == "x" else a for n, a in arrays.items()
        }

    along = call._replace(operation=CHANNELS.evaluate, options=call.options._replace(axis=-1))
    return tangent_of(along, expanded(operands), expanded(tangents))


def _jvp(primals: Any, given: Any, *, call: Call) -> Any:
    tangents = nonzero(call, given)
    backward = VALUES.differentiate if "x" in tangents else VALUES.sum_terms
    backward = backward if "coeffs" in tangents else SUM_SLOPES
    tangent = fused_tangent(call, primals, tangents, _tangent, backward)
    return [bind(call, call.named(primals))["values"]], [tangent]


def _transpose(cotangents: Any, *given: Any, call: Call) -> list[Any]:
    operands = call.named(given)
    if [name for name, array in operands.items() if ad.is_undefined_primal(array)] != ["coeffs"]:
        raise ValueError("a table is linear only in its coefficients")
    known = {"coeffs": ad.zeros_like_aval(operands["coeffs"].aval)}
    known["grad_out"] = ad.instantiate_zeros(cotangents[0])
    sums = bind(call._replace(operation=VALUES.sum_terms), operands | known)["coeffs"]
    return [sums if name == "coeffs" else None for name in operands]


ad.primitive_jvps[KERNELS[VALUES.evaluate]] = _jvp
ad.primitive_transposes[KERNELS[VALUES.evaluate]] = _transpose
for _backward in (SUM_SLOPES, VALUES.sum_terms, VALUES.differentiate):
    define_backward(_backward, VALUES.evaluate, _tangent)
