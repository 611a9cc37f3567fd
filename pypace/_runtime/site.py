"""Where a call runs: x's library, device and stream."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays import Library, View, library_of
from pypace._arrays.numpy import as_bits
from pypace._binding import CPU, CaptureError, check, device_name, ffi, lib, new_context
from pypace._runtime import in_flight
from pypace._spec.dtypes import from_bits, require_supported

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TABLE_ARRAYS = ("coeffs", "partition_points", "origins")


class Site:
    """One call's x, and the other arrays that join it. They stay borrowed while this lives."""

    def __init__(self, x: Any, flags: int = 0, name: str = "x") -> None:
        self.library: Library = library_of(x)
        self.array = self.library.adopt(x, name)
        self.view = self.library.view(self.array, name)
        require_supported(self.view.dtype, name)
        self.device = self.view.device
        self.stream = 0 if self.device == CPU else self.library.current_stream(self.device)
        if not self.library.is_foreign:
            flags |= lib.PACE_TRUST_POINTERS
        self.context = new_context(self.device, self.stream, flags)
        self.held: list[object] = []
        self._other_streams: list[int] = []
        self._guests: list[object] = []
        """Foreign arrays and their exports, on the GPU of an x that is not foreign."""
        self.structs: list[tuple[Any, object, object]] = []
        """Each `pace_array*`, with the numbers and the array that it points to."""

    def struct(self, view: View) -> Any:
        """The view as a `pace_array*`."""
        struct, numbers = view.new_struct()
        self.structs.append((struct, numbers, view.owner))
        return struct

    def optional_struct(self, value: Any, name: str) -> Any:
        """An input as a `pace_array*`, which is NULL for None."""
        return ffi.NULL if value is None else self.struct(self.read(value, name))

    def _borrow(self, library: Library, array: Any, name: str) -> View:
        ordered = library is self.library or self.device == CPU
        view = library.view(array, name, None if ordered else self.stream)
        self.held.append(view)
        if library.is_foreign:
            self.context.flags &= ~lib.PACE_TRUST_POINTERS
        if not ordered and view.device == self.device:
            if not library.is_foreign:
                self._wait_for(library.current_stream(self.device))
            elif not self.library.is_foreign:
                self._guests += array, view
        return view

    def _wait_for(self, stream: int) -> None:
        if stream != self.stream and stream not in self._other_streams:
            with contextlib.suppress(CaptureError):  # a graph is ordered by whoever launches it
                check(lib.pace_wait_for_stream(self.context, stream))
                self._other_streams.append(stream)

    def hand_back(self) -> None:
        """Once the work is queued: keeps other libraries from reusing what it needs."""
        for stream in self._other_streams:
            check(lib.pace_wait_for_stream(new_context(self.device, stream), self.stream))
        if self._guests and not self._is_capturing():  # a graph's arrays are the caller's to keep
            in_flight.keep(self._guests, until=self.library.mark_stream(self.array))

    def _is_capturing(self) -> bool:
        capturing = ffi.new("int32_t*")
        check(lib.pace_is_capturing(self.context, capturing))
        return bool(capturing[0])

    def read(self, value: Any, name: str, *, host_allowed: bool = False) -> View:
        """An input, which must be on x's device."""
        library = library_of(value)
        view = self._borrow(library, library.adopt(value, name), name)
        require_supported(view.dtype, name)
        if not (host_allowed and view.device == CPU):
            self._require_here(view, name)
        return view

    def write(self, array: Any, name: str) -> View:
        """An output, which must be on x's device."""
        view = self._borrow(library_of(array), array, name)
        self._require_here(view, name)
        if not view.writable:
            raise ValueError(f"{name} is read-only")
        return view

    def result(self, out: Any = None) -> tuple[Any, Any]:
        """`out`, or else a new array like x; and its `pace_array*`."""
        name = "out"
        if out is None:
            name, out = "the result", self.library.empty_like(self.array, self.view)
        view = self.write(out, name)
        if view.dtype != self.view.dtype:
            raise ValueError(f"{name} has dtype {view.dtype}; expected x's, {self.view.dtype}")
        return out, self.struct(view)

    def new_array(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, View]:
        array = self.library.empty(shape, dtype, self.array)
        return array, self.write(array, "the result")

    def _require_here(self, view: View, name: str) -> None:
        if view.device != self.device:
            raise ValueError(
                f"{name} is on {device_name(view.device)}, but x is on {device_name(self.device)}: "
                "move them to one device"
            )

    def reserve_workspace(self, size: int) -> None:
        if size:
            workspace = self.library.workspace(size, self.array)
            self.context.workspace = self.write(workspace, "the workspace").pointer
            self.context.workspace_bytes = size

    def upload(self, data: NDArray[np.uint8], advice: str) -> View:
        """A copy of pageable host bytes on x's GPU. `advice` ends the error under graph capture."""
        view = self.new_array(data.shape, "uint8")[1]
        try:
            check(lib.pace_upload(view.pointer, data.ctypes.data, data.size, self.context))
        except CaptureError as error:
            raise CaptureError(f"{error}: {advice}") from None
        return view


def host_values(value: Any, name: str) -> tuple[NDArray[Any], str]:
    """An array of any library as NumPy values, which may share its memory, and its dtype."""
    library = library_of(value)
    array = library.adopt(value, name)
    view = library.view(array, name)
    require_supported(view.dtype, name)
    if name in _TABLE_ARRAYS and math.prod(view.shape) > lib.PACE_MAX_COEFFS:  # before any copy
        raise ValueError(
            f"{name} has shape {view.shape}; the limits are {lib.PACE_MAX_PIECES} pieces, degree "
            f"{lib.PACE_MAX_DEGREE} and {lib.PACE_MAX_COEFFS} coefficients"
        )
    if view.device != CPU:
        return host_values(library.to_host(array), name)
    return from_bits(as_bits(view), view.dtype), view.dtype
