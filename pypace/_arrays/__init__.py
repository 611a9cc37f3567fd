"""One adapter for each array library, imported when its first array is seen."""

from __future__ import annotations

import importlib
import operator
import sys
from typing import Any

from pypace._arrays.base import Library, Stream, View

__all__ = ["Library", "View", "library_of", "stream_of"]

_KNOWN = (
    ("numpy", "ndarray"),
    ("numpy", "generic"),  # NumPy's newest scalars offer DLPack too.
    ("torch", "Tensor"),
    ("cupy", "ndarray"),
    ("jax", "Array"),
)
_by_type: dict[type, Library] = {}


def _adapter_name(value: Any) -> str:
    for module, array_type in _KNOWN:
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return module
    return "dlpack" if hasattr(value, "__dlpack__") else "numpy"


def library_of(value: Any) -> Library:
    """The adapter for an array. Numbers and lists are NumPy's."""
    library = _by_type.get(type(value))
    if library is None:
        library = importlib.import_module(f"{__name__}.{_adapter_name(value)}").LIBRARY
        # Other producers may make any number of classes on the fly, so those are not kept.
        if library.name != "dlpack":
            _by_type[type(value)] = library
    return library


def stream_of(stream: Any) -> Stream:
    """Reads what a caller passed as `stream=`."""
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        _version, handle = protocol() if callable(protocol) else protocol
    else:  # It is a number, or a PyTorch or CuPy stream from before that protocol.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(
            f"stream is a {type(stream).__name__}; expected an integer handle, a CuPy or PyTorch "
            "stream, or an object with __cuda_stream__"
        )
    if not 0 <= operator.index(handle) < 2**64:
        raise ValueError(f"stream is {handle}, which is no CUDA stream's handle")
    return Stream(operator.index(handle), stream)
