"""Evaluation, and the sums that are its gradient for the coefficients.

Both take the order of a derivative, and each is the other's transpose. So every derivative of
either is made of the same two.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch.operands import read_settings, source_of
from pypace._frameworks.torch.operator import GradientError, Operator, batch_first, need_grad
from pypace._runtime import launch
from pypace._spec.dtypes import require_supported
from pypace._spec.shapes import pieces_and_degree

_TABLE = "Tensor table, Tensor? points, Tensor? origins, str settings, int order"


def refuse_gradients(points: bool, origins: bool) -> None:
    if points or origins:
        name = "partition_points" if points else "origins"
        raise GradientError(
            f"a gradient is required for {name}, but partition points and origins have none: "
            f"pass {name}.detach()"
        )


def require_like(tensor: Any, name: str, x: torch.Tensor) -> None:
    for quality in ("shape", "dtype", "device"):
        if tensor is not None and getattr(tensor, quality) != getattr(x, quality):
            raise ValueError(
                f"{name} has {quality} {getattr(tensor, quality)}; expected x's, "
                f"{getattr(x, quality)}"
            )


def _times(first: Any, second: Any) -> Any:
    return first if second is None else first * second


def total(terms: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _has_late_fault(args: Sequence[Any]) -> bool:
    """Whether a compiled graph was given bad points, which give NaN on the CPU as on a GPU."""
    points, settings = args[3], args[5]
    if not (read_settings(settings).traced and points.is_cpu):
        return False
    return not ((points[:-1] <= points[1:]).all() and points[1:-1].isfinite().all())


class Evaluate(Operator):
    """The table's derivative of this order at x, times the gate."""

    schema = f"evaluate(Tensor x, Tensor? gate, {_TABLE}) -> Tensor"
    tensor_count = 5

    def launch(self, *args: Any) -> Any:
        x, gate, table, points, origins, settings, order = args
        parsed, source = read_settings(settings), source_of(table, points, origins, settings)
        if parsed.answers and parsed.answers != (dtype := dtype_name(x.dtype)):
            raise ValueError(
                f"x has dtype {dtype}, but this program holds a Table prepared for "
                f"{parsed.answers}: trace it again"
            )
        try:
            return launch.evaluate(source, x, gate, None, parsed.linear_scan, order)
        except ValueError:
            if not _has_late_fault(args):
                raise
            return torch.full_like(x, torch.nan)

    def fake(self, *args: Any) -> Any:
        x, gate, table, points, _, settings, _ = args
        require_supported(dtype_name(x.dtype), "x")
        require_like(gate, "gate", x)
        if points is not None:
            require_supported(dtype_name(table.dtype), "coeffs")
            require_supported(dtype_name(points.dtype), "partition_points")
            pieces_and_degree(table.shape, points.shape, not read_settings(settings).soa)
        return torch.empty_like(x)

    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        x, gate, *table, order = args
        wants_x, wants_gate, wants_coeffs = wanted[:3]
        refuse_gradients(*wanted[3:5])
        grad_x = grad_coeffs = None
        grad_gate = evaluate(x, grad, *table, order) if wants_gate else None
        if wants_x and wants_coeffs:
            grad_x, grad_coeffs = differentiate(x, _times(grad, gate), *table, order)
        elif wants_x:
            grad_x = evaluate(x, _times(grad, gate), *table, order + 1)
        elif wants_coeffs:
            grad_coeffs = sum_terms(x, _times(grad, gate), *table, order)
        return grad_x, grad_gate, grad_coeffs

    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        x, gate, coeffs, *rest, order = args
        of_x, of_gate, of_coeffs, of_points, of_origins = tangents[:5]
        refuse_gradients(of_points is not None, of_origins is not None)
        terms = []
        if of_x is not None:
            terms.append(evaluate(x, _times(of_x, gate).to(x.dtype), coeffs, *rest, order + 1))
        if of_gate is not None:
            terms.append(evaluate(x, of_gate.to(x.dtype), coeffs, *rest, order))
        if of_coeffs is not None:
            terms.append(evaluate(x, gate, of_coeffs.to(coeffs.dtype), *rest, order))
        return total(terms)

    def batched(self, size: int, args: Sequence[Any], dims: Sequence[int | None]) -> Any:
        if any(dim is not None for dim in dims[2:]):
            return super().batched(size, args, dims)
        x, gate = (batch_first(args[index], dims[index], size) for index in (0, 1))
        return self(x, gate, *args[2:])


