"""The derivatives of evaluation, of every order, in forward and reverse mode.

`evaluate` is linear in the gate and in the coefficients. Its transposes are itself and the sums of
terms, and the derivatives of both are the same two calls at the next order.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.interpreters import ad

from pypace._frameworks.jax.call import Call, Operands
from pypace._frameworks.jax.kernel import KERNELS, bind
from pypace._frameworks.jax.tangent import define_backward, fused_tangent, is_zero, nonzero
from pypace._ops import BACKWARD, CHANNELS, EVALUATE, SCALAR, Family


def _family(call: Call) -> Family:
    return CHANNELS if call.operation in CHANNELS else SCALAR


def evaluate(call: Call, operands: Operands) -> Any:
    """The derivative of the call's order at x, times the gate if there is one."""
    return bind(call._replace(operation=_family(call).evaluate), operands)["x"]


def _sums(call: Call, operands: Operands) -> Any:
    """The gradient of the sum of `evaluate` for the coefficients, whose values play no part."""
    return bind(call._replace(operation=_family(call).sum_terms), operands)["coeffs"]


def _gated(operands: Operands, factor: Any) -> Operands:
    gate = jax.lax.mul(operands["gate"], factor) if "gate" in operands else factor
    return operands | {"gate": gate}


def _total(terms: list[Any], like: Any) -> Any:
    if not terms:
        return ad.Zero(jax.typeof(like).to_tangent_aval())
    return functools.reduce(jax.lax.add, terms)


def tangent_of(call: Call, operands: Operands, tangents: Operands) -> Any:
    linear = [name for name in ("gate", "coeffs") if name in tangents]
    terms = [evaluate(call, operands | {name: tangents[name]}) for name in linear]
    if "x" in tangents:
        terms.append(evaluate(call.next_derivative(), _gated(operands, tangents["x"])))
    return _total(terms, operands["x"])


def _evaluate_jvp(primals: Any, given: Any, *, call: Call) -> Any:
    operands, tangents = call.named(primals), nonzero(call, given)
    value = evaluate(call, operands)
    if tangents.keys() == {"x", "coeffs"} and "gate" not in operands:
        return [value], [
            fused_tangent(call, primals, tangents, tangent_of, _family(call).differentiate)
        ]
    is_planned_scalar = "table" in operands and call.operation is EVALUATE
    if tangents.keys() == {"x", "gate"} and is_planned_scalar and call.options.is_activation:
        return [value], [fused_tangent(call, primals, tangents, tangent_of, BACKWARD[EVALUATE])]
    return [value], [tangent_of(call, operands, tangents)]


def _evaluate_transpose(cotangents: Any, *given: Any, call: Call) -> list[Any]:
    operands, (cotangent,) = call.named(given), cotangents
    linear = [name for name, array in operands.items() if ad.is_undefined_primal(array)]
    if linear not in (["gate"], ["coeffs"]):
        raise ValueError("a table is linear only in its gate, or in its coefficients")
    if is_zero(cotangent):
        result = None
    elif linear == ["gate"]:
        result = evaluate(call, operands | {"gate": cotangent})
    else:
        zeros = ad.zeros_like_aval(operands["coeffs"].aval)
        result = _sums(call, _gated(operands | {"coeffs": zeros}, cotangent))
    return [result if name in linear else None for name in operands]


def _gradient_jvp(primals: Any, given: Any, *, call: Call) -> Any:
    operands, tangents = call.named(primals), nonzero(call, given)
    results, terms = bind(call, operands), []
    if "gate" in tangents:
        terms.append(_sums(call, operands | {"gate": tangents["gate"]}))
    if "x" in tangents:
        terms.append(_sums(call.next_derivative(), _gated(operands, tangents["x"])))
    of_x = [tangent_of(call.next_derivative(), operands, tangents)] if "x" in results else []
    return list(results.values()), [*of_x, _total(terms, results["coeffs"])]


def _gradient_transpose(cotangents: Any, *given: Any, call: Call) -> list[Any]:
    operands = {name: array for name, array in call.named(given).items() if name != "gate"}
    if any(map(ad.is_undefined_primal, operands.values())):
        raise ValueError("a table's gradient can be transposed only with respect to its cotangent")
    pairs = zip(call.results, cotangents, strict=True)
    result = tangent_of(call, operands, {name: t for name, t in pairs if not is_zero(t)})
    return [result if name == "gate" else None for name in call.operands]


for _operation in (*SCALAR, *CHANNELS):
    _is_gradient, _primitive = _operation.function == "gradient", KERNELS[_operation]
    ad.primitive_jvps[_primitive] = _gradient_jvp if _is_gradient else _evaluate_jvp
    ad.primitive_transposes[_primitive] = (
        _gradient_transpose if _is_gradient else _evaluate_transpose
    )
define_backward(BACKWARD[EVALUATE], EVALUATE, tangent_of)
