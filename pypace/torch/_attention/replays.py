"""Repeats a small call without its checks and set-up, which take longer than its arithmetic.

In generation every layer makes the same call on other tensors of the same layout.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypace._frameworks.torch._private import (
    current_device,
    current_stream,
    empty_on_current_gpu,
    is_watched,
)
from pypace.torch._attention.arguments import is_autocasting

_TENSORS = ("query", "key", "value", "mask", "result", "scratch")
_MOST_REPLAYS = 256

REPLAYS: dict[Hashable, Callable[..., Tensor]] = {}
"""By signature. Each takes the query, the key, the value and the mask."""


def signature_of(tensors: Sequence[Any], settings: tuple[Any, ...]) -> Hashable | None:
    """All that decides how a call is made. None unless it is a plain one that needs no gradient."""
    query = tensors[0]
    if is_watched() or type(query) is not Tensor or is_autocasting(query):
        return None
    parts, is_recording = [query.is_cuda and current_device(), *settings], torch.is_grad_enabled()
    try:
        for t in tensors:
            if t is None:
                parts.append(None)
            elif type(t) is not Tensor or (is_recording and t.requires_grad) or t.is_neg():
                return None
            else:
                parts += t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16
    except RuntimeError:  # It is nested or sparse.
        return None
    return tuple(parts)


def remember(signature: Hashable, replay: Callable[..., Tensor]) -> None:
    if len(REPLAYS) >= _MOST_REPLAYS:
        REPLAYS.clear()
    REPLAYS[signature] = replay


def remember_launches(signature: Hashable, launches: Sequence[Any], result: Tensor) -> None:
    is_here = result.is_cuda and result.get_device() == current_device()
    if is_here and all(launch.can_repeat for launch in launches):
        remember(signature, _Launches(launches, result))


class _Launches:
    """A fused call's launches, without its tensors."""

    def __init__(self, launches: Sequence[Any], result: Tensor) -> None:
        self._device, self._scratch = result.get_device(), None
        self._result = tuple(result.shape), result.stride(), result.dtype
        self._launches = []
        for kernel, grid, given, compiled in launches:
            arguments, slots = list(given), []
            for place, name in enumerate(kernel.arg_names):
                if name in _TENSORS and (argument := given[place]) is not None:
                    if name == "scratch":
                        self._scratch = (argument.data.numel(),), (1,), argument.data.dtype
                    slots.append((place, _TENSORS.index(name), tuple(argument[1:])))
                    arguments[place] = None
            self._launches.append((compiled[(*grid, 1)], arguments, slots))

    def __call__(self, *inputs: Any) -> Tensor:
        result: Tensor = empty_on_current_gpu(*self._result)
        tensors: Any = *inputs, result, self._scratch and empty_on_current_gpu(*self._scratch)
        stream = current_stream(self._device)
        for run, fixed, slots in self._launches:
            arguments = fixed.copy()
            for place, index, strides in slots:
                arguments[place] = tensors[index].data_ptr(), *strides
            run(*arguments, stream=stream)
        return result
