"""The general path: attention in PyTorch's operators, a block of queries at a time.

A block holds whole rows of scores, so any softmax will do.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypace.torch._attention.arguments import Operands, Options, has_inner_heads, is_autocasting
from pypace.torch._attention.recompute import recomputed

Softmax = Callable[[Tensor], Tensor]
"""It maps scores to weights along the last axis. A hidden key has the score -inf."""

# A CPU's block fits its cache, and a GPU's is large enough to keep all of it busy.
MOST_SCORES = {"cpu": 1 << 20, "cuda": 1 << 28}
# Fewer queries would starve the matrix products, and more would hide too many keys if causal.
FEWEST_QUERIES, MOST_QUERIES = 64, {"cpu": 128, "cuda": 1024}


class _Thread(threading.local):
    bounds: list[Tensor] | None = None


_thread = _Thread()


def noting_bounds(bounds: list[Tensor], attend: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls `attend`. If it takes this path, `bounds` gets the scores' extremes before any mask."""
    _thread.bounds = bounds
    try:
        return attend(*args)
    finally:
        _thread.bounds = None


def is_one_block(operands: Operands) -> bool:
    query, key = operands[:2]
    device, scores = query.device.type, math.prod(query.shape[:-1]) * key.shape[-2]
    if device not in MOST_SCORES or scores <= min(MOST_SCORES.values()):
        return True
    return scores <= MOST_SCORES[device] and query.shape[-2] <= MOST_QUERIES[device]


def attend_at_once(options: Options, softmax: Softmax, *operands: Any) -> Tensor:
    """Attention as one block, whatever its size."""
    return _finished(_attend(options, softmax, *_widened(Operands(*operands)))[0], operands[0])


