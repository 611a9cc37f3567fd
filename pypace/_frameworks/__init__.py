"""Sends a call to the code that suits x: a framework's operators, or else an eager launch."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Protocol

from pypace._arrays import library_of, stream_of
from pypace._runtime import launch
from pypace._runtime.sources import Planned, Source


class Operators(Protocol):
    """The functions of `launch` that each framework's module offers in its own way."""

    def evaluate(self, source: Source, x: Any, gate: Any, out: Any, linear_scan: bool) -> Any: ...

    def transpose(self, coeffs: Any, degree: int | None, from_aos: bool) -> Any: ...

    def softmax(self, exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any: ...

    def normalize(
        self, rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool
    ) -> Any: ...


# The framework's module, its array type there, and our module for it.
_FRAMEWORKS: tuple[tuple[str, str, str], ...] = (
    ("jax", "Array", "jax"),
    ("jax.core", "Tracer", "jax"),
    ("dask.array", "Array", "dask"),
)


def __getattr__(name: str) -> Any:
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


_package = sys.modules[__name__]


@functools.lru_cache(maxsize=64)
def _operators_of(kind: type) -> Operators:
    for module, array_type, ours in _FRAMEWORKS:
        if issubclass(kind, getattr(sys.modules.get(module), array_type, ())):
            return importlib.import_module(f"{__name__}.{ours}")
    return launch


def operators_for(x: Any, *others: Any) -> Operators:
    """x decides, unless JAX is tracing one of the call's other arrays: only JAX can read those."""
    # torch.compile traces this. It cannot follow importlib, but it does read a module's attribute.
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _package.torch  # type: ignore[no-any-return]
    if tracer := getattr(sys.modules.get("jax.core"), "Tracer", None):
        for other in others:
            if other is not None and isinstance(other, tracer):
                x = other
    return _operators_of(x.__class__)


def call(source: Source, x: Any, gate: Any, out: Any, stream: Any, linear_scan: bool) -> Any:
    """Evaluates on x's current stream, which `stream` becomes meanwhile if it is given."""
    operators = operators_for(x, gate, *source.arrays)
    if stream is None:
        return operators.evaluate(source, x, gate, out, linear_scan)
    with library_of(x).use_stream(stream_of(stream), x):
        return operators.evaluate(source, x, gate, out, linear_scan)
