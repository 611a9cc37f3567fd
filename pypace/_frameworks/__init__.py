"""Sends a call along the route that suits x: a framework's own, or else an eager launch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from pypace._arrays import library_of, stream_of
from pypace._ops import DEFAULTS, EVALUATE, Operation, Options, launch
from pypace._runtime.sources import Source


class Route(Protocol):
    """The functions of `launch`, which each framework's module offers in its own way."""

    def run(
        self,
        operation: Operation,
        tables: Sequence[Source],
        arrays: Sequence[Any],
        options: Options,
        out: Any = None,
    ) -> Any: ...

    def transpose(self, coeffs: Any, degree: int | None, from_aos: bool) -> Any: ...

    def cast(self, array: Any, dtype: str) -> Any: ...


# The framework's module, its array type there, and our module for it.
_ROUTES: tuple[tuple[str, str, str], ...] = (
    ("jax", "Array", "jax.route"),
    ("jax.core", "Tracer", "jax.route"),
    ("dask.array", "Array", "dask"),
    *(("pandas", name, "labelled") for name in ("Series", "DataFrame", "Index")),
    *(("dask.dataframe", name, "labelled") for name in ("Series", "DataFrame")),
    *(("xarray", name, "labelled") for name in ("DataArray", "Dataset", "Variable")),
)


def __getattr__(name: str) -> Any:
    """torch.compile traces `route_for`. It cannot follow importlib, but it reads attributes."""
    if name != "torch_route":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, importlib.import_module(f"{__name__}.torch.route"))


_package = sys.modules[__name__]


@functools.lru_cache(maxsize=64)
def _route_of(kind: type) -> Route:
    for module, array_type, ours in _ROUTES:
        if issubclass(kind, getattr(sys.modules.get(module), array_type, ())):
            return importlib.import_module(f"{__name__}.{ours}")
    return launch


def route_for(x: Any, *others: Any) -> Route:
    """x decides, unless JAX is tracing one of the call's other arrays: only JAX can read those."""
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _package.torch_route  # type: ignore[no-any-return]
    if tracer := getattr(sys.modules.get("jax.core"), "Tracer", None):
        for other in others:
            if other is not None and isinstance(other, tracer):
                x = other
    return _route_of(x.__class__)


def on_stream(stream: Any, x: Any) -> contextlib.AbstractContextManager[object]:
    """Makes a caller's `stream=` the current one for x, unless it is None."""
    if stream is None:
        return contextlib.nullcontext()
    return library_of(x).use_stream(stream_of(stream), x)


def evaluate(source: Source, x: Any, gate: Any, out: Any, stream: Any) -> Any:
    """Evaluates a scalar table."""
    with on_stream(stream, x):
        return route_for(x, gate, *source.arrays).run(EVALUATE, (source,), (x, gate), DEFAULTS, out)
