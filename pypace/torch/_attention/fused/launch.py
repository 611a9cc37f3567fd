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
from pypace.torch._attention.fused import backward, decoding, forward, tables
from pypace.torch._attention.fused.tiles import View, padded


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By kernel, then by the widest head that each serves. These are the quickest on an H100.
_HOPPER_TILINGS = {
    forward.attend: {128: Tiling(64, 64, 4, 3)},
    backward.for_queries: {128: Tiling(64, 64, 4, 2)},
    backward.for_keys: {64: Tiling(64, 64, 4, 2), 128: Tiling(32, 64, 4, 3)},
}
# These fit the 99 KiB of shared memory that every GPU since Ampere has.
_TILINGS = {
    forward.attend: {128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)},
    backward.for_queries: {128: Tiling(64, 32, 4, 2), 256: Tiling(64, 16, 4, 1)},
    backward.for_keys: {128: Tiling(32, 64, 4, 2), 256: Tiling(16, 64, 8, 1)},
}

# Splitting the keys takes a second launch, which pays from so many keys in a head, or in all.
_FEWEST_KEYS_TO_SPLIT, _FEWEST_PRODUCTS_TO_SPLIT = 2048, 1 << 19
_MOST_DECODING_QUERIES, _MOST_DECODING_ROWS = 16, 64
_FEWEST_SCORES_FOR_DESCRIPTORS = 1 << 25
DECODING = {"programs": 2, "bytes": 16384, "warps": 4, "stages": 3}


class Gpu(NamedTuple):
    is_hopper: bool
    multiprocessors: int


@functools.cache
def gpu_of(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major == 9, properties.multi_processor_count)


@functools.cache
def _tiling(kernel: Any, width: int, is_hopper: bool) -> Tiling:
    choices = [*(_HOPPER_TILINGS[kernel].items() if is_hopper else ()), *_TILINGS[kernel].items()]
    return next(tiling for widest, tiling in choices if width <= widest)


def run(
    kernel: Any,
    device: int,
    grid: tuple[int, int],
    arguments: tuple[Any, ...],
    warps: int,
    stages: int,
) -> Any:
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return run(kernel, device, grid, arguments, warps, stages)
    # A score must come out the same in every kernel, or it would not equal its row's maximum.
    return kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False)


def _view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else View(tensor, *tensor.stride())


def _broadcast_view(tensor: Tensor | None) -> View | None:
    if tensor is None:
        return None
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, *[stride if size > 1 else 0 for size, stride in pairs])


