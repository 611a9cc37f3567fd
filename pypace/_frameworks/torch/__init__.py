"""pypace's calls on PyTorch tensors. Importing this registers the operators `torch.ops.pypace`."""

from __future__ import annotations

from typing import Any

import torch

from pypace._arrays.torch import LIBRARY, dtype_name
from pypace._binding import lib
from pypace._frameworks.torch import eager, rows
from pypace._frameworks.torch.elementwise import evaluate_locally, require_like
from pypace._frameworks.torch.operands import Operands, as_tensor, operands_of, row_operands
from pypace._frameworks.torch.operator import GradientError, have_memory, is_watched, need_grad
from pypace._frameworks.torch.sharded import Shards, is_sharded, whole
from pypace._runtime import launch
from pypace._runtime.sources import Planned, Source
from pypace._spec.dtypes import require_supported
from pypace._spec.shapes import matrix_shape, row_axis

_evaluate_contiguous = lib.pace_evaluate_contiguous
_SMALL_COUNT: int = lib.PACE_SMALL_COUNT
_empty_like = torch.empty_like
_call_key = LIBRARY.call_key


def _is_plain_call(arrays: list[Any]) -> bool:
    return not (is_watched() or need_grad(arrays)) and have_memory(arrays)


def evaluate(source: Source, x: Any, gate: Any, out: Any, linear_scan: bool) -> Any:
    if not is_watched():
        if out is None and not linear_scan:
            # `launch.evaluate`'s first lines, without the Python calls that lead there: they
            # would be most of a small call's time. Whatever fails gets its proper error below.
            if gate is None and not x.requires_grad:
                try:
                    key = source.repeat_key(LIBRARY, x) if source.arrays else _call_key(x)
                    repeat = source.repeats.get(key)
                    if repeat is not None and (count := x.numel()) < _SMALL_COUNT:
                        table, dtype, context = repeat
                        result = _empty_like(x)
                        if not _evaluate_contiguous(
                            table, dtype, count, x.data_ptr(), result.data_ptr(), context
                        ):
                            return result
                except RuntimeError:  # a tensor without memory
                    pass
            if (result := eager.evaluate(source, x, gate)) is not None:
                return result
        if _is_plain_call([x, gate, out, *source.arrays]):
            return launch.evaluate(source, x, gate, out, linear_scan)

    operands, gate = operands_of(source, x), as_tensor(gate, "gate")
    if linear_scan:
        operands = Operands(*operands[:3], operands.settings + " linear_scan")
    if out is None:
        return evaluate_operands(x, gate, operands)
    if need_grad([x, gate, out, *operands]):
        raise GradientError(
            "out= does not support autograd, but an argument requires grad: leave out= away, or "
            "call under torch.no_grad()"
        )
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out is a {type(out).__name__}; expected a tensor, as the call is traced")
    require_like(out, "out", x)
    return out.copy_(evaluate_operands(x, gate, operands))


def evaluate_operands(x: Any, gate: Any, operands: Operands) -> Any:
    tensors = operands[:3]
    if not is_sharded(x):
        if is_sharded(gate):
            raise TypeError("gate is a DTensor, so x must be one too")
        table, points, origins = [whole(tensor) for tensor in tensors]
        return evaluate_locally(x, gate, table, points, origins, operands.settings)
    require_like(gate, "gate", x)
    shards = Shards(x)
    table, points, origins = [shards.shared(tensor) for tensor in tensors]
    x, gate = shards.local(x, "x"), shards.local(gate, "gate")
    return shards.join(evaluate_locally(x, gate, table, points, origins, operands.settings))


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    if _is_plain_call([coeffs]):
        return launch.transpose(coeffs, degree, from_aos)
    require_supported(dtype_name(coeffs.dtype), "coeffs")
    matrix = coeffs.reshape(matrix_shape(coeffs.shape, degree, from_aos))
    return matrix.t().clone(memory_format=torch.contiguous_format)


def _as_autocast_would(x: torch.Tensor) -> torch.Tensor:
    """On a GPU, autocast runs PyTorch's own softmax and norms in float32."""
    is_narrow = x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_narrow and x.is_cuda and torch.is_autocast_enabled() else x


def softmax(exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any:
    x = _as_autocast_would(x)
    if _is_plain_call([x]):
        return launch.softmax(exp, reciprocal, x, axis)
    axis = row_axis(axis, x.ndim)
    if is_sharded(x):
        shards = Shards(x, axis)
        return shards.join(softmax(exp, reciprocal, shards.local(x, "x"), axis))
    r, e = row_operands(x, [reciprocal, exp], last_is_exp=True)
    return rows.softmax(x, e[0], r[0], e[1], r[1], e[2], r[2], axis - x.ndim)


def normalize(rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    x = _as_autocast_would(x)
    if _is_plain_call([x, weight, bias]):
        return launch.normalize(rsqrt, x, weight, bias, eps, centred)
    axis = row_axis(-1, x.ndim)
    weight, bias = as_tensor(weight, "weight"), as_tensor(bias, "bias")
    if is_sharded(x):
        shards = Shards(x, axis)
        x, weight, bias = shards.local(x, "x"), shards.shared(weight), shards.shared(bias)
        return shards.join(normalize(rsqrt, x, weight, bias, eps, centred))
    (table,) = row_operands(x, [rsqrt])
    return rows.normalize(x, whole(weight), whole(bias), *table, eps, centred)
