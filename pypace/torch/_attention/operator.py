"""Attention as the operator `torch.ops.pypace.attention`, and its gradient.

Compilers see the operator, and its kernel picks the fused or the general path. An eager call of
the fused path skips the dispatcher.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pypace._frameworks.torch._private import (
    have_memory,
    in_forward_mode,
    is_transforming,
    is_watched,
    quick_apply,
    unwatched,
)
from pypace._frameworks.torch.autograd import need_grad
from pypace._frameworks.torch.sharded import is_sharded
from pypace._functions import plans_for, softmax
from pypace._io import table_file
from pypace._runtime.compilers import not_traced
from pypace._runtime.plans import Plans, PlanTensors
from pypace._table import Table
from pypace.torch._attention import blocks
from pypace.torch._attention.arguments import Operands, Options, has_inner_heads
from pypace.torch._attention.recompute import gradients

_WIDEST_HEAD = 256
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_seeds, Tensor? key_seeds"
)
_SETTINGS = "str exp, str reciprocal, float scale, float dropout, SymInt? diagonal"


def _spell(plans: Plans) -> str:
    return json.dumps(table_file.spell(table_file.Contents(plans.definition, None, None)))


PlanTensors.makers["text"] = _spell


def text_of(table: Table, role: str) -> str:
    """The table as the operator takes it. As it is an attribute, a compiled graph checks it."""
    attributes = plans_for(table, role).tensors
    attributes.fill("text")
    return attributes.text  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _table_of(text: str) -> Table:
    return Table.from_definition(*table_file.decode(json.loads(text, parse_int=float)))


@functools.cache
def _kernels(device: torch.device) -> ModuleType | None:
    """The fused path, if this device can take it."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return None
    try:
        from pypace.torch._attention.fused import launch
    except ImportError:  # Triton is optional.
        return None
    return launch


@functools.lru_cache(maxsize=256)
def _fused(device: torch.device, exp: str, reciprocal: str) -> Any:
    kernels = _kernels(device)
    return kernels and kernels.for_tables(
        _table_of(exp).definition, _table_of(reciprocal).definition
    )


def fused_for(operands: Sequence[Any], exp: str, reciprocal: str) -> Any:
    """The kernels for a call, or None if it takes the general path."""
    query, value = operands[0], operands[2]
    if (
        query.dtype.itemsize == 2
        and query.shape[-1] <= _WIDEST_HEAD >= value.shape[-1]
        and query.numel()
        and value.numel()
    ):
        return _fused(query.device, exp, reciprocal)
    return None


@not_traced
def _is_transformed() -> bool:
    """The Dynamo of PyTorch 2.4 could not trace this."""
    return bool(is_transforming() or in_forward_mode())


def needs_composition(*tensors: Any) -> bool:
    """Whether only PyTorch's own operators will do: under a transform, or for a tensor subclass."""
    if is_watched():
        return _is_transformed() or is_sharded(tensors[0])
    return not have_memory(tensors) or any(t is not None and t.is_neg() for t in tensors)


def in_four_dimensions(operands: Operands) -> Operands:
    """The operands with one batch dimension, and as many key heads as value heads."""
    query, key, value, mask = operands[:4]
    q, k = query.shape, key.shape
    if len(q) == len(k) == value.ndim == 4 and q[0] == k[0] and k[:2] == value.shape[:2]:
        return operands

    def batched(tensor: Tensor, may_broadcast: bool = False) -> Tensor:
        shape = (1, 1, *tensor.shape)[-3:]
        if may_broadcast and all(size == 1 for size in tensor.shape[:-3]):
            return tensor.reshape(1, *shape)
        return tensor.expand(1, *q[:-3], *shape).flatten(0, -4)

    query, key, value = batched(query), batched(key), batched(value)
    if key.shape[1] != value.shape[1]:
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return Operands(query, key, value, None if mask is None else batched(mask, True))


def empty_result(query: Tensor, value: Tensor) -> Tensor:
    batch, heads, length, _ = query.shape
    if has_inner_heads(query):
        width = value.shape[3]
        strides = length * heads * width, width, heads * width, 1
        return query.new_empty_strided((batch, heads, length, width), strides)
    return query.new_empty((batch, heads, length, value.shape[3]))


