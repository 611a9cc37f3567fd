"""What pypace needs from an array library."""

from __future__ import annotations

import abc
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from pypace._binding import ffi
from pypace._spec.dtypes import CODES


class View(NamedTuple):
    """An array's memory, borrowed for as long as this lives."""

    pointer: int
    dtype: str
    """A name, not yet checked to be one that libpace takes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    device: int
    writable: bool
    owner: object

    def new_struct(self) -> tuple[Any, object]:
        """A `pace_array*`, and the shape and strides that must outlive it."""
        ndim = len(self.shape)
        numbers = ffi.new("int64_t[]", self.shape + self.strides)
        fields = (self.pointer, CODES[self.dtype], ndim, numbers, numbers + ndim)
        return ffi.new("pace_array*", fields), numbers


class Stream(NamedTuple):
    """A caller's `stream=`."""

    handle: int
    """Its `cudaStream_t`."""
    given: object


class Library(abc.ABC):
    """One array library: reading its arrays, allocating more, and finding its stream."""

    name: ClassVar[str]

    is_foreign: ClassVar[bool] = False
    """Whether it is known through DLPack alone.

    Its arrays may then not be on the device that they claim, its own work need not go to
    `current_stream`, and it may reuse an array's memory while work on that is queued.
    """

    def adopt(self, value: Any, name: str) -> Any:
        """`value` as an array that `view` can read. `name` is for error messages."""
        return value

    @abc.abstractmethod
    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        """The array's memory. A foreign library makes `stream` wait for its pending work."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        """A contiguous array on the device of `like`. `dtype` may also be "uint8"."""

    def workspace(self, size: int, like: Any) -> Any:
        """A uint8 array that is dropped as soon as the work that uses it is queued."""
        return self.empty((size,), "uint8", like)

    def empty_like(self, array: Any, view: View) -> Any:
        """A result for `array`. A library that needs the view for that has no `new_result`."""
        return self.new_result(array)

    def new_result(self, x: Any) -> Any:
        """An array like x, with its dimensions in the same order in memory."""
        raise NotImplementedError

    @abc.abstractmethod
    def to_host(self, array: Any) -> Any:
        """A GPU array's values in host memory, as an array of any library."""

    @abc.abstractmethod
    def current_stream(self, device: int) -> int:
        """The handle of the stream that work on this GPU goes to."""

    @abc.abstractmethod
    def use_stream(self, stream: Stream, like: Any) -> AbstractContextManager[object]:
        """Makes a stream current on the device of `like`, if that is a GPU."""

    def knows_its_stream(self) -> bool:
        """Whether the library's own later work goes to `current_stream`, and so follows ours."""
        return True

    def written(self, array: Any) -> None:  # noqa: B027
        """Tells the library that `array` was changed behind its back."""

    # The call cache uses the rest. A cached call skips `view` and the checks in it.

    def contiguous_key(self, x: Any) -> Hashable | None:
        """x's dtype, device and current stream; None unless x is plain and contiguous."""
        return None

    def start_result(self, x: Any) -> tuple[Any, int, int, int]:
        """A new result for an x with a `contiguous_key`, the count and the two addresses."""
        raise NotImplementedError

    def layout_key(self, array: Any) -> Hashable | None:
        """All but the address that `view` would give for a plain array of this library; or None."""
        return None

    def array_key(self, array: Any) -> Hashable | None:
        """`layout_key` with the address."""
        layout = self.layout_key(array)
        return None if layout is None else (self.address(array), layout)

    # These take arrays that have a `layout_key`.

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def is_writable(self, array: Any) -> bool:
        return True

    def stream_key(self, x: Any) -> int:
        """The current stream of x's device."""
        return 0
