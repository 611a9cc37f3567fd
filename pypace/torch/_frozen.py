"""Plans for a table in tensors that seldom change."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch._private import (
    current_stream,
    have_memory,
    unwritten_address,
    watch_for_writes,
)
from pypace._runtime.plans import Plans
from pypace._spec.description import from_text
from pypace.torch._state import definition_of


def _stamp(tensor: torch.Tensor) -> object:
    """A value that changes with the tensor. Reading a GPU's memory would mean waiting for it."""
    if tensor.is_cpu:
        return id(tensor), ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    return id(tensor), unwritten_address(tensor)


class FrozenPlans:
    """Makes plans for a table's tensors, and makes them again some calls after a change.

    Each time it lets four times as many calls pass. So tensors that keep changing, as buffers do
    under DDP, are soon left to be read afresh.
    """

    def __init__(self) -> None:
        self._patience = self._misses = 0
        # Stamps, the tensors that keep their ids from being reused, and the plans. It is one
        # tuple so that threads see all three change at once.
        self._latest: tuple[object, object, Plans | None] = None, None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # `PwPA.__setstate__` makes a new one.

    def find(self, x: torch.Tensor, numbers: Sequence[Any], settings: str) -> Plans | None:
        """Plans that give what reading the coefficients, points and origins would, or None."""
        coeffs, points, origins = numbers
        if coeffs.requires_grad or points.requires_grad or origins.requires_grad:
            return None
        device = x.get_device()
        if device != coeffs.get_device() or not have_memory(numbers):
            return None
        if device >= 0 and current_stream(device) and torch.cuda.is_current_stream_capturing():
            return None  # A graph must see later changes.
        if not (coeffs.is_contiguous() and points.is_contiguous() and origins.is_contiguous()):
            return None
        stamps, _, plans = self._latest
        if stamps == (_stamp(coeffs), _stamp(points), _stamp(origins), settings):
            return plans
        self._misses += 1
        if self._misses <= self._patience:
            return None
        self._patience, self._misses = 4 * self._patience + 1, 0
        description = from_text(settings)
        if not description.modes.arithmetic.is_hardware:
            description = description._replace(dtype=dtype_name(coeffs.dtype))
        plans = Plans(definition_of(numbers, description))
        for tensor in numbers if device >= 0 else ():
            watch_for_writes(tensor)
        self._latest = (*map(_stamp, numbers), settings), numbers, plans
        return plans
