"""Follows an exp or a root that is spelled out by hand to the division that completes it."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from pypace.torch._models.functions import Function, Nature

CONSTANT = "constant"
_TAKE_ONLY_THE_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Origins:
    """Where tensors come from: `CONSTANT`, or the kind whose exp or root they carry."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}

    def concern(self, args: tuple[Any, ...]) -> bool:
        """A quick test, which spares most calls `follow`."""
        return not self._known.keys().isdisjoint(map(id, args))

    def of(self, value: Any) -> str | None:
        entry = self._known.get(id(value))
        return entry[1] if entry is not None and entry[0]() is value else None

    def mark(self, value: Any, origin: str | None) -> None:
        known, key = self._known, id(value)
        if origin is None:
            known.pop(key, None)
        elif isinstance(value, torch.Tensor):
            known[key] = weakref.ref(value, lambda _: known.pop(key, None)), origin

    def follow(self, function: Function, args: tuple[Any, ...], result: Any) -> None:
        """Marks the result of a call that was not replaced."""
        sources = args[:1] if function.name in _TAKE_ONLY_THE_FORM else args
        tensors = [
            item
            for arg in sources
            for item in (arg if isinstance(arg, tuple | list) else [arg])
            if isinstance(item, torch.Tensor)
        ]
        origins = {self.of(tensor) for tensor in tensors}
        if origins == {CONSTANT}:
            self.mark(result, CONSTANT)
        elif function.name == "mul" and self._completes_norm(tensors):
            self.mark(result, None)
        elif function.nature in (Nature.CARRIER, Nature.PIECEWISE) or function.name == "div":
            self.mark(result, next(iter(sorted(o for o in origins if o and o != CONSTANT)), None))
        elif function.in_place:
            self.mark(args[0], None)

    def _completes_norm(self, factors: list[torch.Tensor]) -> bool:
        """Whether a root scales whole rows. The product is then an activation like any other."""
        roots = [factor.numel() for factor in factors if self.of(factor) == "norm"]
        rows = [factor.numel() for factor in factors if self.of(factor) is None]
        return bool(roots and rows) and rows[0] > roots[0]