def attend_in_blocks(
    operands: Operands, options: Options, softmax: Softmax, recompute: bool = True
) -> Tensor:
    """Attention in memory that is linear in the length; with `recompute`, backward too."""
    if is_one_block(operands):
        return attend_at_once(options, softmax, *operands)
    device, keys = operands.query.device.type, operands.key.shape[-2]
    queries = min(max(MOST_SCORES[device] // keys, FEWEST_QUERIES), MOST_QUERIES[device])
    queries = min(queries, operands.query.shape[-2])

    def attend_heads(heads: Operands) -> Tensor:
        results: list[Tensor] = []
        for index, block in enumerate(_split_queries(_widened(heads), queries)):
            shifted = options
            if options.diagonal is not None:
                shifted = options._replace(diagonal=options.diagonal + index * queries)
            attend = functools.partial(_attend, shifted, softmax)
            results += recomputed(attend, *block) if recompute else attend(*block)
        return torch.cat(results, -2)

    most_heads = max(MOST_SCORES[device] // (queries * keys), 1)
    return _finished(_by_heads(attend_heads, operands, most_heads), operands.query)


def _widened(operands: Operands) -> Operands:
    """16 bits would blur large scores and small weights."""
    if operands.query.dtype.itemsize > 2:
        return operands
    query, key, value = (tensor.float() for tensor in operands[:3])
    return Operands(query, key, value, *operands[3:])


def _finished(result: Tensor, query: Tensor) -> Tensor:
    if result.dtype != query.dtype:
        result = result.to(query.dtype)
    if has_inner_heads(query):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result.contiguous()


def _size(tensor: Tensor | None, dim: int) -> int:
    return 1 if tensor is None or tensor.ndim < -dim else tensor.shape[dim]


def _by_heads(attend: Callable[[Operands], Tensor], operands: Operands, most: int) -> Tensor:
    """Splits the leading dimensions, outermost first, until each part has few enough heads."""
    leading = operands.query.shape[:-2]
    if math.prod(leading) <= most:
        return attend(operands)
    dim = next(dim for dim, size in enumerate(leading) if size > 1) - operands.query.ndim
    sizes = [_size(tensor, dim) for tensor in operands]
    groups = math.gcd(*[size for size in sizes if size > 1])  # Query heads stay with their keys.
    if groups == 1:
        return attend(operands)
    step = max(most * groups // math.prod(leading), 1)
    parts: list[Any] = [
        [tensor] * -(-groups // step) if size == 1 else tensor.split(step * size // groups, dim)  # type: ignore[union-attr]
        for tensor, size in zip(operands, sizes, strict=True)
    ]
    results = [_by_heads(attend, Operands(*part), most) for part in zip(*parts, strict=True)]
    return torch.cat(results, dim)


def _split_queries(operands: Operands, count: int) -> list[Operands]:
    query, key, value, mask, query_seeds, key_seeds = operands
    blocks = -(-query.shape[-2] // count)
    parts: list[Any] = [
        [tensor] * blocks if _size(tensor, -2) == 1 else tensor.split(count, -2)  # type: ignore[union-attr]
        for tensor in (query, mask, query_seeds)
    ]
    return [Operands(q, key, value, m, s, key_seeds) for q, m, s in zip(*parts, strict=True)]


def _attend(options: Options, softmax: Softmax, *tensors: Any) -> tuple[Tensor]:
    """One block. Without seeds, PyTorch draws the dropout."""
    query, key, value, mask, query_seeds, key_seeds = tensors
    is_eager = not torch.compiler.is_compiling()
    query, bounds = query * options.scale, _thread.bounds if is_eager else None
    with without_autocast(query):
        skips_keys = is_eager and options.diagonal is not None
        if skips_keys and (seen := max(options.diagonal + query.shape[-2], 1)) < key.shape[-2]:
            if bounds is not None and query.numel():
                bounds += _grouped_product(query.detach(), key.detach()[..., seen:, :].mT).aminmax()
            key, value = key[..., :seen, :], value[..., :seen, :]
            mask, key_seeds = (t if t is None else t[..., :seen] for t in (mask, key_seeds))
        scores = _grouped_product(query, key.transpose(-2, -1))
        if bounds is not None and scores.numel():
            bounds += scores.detach().aminmax()
        scores, is_blind = _masked(scores, mask, options.diagonal)
        weights = softmax(scores)
        if query_seeds is not None:
            is_kept = query_seeds * key_seeds >= options.least_kept
            weights = torch.where(is_kept, weights * options.kept_scale, 0)
        elif options.dropout:
            weights = torch.dropout(weights, options.dropout, train=True)
        result = _grouped_product(weights, value)
    return (result if is_blind is None else torch.where(is_blind, 0, result),)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if is_autocasting(x):
        return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)
    return contextlib.nullcontext()


def _grouped_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, where each head of the matrix serves a group of the rows' heads."""
    shape, matrix_shape, groups = rows.shape, matrix.shape, _size(matrix, -3)
    if len(shape) < 3 or not groups:
        return rows @ matrix
    grouped = shape[-3] // groups * shape[-2], shape[-1]
    if len(shape) == len(matrix_shape) == 4 and shape[0] == matrix_shape[0]:
        # This spares a small call the time that matmul takes to find out the same.
        product = torch.bmm(rows.reshape(shape[0] * groups, *grouped), matrix.flatten(0, 1))
    else:
        product = rows.reshape(*shape[:-3], groups, *grouped) @ matrix
    return product.view(*shape[:-1], matrix_shape[-1])


def _masked(
    scores: Tensor, mask: Tensor | None, diagonal: int | None
) -> tuple[Tensor, Tensor | None]:
    """The masked scores, and which rows see no key. Those stay unmasked, or they would be NaN."""
    if diagonal is not None:
        if mask is None and diagonal >= 0:
            corner = scores[..., diagonal:] if diagonal else scores
            corner.masked_fill_(~_seen(corner, 0), -math.inf)
            return scores, None
        seen = _seen(scores, diagonal)
        if mask is not None:
            seen = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
        mask = seen
    if mask is None:
        return scores, None
    # The mask is small beside the scores, so all that can be done to it alone is.
    if mask.dtype == torch.bool:
        is_blind = ~mask.any(-1, keepdim=True)
        return torch.where(mask | is_blind, scores, -math.inf), is_blind
    is_blind = (mask == -math.inf).all(-1, keepdim=True)
    return scores + torch.where(is_blind, 0, mask), is_blind


def _seen(scores: Tensor, diagonal: int) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(diagonal)
