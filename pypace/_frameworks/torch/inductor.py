"""A small table as a loop body for Inductor, which reads its numbers from one flat tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch import _private
from pypace._inline import torch as printer
from pypace._inline.evaluation import Evaluator
from pypace._inline.nodes import Node, argument, round_to, walk
from pypace._inline.numbers import numbers_of
from pypace._spec.definition import Definition
from pypace._spec.description import Description, from_text

# Up to these sizes fusing is quicker than the operator. A GPU bisects, and a CPU scans.
_MOST_PIECES_ON_GPU, _HIGHEST_DEGREE_ON_GPU = 64, 7
_MOST_COEFFS_ON_CPU = 32

_OPERATIONS = {
    **{name: name for name in ("add", "sub", "mul", "lt", "le", "eq", "ne", "abs", "fma")},
    "select": "where",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "shift_left": "bitwise_left_shift",
    "shift_right": "bitwise_right_shift",
}


def is_quicker(description: Description, x_dtype: str, device: str) -> bool:
    """Whether a table should be fused, given x's dtype and the type of its device."""
    modes = description.modes
    if "float64" in (x_dtype, description.dtype) or modes.outside == "periodic":
        return False
    if modes.arithmetic.is_hardware and not description.dtype == x_dtype == "float32":
        return False
    if description.linear_scan or description.columns is not None or modes.fixed:
        return False
    if device == "cuda":
        return (
            description.pieces <= _MOST_PIECES_ON_GPU
            and description.degree <= _HIGHEST_DEGREE_ON_GPU
        )
    # Inductor's other vector types have no fused multiply-add.
    has_fma = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    is_small = description.pieces * (description.degree + 1) <= _MOST_COEFFS_ON_CPU
    return device == "cpu" and has_fma and is_small and x_dtype == "float32" and not modes.reduction


def _sizes(description: Description) -> dict[str, int]:
    """The arrays in the flat tensor, in order. Tables with and without origins share a graph."""
    pieces = description.pieces
    sizes = {f"c{power}": pieces for power in range(description.degree + 1)}
    sizes |= {"origins": pieces, "thresholds": pieces - 1}
    return sizes if description.modes.outside == "extend" else sizes | {"limits": 4}


def flat_numbers(definition: Definition, x_dtype: str) -> Any:
    """A `Table`'s numbers as `evaluate_inline` takes them, in NumPy."""
    zeros = np.zeros(definition.description.pieces, np.float32)
    numbers = {"origins": zeros} | numbers_of(definition, x_dtype)
    return np.concatenate([numbers[name] for name in _sizes(definition.description)])


def traced_flat_numbers(description: Description, x: Tensor, arrays: Sequence[Any]) -> Tensor:
    """The same from coefficients, points and origins that are tensors. Bad points give NaN."""
    arrays = [None if tensor is None else tensor.detach() for tensor in arrays]
    numbers = printer.prepare(description, dtype_name(x.dtype), x.device, *arrays)
    numbers.setdefault("origins", torch.zeros_like(numbers["c0"]))
    points = arrays[1]
    is_good = (points[:-1] <= points[1:]).all() & points[1:-1].isfinite().all()
    flat = torch.cat([numbers[name] for name in _sizes(description)])
    return torch.where(is_good, flat, math.nan)


@functools.cache
def register(overload: Any, operator: Any) -> bool:
    """Registers the lowering of `evaluate_inline`, and says whether this PyTorch has the means."""
    with _private.unwatched():
        inductor = _private.inductor()
    if inductor is not None:
        inductor.register_lowering(overload, type_promotion_kind=None)(
            functools.wraps(_lower)(functools.partial(_lower, inductor, operator))
        )
    return inductor is not None


def _expression(
    description: Description, x_dtype: str, order: int, has_gate: bool, scans: bool
) -> Node:
    # Inductor holds a 16-bit value as a float32 that it has not rounded.
    x = round_to(argument("x", "float32"), x_dtype)
    y = Evaluator(description, has_origins=True, scans=scans).evaluate(x, x_dtype, order)
    if has_gate:
        gate = round_to(argument("gate", "float32"), x_dtype)
        y = (y if order else round_to(y, x_dtype)) * gate
    return round_to(y, x_dtype)


def _has_neighbours(node: Any) -> bool:
    """Whether a node of the graph has any other to be fused with."""

    def is_loop(other: Any, onward: Callable[[Any], Any]) -> bool:
        if (
            getattr(other.target, "is_view", False)
            or other.target is torch.ops.aten.reshape.default
        ):
            return any(is_loop(further, onward) for further in onward(other))
        tags = {*getattr(other.target, "tags", ())} & {torch.Tag.pointwise, torch.Tag.reduction}
        return bool(tags) or other.target is node.target

    inputs = [given for given in node.args[:2] if given is not None]
    return any(is_loop(other, lambda view: view.args[:1]) for other in inputs) or any(
        is_loop(other, lambda view: view.users) for other in node.users
    )


def _lower(inductor: Any, operator: Any, x: Any, gate: Any, *arguments: Any) -> Any:
    """`evaluate_inline` as a loop body for Inductor. With no neighbour, `operator` is quicker."""
    if not _has_neighbours(inductor.V.graph.current_node):
        return inductor.fallback_handler(operator, add_to_fallback_set=False)(
            x, gate, *arguments[:-2]
        )
    order, _role, numbers, text = arguments[-4:]
    description, ops, device, dtype = from_text(text), inductor.ops, x.get_device(), x.get_dtype()
    scans = device.type == "cpu"
    y = _expression(description, dtype_name(dtype), order, gate is not None, scans)
    sizes = _sizes(description)
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    numbers.realize()
    given = {"x": x, "gate": gate, "numbers": numbers}
    load = {name: tensor.make_loader() for name, tensor in given.items() if tensor is not None}

    def emit(index: Any, node: Node, *operands: Any) -> Any:
        kind = getattr(torch, node.dtype)
        match node.operation:
            case "input":
                return ops.to_dtype(load[node.detail](index), kind)
            case "constant":
                return ops.constant(node.detail, kind)
            case "read":
                name, offset = node.detail
                place = inductor.sympy.Integer(starts[name] + offset)
                if operands:
                    place += ops.indirect_indexing(
                        operands[0], sizes[name], check=False, wrap_neg=False
                    )
                return load["numbers"]([place])
            case "convert":
                return ops.to_dtype(operands[0], kind)
            case "bitcast":
                return ops.to_dtype_bitcast(
                    operands[0], kind, getattr(torch, node.operands[0].dtype)
                )
            case "round_to_16_bits":
                return ops.to_dtype(ops.to_dtype(operands[0], dtype, use_compute_types=False), kind)
        return getattr(ops, _OPERATIONS[node.operation])(*operands)

    def body(index: Any) -> Any:
        (result,) = walk([y], functools.partial(emit, index), ["round_to_16_bits"])
        return ops.to_dtype(result, dtype)

    result = inductor.Pointwise.create(
        device=device, dtype=dtype, inner_fn=body, ranges=x.get_size()
    )
    # If a neighbour worked in place on the result, Inductor's tuner would clone it for each trial,
    # time the cloning, and so pick the kernel's block size at random.
    getattr(inductor.V.graph, "never_reuse_buffers", set()).add(result.realize())
    return result
