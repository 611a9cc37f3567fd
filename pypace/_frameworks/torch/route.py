"""Takes a user's call on tensors to its operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace._arrays.torch import LIBRARY, dtype_name
from pypace._frameworks.torch import elementwise, fusion, rows, values  # noqa: F401
from pypace._frameworks.torch._private import (
    PLAIN_TYPES,
    current_device,
    current_stream,
    empty_on_current_gpu,
    have_memory,
    is_watched,
    is_zero_tensor,
)
from pypace._frameworks.torch.autograd import GradientError, need_grad
from pypace._frameworks.torch.operands import as_tensor, type_of
from pypace._frameworks.torch.operator import OPERATORS
from pypace._frameworks.torch.sharded import is_sharded, run_on_shards, whole
from pypace._ops import DEFAULTS, EVALUATE, Operation, Options, launch
from pypace._ops.launch import SMALL_COUNT, evaluate_contiguous
from pypace._ops.operation import require_fits
from pypace._runtime.sources import Source, with_numbers
from pypace._spec.dtypes import require_supported
from pypace._spec.shapes import TABLE_ARRAYS, matrix_shape, row_axis


def run(
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any = None,
) -> Any:
    x, source, watched = arrays[0], tables[0], is_watched()
    # A small call that has been made before. This is `launch.run`'s first branch without
    # the Python calls that lead there, which would be a third of its time. A tensor without
    # memory fails here in one way or another, and gets its proper treatment below.
    if (
        not watched
        and operation is EVALUATE
        and options is DEFAULTS
        and arrays[1] is out is None
        and type(x) in PLAIN_TYPES
        and not (x.requires_grad or x.is_neg() or is_zero_tensor(x))
    ):
        try:
            dtype, device = x.dtype, x.get_device()
            key: Any = dtype, device, device >= 0 and current_stream(device)
            call = source.calls.get((key, source.key(LIBRARY), x.shape) if source.arrays else key)
            count = x.numel()
            if call and count < SMALL_COUNT and x.is_contiguous() and not x.is_nested:
                table, code, context, use = call.contiguous
                if device >= 0 and device == current_device():
                    y = empty_on_current_gpu(tuple(x.shape), x.stride(), dtype)
                else:
                    y = torch.empty_like(x)
                if not evaluate_contiguous(table, code, count, x.data_ptr(), y.data_ptr(), context):
                    if use:
                        use.note()
                    return y
        except RuntimeError:
            pass

    if operation.on_rows and x.is_cuda and x.dtype.itemsize == 2 and torch.is_autocast_enabled():
        x = x.float()  # PyTorch's own softmax and norms do the same.
        arrays = (x, *arrays[1:])
    given = (*arrays, *source.arrays, out)
    is_direct, needs_grad, are_tensors = not watched and have_memory(given), False, True
    for value in given:
        if value is None:
            continue
        if isinstance(value, torch.Tensor):
            needs_grad = needs_grad or value.requires_grad
        else:
            are_tensors = False
    needs_grad = needs_grad and torch.is_grad_enabled()
    if is_direct and not needs_grad:
        return launch.run(operation, tables, arrays, options, out)
    operator = OPERATORS[operation.name]
    if is_direct and are_tensors and out is None and not source.arrays:
        return operator.record(tables, arrays, options)

    if out is not None:
        if needs_grad:
            raise GradientError(
                "out= does not support autograd, but an argument requires grad: leave out= away, "
                "or call under torch.no_grad()"
            )
        if not isinstance(out, torch.Tensor):
            raise TypeError(
                f"out is a {type(out).__name__}; expected a tensor, as the call is traced"
            )
        result = run(operation, tables, arrays, options)
        require_fits(type_of(out), "out", type_of(result))
        return out.copy_(result)

    arrays = [as_tensor(array, operation.inputs[i]) for i, array in enumerate(arrays)]
    numbers = [as_tensor(array, TABLE_ARRAYS[i]) for i, array in enumerate(source.arrays)]
    if numbers and needs_grad:
        elementwise.refuse_gradients(need_grad(numbers[1:2]), need_grad(numbers[2:]))
    if operation.has_axis:  # A negative axis stays right under `vmap`.
        options = Options(axis=row_axis(options.axis, x.ndim) - x.ndim, eps=options.eps)
    if is_direct:
        return operator.record(with_numbers(tables, numbers), arrays, options)
    if is_sharded(x):
        return run_on_shards(operator, tables, arrays, numbers, options)
    if not operation.on_rows and is_sharded(arrays[1]):
        raise TypeError("gate is a DTensor, so x must be one too")
    tables = with_numbers(tables, [whole(tensor) for tensor in numbers])
    return operator.dispatch(tables, [whole(tensor) for tensor in arrays], options)


def cast(array: Any, dtype: str) -> Any:
    return array.to(getattr(torch, dtype)).contiguous()


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    if not (is_watched() or need_grad([coeffs])) and have_memory([coeffs]):
        return launch.transpose(coeffs, degree, from_aos)
    require_supported(dtype_name(coeffs.dtype), "coeffs")
    matrix = coeffs.reshape(matrix_shape(coeffs.shape, degree, from_aos))
    return matrix.t().clone(memory_format=torch.contiguous_format)
