"""Attention on tables. This module picks the path that a call takes."""

from __future__ import annotations

import functools
from operator import is_

import torch
from torch import Tensor

from pypace._frameworks.torch._private import is_jit_tracing
from pypace._frameworks.torch.onnx import is_exporting_to_onnx
from pypace._functions import softmax
from pypace._table import Table
from pypace.torch._attention import blocks, operator, replays
from pypace.torch._attention.arguments import checked, with_seeds


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    exp: Table,
    reciprocal: Table,
) -> Tensor:
    """`scaled_dot_product_attention`, with `pypace.softmax` of the float32 scores as its softmax.

    Memory is linear in the length, and a query that sees no key gives 0. On a GPU, float16 and
    bfloat16 calls are fused, and round the weights to their dtype before the second product.

    >>> from pypace import fit
    >>> query, value = torch.zeros(2, 4), torch.tensor([[1.0], [3.0]])
    >>> tables = dict(exp=fit("exp"), reciprocal=fit("reciprocal"))
    >>> attention(query, query, value, is_causal=True, **tables)
    tensor([[1.0000],
            [2.0000]])
    """
    given = query, key, value, attn_mask
    settings = dropout_p, is_causal, scale, enable_gqa
    signature = None
    if not dropout_p and type(exp) is type(reciprocal) is Table:
        signature = replays.signature_of(given, (*settings, exp, reciprocal))
        if signature is not None and (replay := replays.REPLAYS.get(signature)):
            return replay(*given)

    operands, options = checked(*given, *settings)
    if signature is not None and not all(map(is_, operands, given)):
        signature = None  # A replay would have to reshape them too.
    tables = operator.text_of(exp, "exp"), operator.text_of(reciprocal, "reciprocal")
    is_traced = torch.compiler.is_compiling() or is_jit_tracing()
    fused = None if is_traced else operator.fused_for(operands, *tables)
    takes_operator = fused or (is_traced and not is_exporting_to_onnx())

    if not takes_operator or operator.needs_composition(*operands):
        on_tables = functools.partial(softmax, exp=exp, reciprocal=reciprocal)
        if not (is_traced or blocks.is_one_block(operands)):
            return blocks.attend_in_blocks(with_seeds(operands, options), options, on_tables)
        at_once = functools.partial(blocks.attend_at_once, options, on_tables)
        if signature is not None and not is_traced:
            replays.remember(signature, at_once)
        return at_once(*operands[:4])

    shaped = operator.in_four_dimensions(operands)
    if fused and signature is not None and shaped is operands:
        result = operator.empty_result(query, value)
        replays.remember_launches(signature, fused.attend(operands, options, result), result)
        return result
    result = operator.attend(with_seeds(shaped, options), options, *tables)
    shape = *operands.query.shape[:-1], value.shape[-1]
    return result if len(shape) == 4 else result.reshape(shape).contiguous()


def attention_with(
    softmax: blocks.Softmax,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    recompute: bool = False,
) -> Tensor:
    """Attention with any softmax, which is called on one block of whole rows after another.

    With `recompute`, a backward pass calls it again, and autograd keeps no block.
    """
    operands, options = checked(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    return blocks.attend_in_blocks(with_seeds(operands, options), options, softmax, recompute)
