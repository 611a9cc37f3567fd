"""A checkpoint that holds for derivatives of any order, and under `torch.func`.

`torch.utils.checkpoint` does neither: it keeps what a backward pass computes for the next one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypace._frameworks.torch._private import in_forward_mode, is_transforming

Function = Callable[..., tuple[Tensor, ...]]
"""It takes tensors or None, and is deterministic."""


def recomputed(function: Function, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """`function(*tensors)`, of which autograd keeps only the tensors."""
    if in_forward_mode() or not torch.is_grad_enabled():
        return function(*tensors)
    return _Recomputed.apply(function, *tensors)  # type: ignore[no-any-return, no-untyped-call]


def gradients(
    function: Function, wanted: Sequence[bool], tensors: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of `function(*tensors)` where they are wanted, which can be differentiated."""
    found = iter(recomputed(functools.partial(_pull_back, function, wanted), *tensors, *grads))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _pull_back(function: Function, wanted: Sequence[bool], *arguments: Any) -> tuple[Tensor, ...]:
    """The wanted gradients. The function's arguments are followed by its results' gradients."""
    tensors, grads = arguments[: len(wanted)], arguments[len(wanted) :]
    chosen = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]

    def of_chosen(*values: Tensor) -> tuple[Tensor, ...]:
        given = iter(values)
        return function(*[next(given) if w else t for t, w in zip(tensors, wanted, strict=True)])

    if is_transforming():
        return tuple(torch.func.vjp(of_chosen, *chosen)[1](grads))
    # torch.func refuses to run under the hooks that offload saved tensors.
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        chosen = [
            tensor.view_as(tensor)
            if is_nested and tensor.requires_grad
            else tensor.detach().requires_grad_()
            for tensor in chosen
        ]
        results = of_chosen(*chosen)
        live = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        if not live:
            return tuple(map(torch.zeros_like, chosen))
        outputs, weights = zip(*live, strict=True)
        return torch.autograd.grad(
            outputs, chosen, weights, create_graph=is_nested, materialize_grads=True
        )


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, *tensors: Any) -> tuple[Tensor, ...]:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx.function, ctx.needs_input_grad[1:], ctx.saved_tensors, grads)
