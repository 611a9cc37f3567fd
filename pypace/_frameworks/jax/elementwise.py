"""Evaluation and its derivatives of every order, in forward and reverse mode.

`evaluate` is linear in the gate and in the coefficients. Its transposes are itself and `gradient`,
and the derivatives of both are the same two calls at the next order.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from pypace._frameworks.jax.call import Arrays, Call, Role
from pypace._frameworks.jax.kernel import Kernel, new_primitive, result_types

X, GATE, COEFFS = Role.X, Role.GATE, Role.COEFFS

_evaluate, _gradient = Kernel("evaluate"), Kernel("gradient")


def evaluate(call: Call, arrays: Arrays) -> Any:
    """The derivative of the call's order at x, times the gate if there is one."""
    return _evaluate(call._replace(results=(Role.OUT,)), arrays)[0]


def _sums(call: Call, arrays: Arrays) -> Any:
    """The gradient of the sum of `evaluate` for the coefficients, whose values play no part."""
    return _gradient(call._replace(results=(Role.SUMS,)), arrays)[0]


def _gated(arrays: Arrays, factor: Any) -> Arrays:
    return {**arrays, GATE: arrays[GATE] * factor if GATE in arrays else factor}


def _total(terms: list[Any], like: Any) -> Any:
    if not terms:
        return ad.Zero(jax.typeof(like).to_tangent_aval())
    return functools.reduce(operator.add, terms)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0


def _nonzero(call: Call, tangents: Any) -> Arrays:
    given = {role: t for role, t in call.named(tangents).items() if not _is_zero(t)}
    if Role.POINTS in given:
        raise ValueError(
            "partition_points has no gradient, but one was asked for: differentiate with respect "
            "to the other arguments only, or pass jax.lax.stop_gradient(partition_points)"
        )
    return given


def _tangent_terms(call: Call, arrays: Arrays, tangents: Arrays) -> list[Any]:
    """What adds up to the tangent of `evaluate`."""
    terms = [evaluate(call, {**arrays, r: tangents[r]}) for r in (GATE, COEFFS) if r in tangents]
    if X in tangents:
        terms.append(evaluate(call.next_derivative(), _gated(arrays, tangents[X])))
    return terms


def _evaluate_jvp(primals: Any, given: Any, *, call: Call) -> Any:
    arrays, tangents = call.named(primals), _nonzero(call, given)
    value = evaluate(call, arrays)
    if GATE not in arrays and X in tangents and COEFFS in tangents:
        return [value], _joint_tangent.bind(*primals, tangents[X], tangents[COEFFS], call=call)
    return [value], [_total(_tangent_terms(call, arrays, tangents), value)]


def _evaluate_transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    arrays, (cotangent,) = call.named(operands), cotangents
    linear = [role for role, array in arrays.items() if ad.is_undefined_primal(array)]
    if linear not in ([GATE], [COEFFS]):
        raise ValueError("a table is linear only in its gate, or in its coefficients")
    if _is_zero(cotangent):
        result = None
    elif linear == [GATE]:
        result = evaluate(call, {**arrays, GATE: cotangent})
    else:
        zeros = ad.zeros_like_aval(arrays[COEFFS].aval)
        result = _sums(call, _gated({**arrays, COEFFS: zeros}, cotangent))
    return [result if role in linear else None for role in arrays]


def _gradient_jvp(primals: Any, given: Any, *, call: Call) -> Any:
    arrays, tangents = call.named(primals), _nonzero(call, given)
    results = _gradient(call, arrays)
    terms: dict[Role, list[Any]] = {Role.SUMS: []}
    if Role.OUT in call.results:
        terms[Role.OUT] = _tangent_terms(call.next_derivative(), arrays, tangents)
    if GATE in tangents:
        terms[Role.SUMS].append(_sums(call, {**arrays, GATE: tangents[GATE]}))
    if X in tangents:
        terms[Role.SUMS].append(_sums(call.next_derivative(), _gated(arrays, tangents[X])))
    pairs = zip(call.results, results, strict=True)
    return results, [_total(terms[role], result) for role, result in pairs]


def _gradient_transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    arrays = {role: array for role, array in call.named(operands).items() if role != GATE}
    if any(map(ad.is_undefined_primal, arrays.values())):
        raise ValueError("a table's gradient can be transposed only with respect to its cotangent")
    source = {Role.OUT: X, Role.SUMS: COEFFS}
    pairs = zip(call.results, cotangents, strict=True)
    tangents = {source[role]: cotangent for role, cotangent in pairs if not _is_zero(cotangent)}
    result = _total(_tangent_terms(call, arrays, tangents), arrays[X])
    return [result if role == GATE else None for role in call.operands]


ad.primitive_jvps[_evaluate.primitive] = _evaluate_jvp
ad.primitive_transposes[_evaluate.primitive] = _evaluate_transpose
ad.primitive_jvps[_gradient.primitive] = _gradient_jvp
ad.primitive_transposes[_gradient.primitive] = _gradient_transpose


# The tangent for x and the coefficients together is a primitive of its own, so that its transpose
# finds both gradients in one pass. In all else it is the sum that `_joint` spells out.
_joint_tangent = new_primitive("joint_tangent")


def _joint(*operands: Any, call: Call) -> list[Any]:
    *primals, for_x, for_coeffs = operands
    terms = _tangent_terms(call, call.named(primals), {X: for_x, COEFFS: for_coeffs})
    return [_total(terms, for_x)]


def _joint_jvp(primals: Any, tangents: Any, *, call: Call) -> Any:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not _is_zero(tangent)}

    def of_moving(values: dict[int, Any]) -> list[Any]:
        return _joint(*(values.get(i, primal) for i, primal in enumerate(primals)), call=call)

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _joint_batch(operands: Any, dims: Any, *, call: Call) -> Any:
    return jax.vmap(functools.partial(_joint, call=call), tuple(dims))(*operands), [0]


def _joint_transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    primals, (cotangent,) = operands[:-2], cotangents
    if _is_zero(cotangent):
        return [None] * len(operands)
    both = call._replace(results=(Role.OUT, Role.SUMS))
    gradients = _gradient(both, {**call.named(primals), GATE: cotangent})
    pairs = zip(operands[-2:], gradients, strict=True)
    return [None] * len(primals) + [g if ad.is_undefined_primal(t) else None for t, g in pairs]


_joint_tangent.def_abstract_eval(result_types)
mlir.register_lowering(_joint_tangent, mlir.lower_fun(_joint))
batching.primitive_batchers[_joint_tangent] = _joint_batch
ad.primitive_jvps[_joint_tangent] = _joint_jvp
ad.primitive_transposes[_joint_tangent] = _joint_transpose
