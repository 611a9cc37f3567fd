"""What an ONNX export sees of a call: its expression, in operators that ONNX has."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch.operands import columns_of, type_of
from pypace._inline import torch as printer
from pypace._inline.evaluation import Evaluator
from pypace._inline.nodes import argument, select
from pypace._inline.numbers import numbers_of
from pypace._inline.roles import exp_role, scaled_role
from pypace._ops import LAYER_NORM, SOFTMAX, Operation, Options
from pypace._ops.operation import ArrayType
from pypace._runtime.plans import Plans
from pypace._runtime.sources import Source
from pypace._spec.description import from_text
from pypace._spec.dtypes import arithmetic_dtype


def is_exporting_to_onnx() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export()


def spell_out(
    operation: Operation, tables: Sequence[Source], arrays: Sequence[Any], options: Options
) -> Tensor:
    """The operation's result."""
    operation.check([type_of(array) for array in arrays], options, columns_of(tables[0]))
    x: Tensor = arrays[0]
    others: Sequence[Tensor | None] = arrays[1:]
    if not operation.on_rows:
        y = _evaluate(
            tables[0], options.role, *_with_columns(operation, tables[0], x, options.axis)
        )
        return y if others[0] is None else y * others[0]
    rows = x.to(getattr(torch, operation.plan_dtype(dtype_name(x.dtype), tables)))
    if operation is SOFTMAX:
        weights = _evaluate(tables[0], "exp", rows - rows.amax(options.axis, keepdim=True))
        total = weights.sum(options.axis, keepdim=True)
        return (weights * _evaluate(tables[1], "reciprocal", total)).to(x.dtype)
    if operation is LAYER_NORM:
        rows = rows - rows[..., :1]  # A large offset would spoil the mean.
        rows = rows - rows.mean(-1, keepdim=True)
    eps = printer.scalar(options.eps, rows.dtype, rows.device)
    y = rows * _evaluate(tables[0], "rsqrt", (rows * rows).mean(-1, keepdim=True) + eps)
    weight, bias = (*others, None)[:2]
    y = y if weight is None else y * weight.to(y.dtype)
    y = y if bias is None else y + bias.to(y.dtype)
    return y.to(x.dtype)


def _with_columns(
    operation: Operation, table: Source, x: Tensor, axis: int
) -> tuple[Tensor, Tensor | None]:
    """x, and the column that each of its elements takes. Vector values get an axis of their own."""
    if (columns := columns_of(table)) is None:
        return x, None
    column = torch.arange(columns, device=x.device)
    if operation.has_values:
        return x.unsqueeze(-1), column
    return x, column.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _evaluate(table: Source, role: str | None, x: Tensor, column: Tensor | None = None) -> Tensor:
    x_dtype = dtype_name(x.dtype)
    wide = argument("x", arithmetic_dtype(x_dtype))
    if not isinstance(table, Plans):
        # A tracer's sizes are tensors or symbols.
        types = [ArrayType([*map(int, t.shape)], dtype_name(t.dtype)) for t in table.arrays[:2]]
        description = from_text(table.settings).of_arrays(*types)
        numbers = printer.prepare(description, x_dtype, x.device, *table.arrays)
        y = Evaluator(description, "origins" in numbers).evaluate(wide, x_dtype)
        return printer.run(y, x, numbers, column).to(x.dtype)
    if role == "exp":
        y = exp_role(table.definition, select(wide > 0, 0, wide))
    elif role in ("reciprocal", "rsqrt"):
        y = scaled_role(table.definition, role, wide)
    else:
        y = Evaluator.of(table.definition).evaluate(wide, x_dtype)
    as_tensor = functools.partial(torch.tensor, device=x.device)
    numbers = {n: as_tensor(np.array(v)) for n, v in numbers_of(table.definition, x_dtype).items()}
    return printer.run(y, x, numbers, column).to(x.dtype)