def _empty_statistics(query: Tensor, keeps: bool) -> Tensor:
    """Three numbers for each row of scores, from which the fused backward pass starts."""
    return query.new_empty((*query.shape[:2], 3 * keeps, query.shape[2]), dtype=torch.float32)


def _in_blocks(exp: str, reciprocal: str, options: Options, *operands: Any) -> tuple[Tensor]:
    on_tables = functools.partial(softmax, exp=_table_of(exp), reciprocal=_table_of(reciprocal))
    return (blocks.attend_in_blocks(Operands(*operands), options, on_tables),)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, (exp, reciprocal, *options, keeps) = Operands(*arguments[:6]), arguments[6:]
    result = empty_result(operands.query, operands.value)
    statistics = _empty_statistics(operands.query, keeps)
    if fused := fused_for(operands, exp, reciprocal):
        fused.attend(operands, Options(*options), result, statistics if keeps else None)
        return result, statistics
    with torch.no_grad():
        result.copy_(_in_blocks(exp, reciprocal, Options(*options), *operands)[0])
    return result, statistics.zero_()


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return empty_result(arguments[0], arguments[2]), _empty_statistics(arguments[0], arguments[-1])


def _backward(grad: Tensor, result: Tensor, statistics: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the query, the key and the value, and last the mask's if it is wanted."""
    operands, (exp, reciprocal, *options, wants_mask) = Operands(*arguments[:6]), arguments[6:]
    grads = _fake_backward(grad, result, statistics, *arguments)
    fused = statistics.numel() and fused_for(operands, exp, reciprocal)
    # The kernel adds a bias's gradient up in no fixed order.
    if fused and not (wants_mask and torch.are_deterministic_algorithms_enabled()):
        fused.differentiate(operands, Options(*options), [result, statistics], grad, grads)
        return grads
    function = functools.partial(_in_blocks, exp, reciprocal, Options(*options))
    # Inside an operator's kernel autograd is off. What turns it on does so for autocast too.
    with unwatched(), torch.no_grad(), blocks.without_autocast(grad):
        found = gradients(function, [index < len(grads) for index in range(6)], operands, [grad])
        return [empty.copy_(values) for empty, values in zip(grads, found, strict=False)]  # type: ignore[arg-type]


def _fake_backward(
    grad: Tensor, result: Tensor, statistics: Tensor, *arguments: Any
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in arguments[: 3 + arguments[-1]]]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[6:-1]


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (result, statistics, *operands), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grads: Sequence[Tensor | None] = ()
    if grad is None:
        pass
    elif torch.is_grad_enabled() or needs_composition(grad):
        exp, reciprocal, *options = ctx.settings
        function = functools.partial(_in_blocks, exp, reciprocal, Options(*options))
        grads = gradients(function, wanted[:6], operands, [grad])
    else:
        run = _backward_operator if is_watched() else _backward
        grads = run(grad, result, statistics, *operands, *ctx.settings, wanted[3])
    return *grads, *[None] * (len(wanted) - len(grads))


_operator = torch.library.custom_op(
    "pypace::attention",
    _forward,
    mutates_args=(),
    schema=f"({_OPERANDS}, {_SETTINGS}, bool keeps_statistics) -> (Tensor, Tensor)",
)
_backward_operator = torch.library.custom_op(
    "pypace::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor result, Tensor statistics, {_OPERANDS}, {_SETTINGS}, "
    "bool wants_mask) -> Tensor[]",
)
_operator.register_fake(_fake_forward)
_operator.register_autograd(_gradients, setup_context=_save)
_backward_operator.register_fake(_fake_backward)


class PaceAttention(torch.autograd.Function):
    """The operator without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, arguments, output := _forward(*arguments))
        return output

    backward = staticmethod(_gradients)


_record = quick_apply(PaceAttention)


def attend(operands: Operands, options: Options, exp: str, reciprocal: str) -> Tensor:
    """Attention on 4-d operands, by whichever route they need."""
    needs_grad = need_grad(operands)
    if is_watched():
        return _operator(*operands, exp, reciprocal, *options, needs_grad)[0]  # type: ignore[no-any-return]
    if needs_grad:
        return _record(*operands, exp, reciprocal, *options, True)[0]  # type: ignore[no-any-return]
    return _forward(*operands, exp, reciprocal, *options, False)[0]
