"""Sends a call to the code that suits x: a framework's operators, or else an eager launch."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Protocol

from pypace import _launch
from pypace._sources import Planned, Source


class Operators(Protocol):
    """The functions of `pypace._launch` that each framework's module offers in its own way."""

    def evaluate(self, source: Source, x: Any, gate: Any, out: Any, linear_scan: bool) -> Any: ...

    def transpose(self, coeffs: Any, degree: int | None, from_aos: bool) -> Any: ...

    def softmax(self, exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any: ...

    def normalize(
        self, rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool
    ) -> Any: ...


# The framework's module, its array type there, and our module for it.
_FRAMEWORKS: tuple[tuple[str, str, str], ...] = ()


def operators_for(x: Any) -> Operators:
    for module, array_type, ours in _FRAMEWORKS:
        if isinstance(x, getattr(sys.modules.get(module), array_type, ())):
            return importlib.import_module(f"{__name__}.{ours}")
    return _launch