def _is_aligned(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and starts at a multiple of 16 bytes."""
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(s and s % 8 == 0 for s in outer)


class _Call:
    """The arguments that the forward and backward kernels share."""

    def __init__(self, operands: Operands, options: Options) -> None:
        query, key, value, mask, query_seeds, key_seeds = operands
        self.batch, self.heads, self.queries, width = query.shape
        _, self.key_heads, self.keys, value_width = value.shape
        self.device = query.get_device()
        self.gpu = gpu_of(self.device)
        dropout = None
        if query_seeds is not None:
            dropout = query_seeds, *query_seeds.stride()[:2], key_seeds, options.least_kept
        self.inputs = _view(query), _view(key), _view(value), _broadcast_view(mask), dropout
        self.group = self.heads // self.key_heads
        diagonal = self.keys if options.diagonal is None else options.diagonal
        self.limits = self.queries, self.keys, diagonal
        self.sizes = self.heads, self.group, *self.limits, options.scale, options.kept_scale
        # Where it can, a kernel leaves the scale to the exp, which multiplies in any case.
        scales = not 2**-30 < options.scale < 2**30 or (
            mask is not None and mask.dtype != torch.bool
        )
        self.constants = scales, width, value_width

    def is_decoding(self) -> bool:
        if self.queries > _MOST_DECODING_QUERIES or self.group * self.queries > _MOST_DECODING_ROWS:
            return False
        products = self.batch * self.heads * self.keys
        return self.keys >= _FEWEST_KEYS_TO_SPLIT or products >= _FEWEST_PRODUCTS_TO_SPLIT

    def tiling(self, kernel: Any) -> Tiling:
        return _tiling(kernel, max(self.constants[1:]), self.gpu.is_hopper)

    def descriptors(self, rows: int, *tensors: Tensor) -> list[TensorDescriptor | None]:
        """What lets the copy engine fetch tiles of each tensor, where it can and that pays."""
        scores = self.batch * self.heads * self.queries * self.keys
        if not self.gpu.is_hopper or scores < _FEWEST_SCORES_FOR_DESCRIPTORS:
            return [None] * len(tensors)
        return [
            TensorDescriptor.from_tensor(tensor, [1, 1, rows, padded(tensor.shape[-1])])
            if _is_aligned(tensor)
            else None
            for tensor in tensors
        ]

    def query_tiles(self, tiling: Tiling) -> tuple[int, int]:
        return self.batch * self.heads * -(-self.queries // tiling.queries), 1


def for_tables(exp: Definition, reciprocal: Definition) -> Kernels | None:
    """The kernels for these tables, or None if they are too large for them."""
    functions = tables.exp_function(exp), tables.reciprocal_function(reciprocal)
    return None if any(function is None for function in functions) else Kernels(*functions)


class Kernels(NamedTuple):
    """The kernels with two tables' functions in them."""

    exp: Any
    reciprocal: Any

    def attend(
        self, operands: Operands, options: Options, result: Tensor, statistics: Tensor | None
    ) -> None:
        """Fills the result, and the statistics that a backward pass needs if they are given."""
        call = _Call(operands, options)
        if statistics is None and not options.dropout and call.is_decoding():
            self._decode(call, options, result)
            return
        tiling = call.tiling(forward.attend)
        outputs = _view(result), None if statistics is None else _view(statistics.mT)
        arguments = (
            *call.inputs,
            *outputs,
            *call.descriptors(tiling.keys, operands.key, operands.value),
            *call.sizes,
            *self,
            *call.constants,
            *tiling[:2],
        )
        run(forward.attend, call.device, call.query_tiles(tiling), arguments, *tiling[2:])

    def _decode(self, call: _Call, options: Options, result: Tensor) -> None:
        query, key, value, mask, _ = call.inputs
        _, width, value_width = call.constants
        pairs, rows = call.batch * call.key_heads, call.group * call.queries
        tile = (
            max(1 << (rows - 1).bit_length(), 16),
            min(DECODING["bytes"] >> (max(width, value_width) - 1).bit_length(), 128),
        )
        spans = min(
            max(DECODING["programs"] * call.gpu.multiprocessors // pairs, 1),
            decoding.MOST_SPANS.value,
        )
        span = -(-call.keys // (spans * tile[1])) * tile[1]
        spans = -(-call.keys // span)
        size = decoding.scratch_size(rows, spans, span, value_width)
        scratch = result.new_empty(pairs * size, dtype=torch.float32)
        shared = scratch, size, span, call.key_heads, call.group
        arguments: tuple[Any, ...] = (
            query,
            key,
            mask,
            *shared,
            *call.limits,
            options.scale,
            width,
            *tile,
        )
        run(
            decoding.score,
            call.device,
            (pairs, spans),
            arguments,
            DECODING["warps"],
            DECODING["stages"],
        )
        arguments = value, _view(result), *shared, *call.limits[:2], *self, value_width, *tile
        run(
            decoding.weigh,
            call.device,
            (pairs, spans),
            arguments,
            DECODING["warps"],
            DECODING["stages"],
        )

    def differentiate(
        self,
        operands: Operands,
        options: Options,
        result: Tensor,
        statistics: Tensor,
        grad: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_mask: Tensor | None = None,
    ) -> None:
        """Fills the gradients."""
        call = _Call(operands, options)
        if grad.stride(-1) != 1:  # such as that of a sum, which would be read an element at a time
            grad = grad.contiguous()
        given = _view(statistics.mT), _view(grad), _view(torch.empty_like(statistics).mT)
        rest = *call.sizes, self.exp, *call.constants

        tiling = call.tiling(backward.for_queries)
        arguments: tuple[Any, ...] = (
            *call.inputs,
            _view(result),
            *given,
            _view(grad_query),
            *call.descriptors(tiling.keys, operands.key, operands.value),
            *rest,
            *tiling[:2],
        )
        run(backward.for_queries, call.device, call.query_tiles(tiling), arguments, *tiling[2:])

        tiling = call.tiling(backward.for_keys)
        sums = None if grad_mask is None else torch.zeros_like(grad_mask, dtype=torch.float32)
        outputs = _view(grad_key), _view(grad_value), _broadcast_view(sums)
        programs = call.batch * call.key_heads * -(-call.keys // tiling.keys)
        descriptors = call.descriptors(tiling.queries, operands.query, grad)
        arguments = *call.inputs, *given, *outputs, *descriptors, *rest, *tiling[:2]
        run(backward.for_keys, call.device, (programs, 1), arguments, *tiling[2:])
        if grad_mask is not None and sums is not None:
            grad_mask.copy_(sums)
