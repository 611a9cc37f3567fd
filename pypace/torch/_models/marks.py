"""Follows an exp or a root that is spelled out by hand to the division that completes it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from pypace.torch._models.functions import CARRIER, PIECEWISE

CONSTANT = "constant"
_TAKE_ONLY_THE_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Marks:
    """The marks on the tensors of one module's call.

    A mark is `CONSTANT` for a tensor that does not depend on the model's input, "softmax" for one
    that carries an exp, and "norm" for one that carries a root.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[torch.Tensor], str | None]] = {}
        # torch.compile knows no ids of tensors, and holding a traced one costs no memory.
        self._traced: list[tuple[torch.Tensor, str | None]] = []

    def of(self, value: Any) -> str | None:
        if not isinstance(value, torch.Tensor):
            return None
        if not is_dynamo_compiling():
            entry = self._by_id.get(id(value))
            if entry is not None and entry[0]() is value:
                return entry[1]
        for tensor, mark in self._traced[::-1]:
            if tensor is value:
                return mark
        return None

    def set(self, value: Any, mark: str | None) -> None:
        if not isinstance(value, torch.Tensor) or (mark is None and self.of(value) is None):
            return
        if is_dynamo_compiling():
            self._traced.append((value, mark))
        else:
            self._by_id[id(value)] = weakref.ref(value), mark

    def follow(self, function: tuple[str, str, bool], args: tuple[Any, ...], result: Any) -> None:
        """Marks the result of a call that was not replaced."""
        name, nature, in_place = function
        if not isinstance(result, torch.Tensor) and not in_place:
            return
        tensors = [
            item
            for arg in (args[:1] if name in _TAKE_ONLY_THE_FORM else args)
            for item in (arg if isinstance(arg, (tuple, list)) else [arg])
            if isinstance(item, torch.Tensor)
        ]
        marks = [self.of(tensor) for tensor in tensors]
        if marks and marks.count(CONSTANT) == len(marks):
            self.set(result, CONSTANT)
        elif name == "mul" and _completes_norm(tensors, marks):
            self.set(result, None)
        elif nature in (CARRIER, PIECEWISE) or name == "div":
            self.set(
                result, "norm" if "norm" in marks else "softmax" if "softmax" in marks else None
            )
        elif in_place:
            self.set(args[0], None)


def _completes_norm(factors: list[torch.Tensor], marks: list[str | None]) -> bool:
    """Whether a root scales whole rows. The product is then an activation like any other."""
    if "norm" not in marks or None not in marks:
        return False
    return factors[marks.index(None)].numel() > factors[marks.index("norm")].numel()
