"""Attention on tables. This module picks the path that a call takes."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pypace._functions import softmax
from pypace._table import Table
from pypace.torch._attention import blocks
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
    operands, options = checked(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    on_tables = functools.partial(softmax, exp=exp, reciprocal=reciprocal)
    if torch.compiler.is_compiling() or blocks.is_one_block(operands):
        return blocks.attend_at_once(operands, options, on_tables)
    return blocks.attend_in_blocks(
        with_seeds(operands) if dropout_p else operands, options, on_tables
    )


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
    return blocks.attend_in_blocks(
        with_seeds(operands) if dropout_p else operands, options, softmax, recompute
    )
