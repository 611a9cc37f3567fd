"""The autograd `Function` that both routes record their calls with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from pypace._frameworks.torch._private import quick_apply, set_forward_mode
from pypace._ops import Options
from pypace._runtime.sources import Arrays, Source

if TYPE_CHECKING:
    from pypace._frameworks.torch.operator import Operator


class GradientError(RuntimeError, ValueError):
    """A gradient was asked for that cannot be given."""


class Call(NamedTuple):
    """An operator's arguments. Its gradients are for `arrays`, and then for a table's arrays."""

    tables: Sequence[Source]
    arrays: Sequence[Any]
    options: Options


def need_grad(values: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return False


def second_gradients(forward: Operator, call: Call, grads: Sequence[Any]) -> Sequence[Any]:
    """The gradients of a backward kernel's inputs, through the rule that spells that kernel out."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # As views, inputs that are one tensor or depend on each other get separate gradients.
        arrays = [
            a if a is None else a.view_as(a) if a.requires_grad else a.detach().requires_grad_()
            for a in call.arrays
        ]
        wanted = [array is not None for array in arrays[:-1]] + [False] * 3
        firsts = forward.backward(call._replace(arrays=arrays[:-1]), wanted, arrays[-1])
        pairs = zip(firsts, grads, strict=False)
        total: Any = sum((f * grad).sum() for f, grad in pairs if not (f is None or grad is None))
        given = [array for array in arrays if array is not None]
        found = iter(torch.autograd.grad(total, given, create_graph=keeps_graph, allow_unused=True))
    return [None if array is None else next(found) for array in arrays]


def recorder(operator: Operator, base: type) -> Callable[..., Any]:
    """`record(run, call, *tensors)` gives `run(*call)` a place in the autograd graph.

    `tensors` are the call's arrays and its table's. `base` is the kind of `Function`.
    """
    count = len(operator.operation.inputs)

    def forward(ctx: Any, run: Callable[..., Any], call: Call, *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if run is not operator.launch:  # The direct route is never in forward mode.
            ctx.save_for_forward(*tensors)
        # A plan is a constant, but a table's arrays must be held as saved tensors alone.
        ctx.tables = call[0][0].settings if len(tensors) > count else call[0]
        ctx.options = call[2]
        return run(*call)

    def saved_call(ctx: Any, tensors: Sequence[Any]) -> Call:
        tables = (Arrays(tensors[count:], ctx.tables),) if len(tensors) > count else ctx.tables
        return Call(tables, tensors[:count], ctx.options)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2:]
        results: Sequence[Any] = ()
        if grads[0] is not None or grads[-1] is not None:
            call = saved_call(ctx, ctx.saved_tensors)
            results = operator.gradients(call, (*wanted, False, False, False), *grads)
        return (None, None, *results, *[None] * len(wanted))[: len(wanted) + 2]

    def jvp(ctx: Any, _run: None, _call: None, *tangents: Any) -> Any:
        # Without forward mode on, a `jvp` around this one would take the tangent for a constant.
        with set_forward_mode(True):
            primals = [
                tensor if tangent is None else forward_ad.unpack_dual(tensor, level=0).primal  # type: ignore[no-untyped-call]
                for tensor, tangent in zip(ctx.saved_tensors, tangents, strict=True)
            ]
            return operator.tangent(saved_call(ctx, primals), (*tangents, None, None, None))

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    name = "Pace" + operator.operation.name.title().replace("_", "")
    function: Any = type(name, (base,), {rule.__name__: staticmethod(rule) for rule in rules})
    return quick_apply(function) if base is torch.autograd.Function else function.apply  # type: ignore[no-any-return]
