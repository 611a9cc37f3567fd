"""Autograd for tensors that have memory, while nothing traces or transforms them.

It does what the `evaluate` operator does, with less Python: the host has to stay ahead of the GPU
through a training step. Whatever is unusual in a backward pass goes to that operator's rule.
"""

from __future__ import annotations

from typing import Any

import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch import elementwise
from pypace._frameworks.torch.operands import describe_modes, operands_of
from pypace._frameworks.torch.operator import have_memory, is_watched
from pypace._runtime import launch
from pypace._runtime.sources import Arrays, Source


class PaceEvaluate(torch.autograd.Function):
    """`table` is empty for a Table, else the coefficients, points and origins."""

    @staticmethod
    def forward(ctx: Any, source: Source, x: Any, gate: Any, *table: Any) -> Any:
        ctx.save_for_backward(x, gate, *table)
        ctx.source = (source.aos, source.modes) if isinstance(source, Arrays) else source
        return launch.evaluate(source, x, gate)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, gate, *table = ctx.saved_tensors
        wanted, source = ctx.needs_input_grad, ctx.source
        if table:
            source = Arrays(table[0], table[1], source[0], table[2], source[1])
        if gate is None and not (torch.is_grad_enabled() or is_watched()) and have_memory((grad,)):
            if not (table and wanted[3]):
                grad_x = launch.evaluate(source, x, grad, None, False, 1)
                return (None, grad_x, None, None, None, None)[: len(wanted)]
            grad_x, sums = launch.differentiate(
                source,
                x,
                grad,
                dtype_name(table[0].dtype),
                wants_x=wanted[1],
                deterministic=torch.are_deterministic_algorithms_enabled(),
            )
            return None, grad_x, None, elementwise.like(table[0], sums, not source.aos), None, None

        if table:
            settings = describe_modes(source.modes) + ("" if source.aos else " soa")
            operands = (*table, settings)
        else:
            operands = operands_of(source, x)
        flags = (*wanted[1:], False, False, False)
        grads = elementwise.evaluate.backward((x, gate, *operands, 0), flags, grad)
        return (None, *grads, None, None)[: len(wanted)]


# Function.apply itself only adds support for torch.func.
_apply: Any = super(torch.autograd.Function, PaceEvaluate).apply


def evaluate(source: Source, x: Any, gate: Any) -> Any:
    """The result, with its gradient if one is needed; None if a tensor needs the dispatcher."""
    table = (source.coeffs, source.points, source.origins) if isinstance(source, Arrays) else ()
    arrays, needs_grad = (x, gate, *table), False
    for array in arrays:
        if isinstance(array, torch.Tensor):
            needs_grad = needs_grad or array.requires_grad
        elif array is not None:
            return None
    if not have_memory(arrays):
        return None
    if not (needs_grad and torch.is_grad_enabled()):
        return launch.evaluate(source, x, gate)
    if table:
        points, origins = table[1:]
        elementwise.refuse_gradients(
            points.requires_grad, origins is not None and origins.requires_grad
        )
    return _apply(source, x, gate, *table)
