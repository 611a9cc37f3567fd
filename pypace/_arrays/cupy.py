"""CuPy arrays, read through their attributes: CuPy's DLPack export garbles negative strides."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice

from pypace._arrays.base import Library, Stream, View
from pypace._arrays.numpy import dtype_name, named_dtype


class _Handle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _cupy_stream(stream: Stream) -> Any:
    handle, given = stream
    # Stream-ordered allocations are freed on their stream only while its Python object lives.
    if isinstance(given, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return given
    if handle in (0, 1):
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(handle))
    return cupy.cuda.ExternalStream(handle)


class CuPy(Library):
    name = "cupy"

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        memory = array.data
        dtype = dtype_name(array.dtype)
        return View(memory.ptr, dtype, array.shape, array.strides, memory.device_id, True, array)

    # CuPy allocates on the current device, whichever the input is on.

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        with like.device:
            return cupy.ndarray(shape, named_dtype(dtype))

    def workspace(self, size: int, like: Any) -> Any:
        with like.device:
            # The pool would hand out a block that a graph goes on writing to. This is the graph's.
            memory = cupy.cuda.malloc_async(size) if get_current_stream().is_capturing() else None
            return cupy.ndarray((size,), "uint8", memory)

    def to_host(self, array: Any) -> Any:
        return array.get()

    def current_stream(self, device: int) -> int:
        return int(get_current_stream(device).ptr)

    @contextlib.contextmanager
    def use_stream(self, stream: Stream, like: Any) -> Iterator[None]:
        # Leaving `with stream` would forget a stream that the caller chose with `use()`.
        with like.device:
            previous = get_current_stream()
            _cupy_stream(stream).use()
            try:
                yield
            finally:
                previous.use()

    def contiguous_key(self, x: Any) -> Hashable | None:
        device = x.data.device_id
        if not x._c_contiguous or device != getDevice():
            return None
        return x.dtype, device, get_current_stream(device).ptr

    def layout_key(self, array: Any) -> Hashable | None:
        if type(array) is not cupy.ndarray:
            return None
        return array.data.device_id, array.dtype, array.shape, array.strides

    def address(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def stream_key(self, x: Any) -> int:
        return self.current_stream(x.data.device_id)

    def new_result(self, x: Any) -> Any:
        with x.device:
            return cupy.empty_like(x)

    def start_result(self, x: Any) -> tuple[Any, int, int, int]:
        result = cupy.ndarray(x.shape, x.dtype)
        return result, x.size, x.data.ptr, result.data.ptr


LIBRARY = CuPy()
