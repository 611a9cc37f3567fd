"""The operators under `vmap`: one call on the whole batch wherever that is possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace._ops import CHANNELS, SCALAR, Operation
from pypace._ops.operation import VECTORS, batch_becomes_columns
from pypace._spec.description import from_text
from pypace._spec.shapes import pieces_and_degree


def all_of(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else (results,)


def one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _call(operation: Operation, *arguments: Any) -> Sequence[Any]:
    return all_of(getattr(torch.ops.pypace, operation.name).default(*arguments))


def _batch_first(tensor: Any, dim: int | None, size: int) -> Any:
    """A view with the batch in dimension 0, whether or not the tensor had one."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_columns(operation: Operation, size: int, pairs: Sequence[Any]) -> Sequence[Any] | None:
    """The results from one table with a column for each member, or None if there can be none."""
    (points, points_dim), (origins, origins_dim), (settings, _), (order, _), *role = pairs[3:]
    if (
        points is None
        or points_dim is not None
        or origins_dim is not None
        or any(r for r, _ in role)
    ):
        return None
    x, gate, coeffs = (_batch_first(tensor, dim, size) for tensor, dim in pairs[:3])
    description = from_text(settings)
    if not batch_becomes_columns(description, coeffs.numel(), x.shape[1:], x.is_cuda):
        return None
    pieces, degree = pieces_and_degree(coeffs.shape[1:], points.shape, not description.soa)
    sizes = (degree + 1, pieces) if description.soa else (pieces, degree + 1)
    table = coeffs.reshape(size, *sizes).movedim(0, -1), points, origins, settings
    results = _call(CHANNELS[SCALAR.index(operation)], x, gate, *table, order, -x.ndim)
    likes = filter(None, operation.results)
    return [
        result.movedim(-1, 0).reshape(coeffs.shape) if like == "coeffs" else result
        for like, result in zip(likes, results, strict=True)
    ]


def vmap_kernel(
    operation: Operation, info: Any, dims: Sequence[int | None], *arguments: Any
) -> Any:
    size, pairs = info.batch_size, list(zip(arguments, dims, strict=False))
    inputs = dict(zip(operation.inputs, arguments, strict=False))
    like_x = {index for index, name in enumerate(operation.inputs) if name not in VECTORS}
    likes = list(filter(None, operation.results))
    has_sums = any(
        like == "coeffs" or (like in VECTORS and inputs[like] is not None) for like in likes
    )
    if not has_sums and all(dim is None or index in like_x for index, dim in enumerate(dims)):
        moved = (_batch_first(*p, size) if i in like_x else p[0] for i, p in enumerate(pairs))
        axes = [None if like in VECTORS else 0 for like in likes]
        return one_or_all(_call(operation, *moved)), one_or_all(axes)

    results = _as_columns(operation, size, pairs) if operation in SCALAR else None
    if results is None:

        def member(index: int) -> Sequence[Any]:
            """For an empty batch, an empty sum gives an argument of the right shape."""
            own = (a if d is None else a.select(d, index) if size else a.sum(d) for a, d in pairs)
            return _call(operation, *own)

        members = [member(index) for index in range(size or 1)]
        results = [torch.stack(each)[:size] for each in zip(*members, strict=True)]
    return one_or_all(results), one_or_all([0] * len(results))
