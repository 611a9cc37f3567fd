"""Launches the kernels. Operands are 4-d and not empty, with as many key heads as value heads."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pypace._frameworks.torch._private import current_device
from pypace._spec.definition import Definition
from pypace.torch._attention.arguments import Operands, Options
from pypace.torch._attention.fused import backward, decoding, forward, tables, tuning
from pypace.torch._attention.fused.tiles import View, padded
from pypace.torch._attention.fused.tuning import Tiling


class Launch(NamedTuple):
    """A launch that has been made."""

    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    compiled: Any

    @property
    def can_repeat(self) -> bool:
        """Whether the tensors' addresses stand only in their views."""
        return not any(isinstance(argument, TensorDescriptor) for argument in self.arguments)


@functools.cache
def gpu_of(device: int) -> tuning.Gpu:
    properties = torch.cuda.get_device_properties(device)
    return tuning.Gpu(properties.major == 9, properties.multi_processor_count)


def run(kernel: Any, grid: tuple[int, int], tiling: Tiling, *arguments: Any) -> Launch:
    """A kernel's first argument is a view, and its last two are the tile's sizes."""
    device = arguments[0].data.get_device()
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return run(kernel, grid, tiling, *arguments)
    arguments += tiling.queries, tiling.keys
    return Launch(kernel, grid, arguments, kernel[grid](*arguments, **tiling.options()))


def _view(tensor: Tensor) -> View:
    return View(tensor, *tensor.stride())


def _broadcast_view(tensor: Tensor | None) -> View | None:
    if tensor is None:
        return None
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, *[stride if size > 1 else 0 for size, stride in pairs])


def _descriptor(tensor: Tensor, rows: int) -> TensorDescriptor | None:
    """The copy engine needs contiguous rows that start at multiples of 16 bytes."""
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % 16 or not all(s and s % 8 == 0 for s in outer):
        return None
    return TensorDescriptor.from_tensor(tensor, [1, 1, rows, padded(tensor.shape[-1])])


class _Call:
    """A call's sizes, and the arguments that its kernels share."""

    def __init__(self, operands: Operands, options: Options) -> None:
        query, key, value, mask, query_seeds, key_seeds = operands
        self.batch, self.heads, self.queries, width = query.shape
        _, self.key_heads, self.keys, value_width = value.shape
        self.gpu, self.group = gpu_of(query.get_device()), self.heads // self.key_heads
        self.scores = self.batch * self.heads * self.queries * self.keys
        self.widths, self.widest = (width, value_width), max(width, value_width)

        dropout = None
        if query_seeds is not None:
            dropout = query_seeds, *query_seeds.stride()[:2], key_seeds, options.least_kept
        self.inputs = _view(query), _view(key), _view(value), _broadcast_view(mask), dropout
        diagonal = self.keys if options.diagonal is None else options.diagonal
        self.limits = self.queries, self.keys, diagonal
        # Where it can, a kernel leaves the scale to the exp, which multiplies in any case.
        has_bias = mask is not None and mask.dtype != torch.bool
        scales = has_bias or not 2**-30 < options.scale < 2**30
        numbers = *self.limits, options.scale, options.kept_scale
        self.rest = self.heads, self.group, *numbers, scales, *self.widths

    def tiling(self, kernel: str) -> Tiling:
        return tuning.tiling_of(kernel, self.widest, self.gpu.is_hopper)

    def descriptors(self, rows: int, *tensors: Tensor) -> list[TensorDescriptor | None]:
        pays = self.gpu.is_hopper and self.scores >= tuning.FEWEST_SCORES_FOR_DESCRIPTORS
        return [_descriptor(tensor, rows) if pays else None for tensor in tensors]

    def query_tiles(self, tiling: Tiling) -> tuple[int, int]:
        return self.batch * self.heads * -(-self.queries // tiling.queries), 1


def for_tables(exp: Definition, reciprocal: Definition) -> Kernels | None:
    """The kernels for these tables, or None if one is too large to print."""
    functions = tables.exp_function(exp), tables.reciprocal_function(reciprocal)
    return None if any(function is None for function in functions) else Kernels(*functions)


class Kernels(NamedTuple):
    """The kernels with two tables' functions in them."""

    exp: Any
    reciprocal: Any

    def attend(
        self, operands: Operands, options: Options, result: Tensor, statistics: Tensor | None = None
    ) -> list[Launch]:
        """Fills the result, and the statistics that a backward pass needs if they are given."""
        call = _Call(operands, options)
        is_decoding = tuning.is_decoding(call.queries, call.group, call.keys, call.scores)
        if is_decoding and statistics is None and not options.dropout:
            return self._decode(call, options, result)
        shuffles = call.gpu.is_hopper and self.exp.shuffles
        tiling = call.tiling("attend_with_shuffles" if shuffles else "attend")
        outputs = _view(result), None if statistics is None else _view(statistics.mT)
        descriptors = call.descriptors(tiling.keys, operands.key, operands.value)
        arguments = *call.inputs, *outputs, *descriptors, *self, *call.rest
        return [run(forward.attend, call.query_tiles(tiling), tiling, *arguments)]

    def _decode(self, call: _Call, options: Options, result: Tensor) -> list[Launch]:
        (query, key, value, mask, _), (width, value_width) = call.inputs, call.widths
        pairs, rows = call.batch * call.key_heads, call.group * call.queries
        tiling, span = tuning.for_decoding(call.gpu, pairs, rows, call.keys, call.widest)
        grid = pairs, -(-call.keys // span)
        size = decoding.scratch_size(rows, grid[1], span, value_width)
        scratch = View(result.new_empty(pairs * size, dtype=torch.float32), 0, size, 0, 1)
        shared = scratch, span, call.key_heads, call.group, *call.limits[:2]
        scoring = query, key, mask, *shared, call.limits[2], options.scale, width
        return [
            run(decoding.score, grid, tiling, *scoring),
            run(decoding.weigh, grid, tiling, value, _view(result), *shared, *self, value_width),
        ]

    def differentiate(
        self,
        operands: Operands,
        options: Options,
        outputs: list[Tensor],
        grad: Tensor,
        grads: list[Tensor],
    ) -> None:
        """Fills `grads`: those of the query, the key, the value and perhaps the mask."""
        call, (result, statistics) = _Call(operands, options), outputs
        if grad.stride(-1) != 1:  # That of a sum would be read an element at a time.
            grad = grad.contiguous()
        given = (
            *call.inputs,
            _view(statistics.mT),
            _view(grad),
            _view(torch.empty_like(statistics).mT),
        )
        rest = self.exp, *call.rest

        tiling = call.tiling("for_queries")
        descriptors = call.descriptors(tiling.keys, operands.key, operands.value)
        arguments = *given, _view(result), _view(grads[0]), *descriptors, *rest
        run(backward.for_queries, call.query_tiles(tiling), tiling, *arguments)

        tiling = call.tiling("for_keys")
        descriptors = call.descriptors(tiling.queries, operands.query, grad)
        sums = torch.zeros_like(grads[3], dtype=torch.float32) if len(grads) > 3 else None
        results = _view(grads[1]), _view(grads[2]), _broadcast_view(sums)
        grid = call.batch * call.key_heads * -(-call.keys // tiling.keys), 1
        run(backward.for_keys, grid, tiling, *given, *results, *descriptors, *rest)
        if sums is not None:
            grads[3].copy_(sums)
