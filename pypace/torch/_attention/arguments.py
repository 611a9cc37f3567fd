"""The arguments of `scaled_dot_product_attention`, checked as PyTorch checks them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Operands(NamedTuple):
    """The tensors of a call. The query has all the leading dimensions of the result."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    query_seeds: Tensor | None = None
    """(..., L, 1). Dropout keeps or drops a weight by the product of its two seeds."""
    key_seeds: Tensor | None = None
    """(1, S)."""


class Options(NamedTuple):
    """The numbers of a call."""

    scale: float
    dropout: float
    diagonal: int | None
    """In causal attention, query i sees the keys up to i + diagonal."""

    @property
    def least_kept(self) -> int:
        """Dropout keeps a weight if the int32 product of its seeds is at least this."""
        return min(round(self.dropout * 2**32), 2**32 - 1) - 2**31

    @property
    def kept_scale(self) -> float:
        """What dropout multiplies the remaining weights by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Operands, Options]:
    """A call's operands as autocast would pass them on, and its options."""
    _require_dense(query=query, key=key, value=value)
    diagonal = 0 if is_causal else None
    if mask is not None:
        if type(mask).__name__ == "CausalBias":  # Importing torch.nn.attention.bias is slow.
            mask, diagonal = None, _diagonal_of(mask, is_causal, query, key)
        else:
            _require_dense(attn_mask=mask)
            if is_causal and query.ndim != 4:  # Only PyTorch's fused kernels take both.
                raise ValueError("attn_mask and is_causal=True together need a 4-d query")
    if is_autocasting(query):
        query, key, value, mask = map(_as_autocast_would, (query, key, value, mask))
    _require_alike(query, key, value, mask)
    query = _with_all_dimensions(query, key, value, enable_gqa)
    if mask is not None:
        mask = _checked_mask(mask, (*query.shape[:-1], key.shape[-2]))
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a number from 0 to 1")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    return Operands(query, key, value, mask), Options(scale, float(dropout_p), diagonal)


def with_seeds(operands: Operands, options: Options) -> Operands:
    """The operands with fresh seeds, from which any block can work out its dropout at any time."""
    if not options.dropout:
        return operands
    query, key = operands[:2]
    query_seeds, key_seeds = (
        torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=query.device) | 1
        for shape in ((*query.shape[:-1], 1), (1, key.shape[-2]))
    )
    return Operands(*operands[:4], query_seeds, key_seeds)


def has_inner_heads(query: Tensor) -> bool:
    """Whether the query is (batch, length, heads, width) in memory. So is the result, then."""
    strides = query.stride()
    return len(strides) == 4 and strides[2] > strides[1] > 0


def is_autocasting(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def _as_autocast_would(x: Any) -> Any:
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu"))


def _require_dense(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} is nested or sparse; expected a dense tensor")


def _require_alike(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    dtype, device = query.dtype, query.device
    if not dtype == key.dtype == value.dtype or dtype not in _FLOATS:
        raise TypeError(
            f"query, key and value have the dtypes {dtype}, {key.dtype} and {value.dtype}; "
            "expected the same one, of float16, bfloat16, float32 and float64"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; expected bool, float32 or {dtype}")
    for name, tensor in (("key", key), ("value", value), ("attn_mask", mask)):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected the query's device, {device}")


def _with_all_dimensions(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensor:
    """The query, broadcast against the leading dimensions of the key and the value."""
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 + enable_gqa or q[-1] != k[-1] or k[-2] != v[-2]:
        heads = "heads, " if enable_gqa else ""
        expected = f"(..., {heads}L, E), (..., {heads}S, E) and (..., {heads}S, Ev)"
        raise _shape_error(q, k, v, expected)
    end = -3 if enable_gqa else -2
    if enable_gqa and not (k[-3] and v[-3] and q[-3] % k[-3] == 0 and q[-3] % v[-3] == 0):
        raise _shape_error(q, k, v, "the query's heads to be a multiple of the others'")
    if len(q) == len(k) == len(v) and q[:end] == k[:end] == v[:end]:
        return query
    try:
        leading = torch.broadcast_shapes(q[:end], k[:end], v[:end])  # type: ignore[no-untyped-call]
    except RuntimeError:
        expected = "leading dimensions that broadcast (grouped heads need enable_gqa=True)"
        raise _shape_error(q, k, v, expected) from None
    return query.expand(*leading, *q[end:])


def _shape_error(query: Any, key: Any, value: Any, expected: str) -> ValueError:
    return ValueError(
        f"query, key and value have the shapes {tuple(query)}, {tuple(key)} and {tuple(value)}; "
        f"expected {expected}"
    )


def _checked_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """The mask with as many dimensions as the scores."""
    missing = len(scores) - mask.ndim
    pairs = zip(mask.shape, scores[max(missing, 0) :], strict=False)
    if missing < 0 or any(size != wanted and size != 1 for size, wanted in pairs):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts to the "
            f"scores', {scores}"
        )
    return mask[(None,) * missing] if missing else mask


def _diagonal_of(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> int:
    lengths = bias.seq_len_q, bias.seq_len_kv
    if is_causal or lengths != (*query.shape[-2:-1], *key.shape[-2:-1]):
        raise ValueError(
            f"attn_mask is a CausalBias for the lengths {lengths}; expected those of the query "
            "and the key, and is_causal=False"
        )
    return int(lengths[1] - lengths[0]) if bias.variant.name == "LOWER_RIGHT" else 0