def _launch_sums(args: Sequence[Any], wants_x: bool) -> tuple[Any, Any]:
    x, weights, coeffs, points, origins, settings, order = args
    try:
        grad_x, sums = launch.differentiate(
            source_of(coeffs, points, origins, settings),
            x,
            weights,
            dtype_name(coeffs.dtype),
            wants_x=wants_x,
            order=order,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
    except ValueError:
        if not _has_late_fault(args):
            raise
        return torch.full_like(x, torch.nan), coeffs.new_full(coeffs.shape, torch.nan)
    return grad_x, like(coeffs, sums, read_settings(settings).soa)


def like(coeffs: torch.Tensor, sums: torch.Tensor, soa: bool) -> torch.Tensor:
    """(P, D+1) sums in the layout, and on the device, of the coefficients."""
    if soa:
        sums = sums.t().clone(memory_format=torch.contiguous_format)
    if coeffs.ndim == 1:
        sums = sums.flatten().clone()  # an operator's result is no view
    return sums if sums.device == coeffs.device else sums.to(coeffs.device)


class SumTerms(Operator):
    """The gradient of sum(weights * evaluate(x)) for the coefficients, which does not read them."""

    schema = f"sum_terms(Tensor x, Tensor weights, {_TABLE}) -> Tensor"
    tensor_count = 5

    def launch(self, *args: Any) -> Any:
        return _launch_sums(args, wants_x=False)[1]

    def fake(self, *args: Any) -> Any:
        return args[2].new_empty(args[2].shape)

    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        x, weights, _, *rest, order = args
        refuse_gradients(*wanted[3:5])
        return (
            evaluate(x, weights, grad, *rest, order + 1) if wanted[0] else None,
            evaluate(x, None, grad, *rest, order) if wanted[1] else None,
        )

    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        x, weights, *table, order = args
        of_x, of_weights = tangents[:2]
        terms = []
        if of_x is not None:
            terms.append(sum_terms(x, (of_x * weights).to(x.dtype), *table, order + 1))
        if of_weights is not None:
            terms.append(sum_terms(x, of_weights.to(x.dtype), *table, order))
        return total(terms) if terms else torch.zeros_like(table[0])


class Differentiate(Operator):
    """The gradients for x and for the coefficients in one pass; its rules take them apart."""

    schema = f"differentiate(Tensor x, Tensor weights, {_TABLE}) -> (Tensor, Tensor)"
    tensor_count = 5

    def launch(self, *args: Any) -> Any:
        return _launch_sums(args, wants_x=True)

    def fake(self, *args: Any) -> Any:
        return torch.empty_like(args[0]), sum_terms.fake(*args)

    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        parts = []
        if grad[0] is not None:
            parts.append(evaluate.backward(_next_order(args), wanted, grad[0]))
        if grad[1] is not None:
            parts.append((*sum_terms.backward(args, wanted, grad[1]), None))
        columns = ([part for part in both if part is not None] for both in zip(*parts, strict=True))
        return [total(column) if column else None for column in columns]

    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return evaluate.tangent(_next_order(args), tangents), sum_terms.tangent(args, tangents)

    def batched(self, size: int, args: Sequence[Any], dims: Sequence[int | None]) -> Any:
        return evaluate.batched(size, _next_order(args), dims), sum_terms.batched(size, args, dims)


def _next_order(args: Sequence[Any]) -> tuple[Any, ...]:
    return *args[:-1], args[-1] + 1


evaluate, sum_terms, differentiate = Evaluate(), SumTerms(), Differentiate()


def evaluate_locally(
    x: Any, gate: Any, table: Any, points: Any, origins: Any, settings: str
) -> Any:
    """`evaluate`, refusing at once what its backward pass would refuse."""
    refuse_gradients(need_grad([points]), need_grad([origins]))
    return evaluate(x, gate, table, points, origins, settings, 0)
