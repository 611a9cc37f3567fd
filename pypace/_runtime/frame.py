"""`Frame`: one call's arrays, and the library, device and stream that it runs on."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays import Library, View, library_of
from pypace._arrays.numpy import as_bits
from pypace._binding import CPU, CaptureError, check, device_name, ffi, lib, new_context
from pypace._runtime.memory import Use
from pypace._spec.dtypes import from_bits, require_supported
from pypace._spec.shapes import TABLE_ARRAYS

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Frame:
    """One call's x, and the other arrays that join it. They stay borrowed while this lives."""

    def __init__(self, x: Any, name: str = "x") -> None:
        self.library: Library = library_of(x)
        self.array = self.library.adopt(x, name)
        self.view = self.library.view(self.array, name)
        require_supported(self.view.dtype, name)
        self.device = self.view.device
        self.stream = 0 if self.device == CPU else self.library.current_stream(self.device)
        flags = 0 if self.library.is_foreign else lib.PACE_TRUST_POINTERS
        self.context = new_context(self.device, self.stream, flags)
        self.structs: list[Any] = []
        """Each `pace_array*`, in the order in which they were made."""
        self.dimensions: list[object] = []
        """The shapes and strides that those point to."""
        self.uses: list[Use] = []
        """The memory that must outlive the work, although its owner may not."""
        self.refresh: Callable[[Any], object] | None = None
        """Given x, uploads a host table again. What it returns must last until the launch."""
        self._views: list[View] = [self.view]
        self._other_streams: list[int] = []
        self._has_copies = self.array is not x

    def struct(self, view: View | None) -> Any:
        """The view as a `pace_array*`, which is NULL for None."""
        if view is None:
            return ffi.NULL
        struct, dimensions = view.new_struct()
        self.structs.append(struct)
        self.dimensions.append(dimensions)
        return struct

    def is_repeatable(self) -> bool:
        """Whether the call reads only the caller's own memory, and plans that last."""
        return not self._has_copies

    def _borrow(self, library: Library, array: Any, name: str) -> View:
        is_ordered = library is self.library or self.device == CPU
        view = library.view(array, name, None if is_ordered else self.stream)
        self._views.append(view)
        if library.is_foreign:
            self.context.flags &= ~lib.PACE_TRUST_POINTERS
        if view.device == self.device != CPU:
            if library.is_foreign and type(array) is not type(self.array):
                self.uses.append(Use((array, view), self.context))
            elif not is_ordered:
                self._wait_for(library.current_stream(self.device))
        return view

    def _wait_for(self, stream: int) -> None:
        if stream != self.stream and stream not in self._other_streams:
            with contextlib.suppress(CaptureError):  # Whoever launches a graph orders it.
                check(lib.pace_wait_for_stream(self.context, stream))
                self._other_streams.append(stream)

    def finish(self) -> None:
        """Keeps other libraries from running ahead of the work that has just been queued."""
        for stream in self._other_streams:
            check(lib.pace_wait_for_stream(new_context(self.device, stream), self.stream))
        if self.device != CPU and not self.library.knows_its_stream():
            check(lib.pace_synchronize(self.context, False))

    def read(self, value: Any, name: str, *, host_allowed: bool = False) -> View:
        """An input, which must be on x's device."""
        library = library_of(value)
        array = library.adopt(value, name)
        view = self._borrow(library, array, name)
        self._has_copies |= array is not value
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

    def result(self, out: Any = None) -> tuple[Any, View]:
        """`out`, or else a new array like x; and its view."""
        name = "out"
        if out is None:
            name, out = "the result", self.library.empty_like(self.array, self.view)
        view = self.write(out, name)
        if view.dtype != self.view.dtype:
            raise ValueError(f"{name} has dtype {view.dtype}; expected x's, {self.view.dtype}")
        return out, view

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
            if self.library.is_foreign:
                self.uses.append(Use(workspace, self.context))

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
    if name in TABLE_ARRAYS and math.prod(view.shape) > lib.PACE_MAX_COEFFS:
        raise ValueError(
            f"{name} has shape {view.shape}; the limits are {lib.PACE_MAX_PIECES} pieces, degree "
            f"{lib.PACE_MAX_DEGREE} and {lib.PACE_MAX_COEFFS} coefficients"
        )
    if view.device != CPU:
        return host_values(library.to_host(array), name)
    return from_bits(as_bits(view), view.dtype), view.dtype
