"""The derivatives of evaluation, and of the sums that are its gradient for the coefficients.

Both take the order of a derivative, and each is the other's transpose. So every derivative of
either is made of the same two.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from pypace import _ops
from pypace._frameworks.torch.autograd import Call, GradientError
from pypace._frameworks.torch.operator import Operator
from pypace._ops import Options
from pypace._runtime.sources import Source, with_numbers


def refuse_gradients(points: bool, origins: bool) -> None:
    if points or origins:
        name = "partition_points" if points else "origins"
        raise GradientError(
            f"a gradient is required for {name}, but partition points and origins have none: "
            f"pass {name}.detach()"
        )


def total(terms: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _times(first: Any, second: Any) -> Any:
    return first if second is None else first * second


def _next_order(options: Options) -> Options:
    return Options(options.order + 1, options.role, options.axis)


def _with_coeffs(tables: Sequence[Source], coeffs: torch.Tensor) -> Sequence[Source]:
    own, *rest = tables[0].arrays
    return with_numbers(tables, [coeffs.to(own.dtype), *rest])


class Family:
    """The operators for one of `_ops`'s families, whose rules are made of each other."""

    def __init__(self, operations: _ops.Family) -> None:
        self.evaluate = Evaluate(operations.evaluate, self)
        self.sum_terms = SumTerms(operations.sum_terms, self)
        self.differentiate = Differentiate(operations.differentiate, self)


class _Member(Operator):
    def __init__(self, operation: _ops.Operation, family: Family) -> None:
        super().__init__(operation)
        self.family = family


class Evaluate(_Member):
    def has_kernel_for(self, call: Call, wanted: Sequence[bool]) -> bool:
        return wanted[0] and wanted[1] and not call.tables[0].arrays and call.options.is_activation

    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        tables, (x, gate), options = call
        wants_x, wants_gate, wants_coeffs = wanted[:3]
        refuse_gradients(wanted[3], wanted[4])
        grad_x = grad_coeffs = None
        grad_gate = self.family.evaluate(tables, (x, grads[0]), options) if wants_gate else None
        if wants_x and wants_coeffs:
            grad_x, grad_coeffs = self.family.differentiate(
                tables, (x, _times(grads[0], gate)), options
            )
        elif wants_x:
            grad_x = self.family.evaluate(tables, (x, _times(grads[0], gate)), _next_order(options))
        elif wants_coeffs:
            grad_coeffs = self.family.sum_terms(tables, (x, _times(grads[0], gate)), options)
        return grad_x, grad_gate, grad_coeffs

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        tables, (x, gate), options = call
        of_x, of_gate, of_coeffs, of_points, of_origins = tangents[:5]
        refuse_gradients(of_points is not None, of_origins is not None)
        terms = []
        if of_x is not None:
            factor = _times(of_x, gate).to(x.dtype)
            terms.append(self.family.evaluate(tables, (x, factor), _next_order(options)))
        if of_gate is not None:
            terms.append(self.family.evaluate(tables, (x, of_gate.to(x.dtype)), options))
        if of_coeffs is not None:
            terms.append(self.family.evaluate(_with_coeffs(tables, of_coeffs), (x, gate), options))
        return total(terms)


class SumTerms(_Member):
    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        tables, (x, weights), options = call
        refuse_gradients(wanted[3], wanted[4])
        tables = _with_coeffs(tables, grads[0])
        return (
            self.family.evaluate(tables, (x, weights), _next_order(options)) if wanted[0] else None,
            self.family.evaluate(tables, (x, None), options) if wanted[1] else None,
        )

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        tables, (x, weights), options = call
        of_x, of_weights = tangents[:2]
        terms = []
        if of_x is not None:
            terms.append(
                self.family.sum_terms(
                    tables, (x, (of_x * weights).to(x.dtype)), _next_order(options)
                )
            )
        if of_weights is not None:
            terms.append(self.family.sum_terms(tables, (x, of_weights.to(x.dtype)), options))
        return total(terms) if terms else torch.zeros_like(tables[0].arrays[0])


class Differentiate(_Member):
    """Its rules take it apart: into the next derivative with a gate, and the sums."""

    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        parts = []
        if grads[0] is not None:
            slope = call._replace(options=_next_order(call.options))
            parts.append(self.family.evaluate.backward(slope, wanted, grads[0]))
        if grads[1] is not None:
            parts.append((*self.family.sum_terms.backward(call, wanted, grads[1]), None))
        columns = ([part for part in both if part is not None] for both in zip(*parts, strict=True))
        return [total(column) if column else None for column in columns]

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        slope = call._replace(options=_next_order(call.options))
        return self.family.evaluate.tangent(slope, tangents), self.family.sum_terms.tangent(
            call, tangents
        )


scalar, channels = Family(_ops.SCALAR), Family(_ops.CHANNELS)
evaluate = scalar.evaluate
