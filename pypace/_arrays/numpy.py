"""NumPy arrays, and the numbers and lists that become them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays.base import Library, Stream, View
from pypace._binding import CPU, ffi
from pypace._spec.dtypes import SIZES

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ADDRESS, _BYTES = ffi.typeof("uintptr_t"), ffi.typeof("char[]")
_PLAIN_UFUNCS = np.ndarray.__array_ufunc__
_cast, _from_buffer = ffi.cast, ffi.from_buffer


def _contiguous_address(array: NDArray[Any]) -> int:
    """As `ctypes.data`, which takes several times as long."""
    return int(_cast(_ADDRESS, _from_buffer(_BYTES, array)))


@functools.lru_cache(maxsize=64)  # NumPy takes microseconds to name a dtype.
def dtype_name(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def named_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("a NumPy result of dtype bfloat16 needs the ml_dtypes package") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _converted(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """As `astype`, but a broadcast array stays one: it may be far too large to write out."""
    if type(array) is not np.ndarray or 0 not in array.strides:
        return array.astype(dtype)
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(distinct.astype(dtype), array.shape)


def refuse_more_than_numbers(value: Any, name: str) -> None:
    """Refuses an array, or a list of arrays, whose mask, missing values or unit would be lost."""
    if isinstance(value, list | tuple):
        for item in {type(item): item for item in value}.values():
            if type(item) not in (float, int):
                refuse_more_than_numbers(item, name)
        return
    kind, package = type(value).__name__, type(value).__module__.partition(".")[0]
    if package == "jax":  # Its literals are NumPy subclasses that hold plain numbers.
        return
    if package in ("pandas", "xarray"):  # A column named `unit` is an attribute there.
        dtypes = value.dtypes if kind == "DataFrame" else [getattr(value, "dtype", None)]
        is_nullable = any(hasattr(dtype, "na_value") for dtype in dtypes)
        missing: Any = is_nullable and np.any(value.isna())
    else:
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array, whose mask would be lost: use .filled()")
        if hasattr(value, "unit") or hasattr(value, "units"):
            raise TypeError(f"{name} is a {kind}, whose unit would be lost: pass its bare values")
        missing = getattr(value, "null_count", 0)
    if missing() if callable(missing) else missing:
        raise TypeError(f"{name} is a {kind} with missing values: fill them, such as with NaN")
    if isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not _PLAIN_UFUNCS:
        raise TypeError(f"{name} is a {kind}, whose arithmetic is its own: use numpy.asarray")


def as_bits(view: View) -> NDArray[Any]:
    """A host view's memory as unsigned integers, without a copy."""
    if 0 in view.shape:
        return np.empty(view.shape, f"u{SIZES[view.dtype]}")
    return np.asarray(_Borrowed(view))


class _Borrowed:
    def __init__(self, view: View) -> None:
        self.view = view
        self.__array_interface__ = {
            "version": 3,
            "data": (view.pointer, True),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": np.dtype(f"u{SIZES[view.dtype]}").str,
        }


class NumPy(Library):
    name = "numpy"

    def adopt(self, value: Any, name: str) -> Any:
        if type(value) is not np.ndarray:
            refuse_more_than_numbers(value, name)
        if not isinstance(value, np.ndarray):
            try:
                value = np.asarray(value)
            except ValueError as error:
                raise ValueError(f"{name} is not an array of numbers: {error}") from None
            if value.dtype == object and all(isinstance(item, Real) for item in value.flat):
                value = value.astype(np.float64)  # They are fractions, or integers past 64 bits.
        if value.dtype.kind in "iu":
            return _converted(value, np.float64)
        return value if value.dtype.isnative else _converted(value, value.dtype.newbyteorder("="))

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{name} is a {type(array).__name__}; expected an array")
        if type(array) is not np.ndarray:
            refuse_more_than_numbers(array, name)
        dtype = dtype_name(array.dtype)
        pointer, writable = array.ctypes.data, self.is_writable(array)
        return View(pointer, dtype, array.shape, array.strides, CPU, writable, array)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        return np.empty(shape, named_dtype(dtype))

    def to_host(self, array: Any) -> Any:
        return array

    def current_stream(self, device: int) -> int:
        return 0

    def use_stream(self, stream: Stream, like: Any) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def contiguous_key(self, x: Any) -> Hashable | None:
        return x.dtype if type(x) is np.ndarray and x.flags.c_contiguous else None

    def layout_key(self, array: Any) -> Hashable | None:
        return (array.dtype, array.shape, array.strides) if type(array) is np.ndarray else None

    def address(self, array: Any) -> int:
        if array.flags.c_contiguous:
            return _contiguous_address(array)
        return array.ctypes.data  # type: ignore[no-any-return]

    def is_writable(self, array: Any) -> bool:
        return array.flags.writeable  # type: ignore[no-any-return]

    def new_result(self, x: Any) -> Any:
        return np.empty_like(x)

    def start_result(self, x: Any) -> tuple[Any, int, int, int]:
        result = np.empty(x.shape, x.dtype)
        return result, x.size, _contiguous_address(x), _contiguous_address(result)


LIBRARY = NumPy()
