"""Prints expressions as PyTorch's operators, using only those that ONNX has as well."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pypace._inline import numbers
from pypace._inline.nodes import Node, argument, round_to, walk
from pypace._spec.description import Description
from pypace._spec.floats import FORMATS


def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number with one dimension. With none, ONNX's optimiser would take 1e-9 for 0."""
    if dtype == torch.float64:  # The exporter would round the argument of `full` to float32.
        return torch.tensor([value], dtype=dtype, device=device)
    return torch.full((1,), value, dtype=dtype, device=device)


def _powers_of_two(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    """They are looked up, since not every runtime's Pow is exact."""
    most = FORMATS[str(dtype).removeprefix("torch.")].max_exponent
    powers = [2.0**power for power in range(1 - most, most + 1)]
    index = (exponent.long() + (most - 1)).clamp(0, len(powers) - 1)
    return torch.tensor(powers, dtype=dtype, device=exponent.device)[index]


def _exponent_of(x: Tensor) -> Tensor:
    most = FORMATS[str(x.dtype).removeprefix("torch.")].max_exponent
    nearest = (x.log() * math.log2(math.e)).round().clamp(max=most).int()
    return nearest - (x < _powers_of_two(nearest, x.dtype)).int()


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "and": torch.logical_and,
    "or": torch.logical_or,
    "select": torch.where,
    "abs": torch.abs,
    "fmod": torch.fmod,
    "fma": lambda a, b, c: a * b + c,
    "has_sign": lambda x: torch.logical_or(x < 0, x.reciprocal() < 0),
    "halve": lambda n: (n.float() * 0.5).floor().int(),
    "exponent_of": _exponent_of,
    "significand_of": lambda x: x / _powers_of_two(_exponent_of(x), x.dtype),
}


def run(
    result: Node,
    x: Tensor,
    arrays: Mapping[str, Tensor],
    column: Tensor | None = None,
    casts: bool = True,
) -> Tensor:
    """The value of an expression in x.

    An array with columns is read at `column`, which broadcasts against x.
    With `casts`, rounding to 16 bits is a cast, which Inductor would leave out.
    """

    def emit(node: Node, *operands: Tensor) -> Tensor:
        dtype = getattr(torch, node.dtype)
        match node.operation:
            case "input":
                return x.to(dtype)
            case "constant":
                return scalar(node.detail, dtype, x.device)
            case "read":
                name, offset = node.detail
                if (array := arrays[name]).ndim > 1:
                    row = operands[0].long() if operands else 0
                    return array.flatten()[row * array[0].numel() + column]  # type: ignore[operator]
                if not operands:
                    return array[offset : offset + 1]
                return (array[offset:] if offset else array)[operands[0].long()]
            case "convert":
                return operands[0].to(dtype)
            case "power_of_two":
                return _powers_of_two(operands[0], dtype)
            case "round_to_16_bits":
                return operands[0].to(getattr(torch, node.detail)).to(dtype)
        return _OPERATIONS[node.operation](*operands)

    (y,) = walk([result], emit, [*_OPERATIONS, "power_of_two", *["round_to_16_bits"] * casts])
    return y if x.ndim else y[0]


def prepare(description: Description, x_dtype: str, device: Any, *arrays: Any) -> numbers.Numbers:
    """`numbers.prepare` for coefficients, points and origins that are tensors, in any layout."""
    coeffs, points, origins = (None if array is None else array.to(device) for array in arrays)
    assert coeffs is not None
    pieces = description.pieces
    if coeffs.ndim == 1:
        coeffs = coeffs.reshape((-1, pieces) if description.soa else (pieces, -1))
    coeffs = coeffs.transpose(0, 1) if description.soa else coeffs

    def rounded(values: Tensor, dtype: str) -> Tensor:
        if dtype == "float64":
            return values.double()
        if dtype == "float32":  # The Inductor of PyTorch 2.11 drops a cast that another follows.
            return torch.maximum(narrow := values.float(), narrow)
        return run(round_to(argument("x", "float64"), dtype), values, {}, casts=False)

    return numbers.prepare(torch, rounded, description, x_dtype, coeffs, points, origins)
