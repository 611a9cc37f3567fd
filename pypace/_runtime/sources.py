"""The ways in which a table reaches libpace."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays import Library, View
from pypace._arrays.numpy import LIBRARY as NUMPY
from pypace._arrays.numpy import as_bits
from pypace._binding import check, lib
from pypace._runtime.frame import Frame
from pypace._runtime.memory import Use
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import SIZES
from pypace._spec.shapes import TABLE_ARRAYS

if TYPE_CHECKING:
    from pypace._runtime.cache import CachedCall


class Source(abc.ABC):
    """A table as a call takes it."""

    calls: dict[Hashable, CachedCall]
    """The cached calls whose first table this is."""

    dtype: str
    columns: int | None
    """A table in the caller's arrays has these two only once it is bound."""

    arrays: Sequence[Any] = ()
    """The caller's coefficients, points and origins, if each call reads them afresh."""

    settings: str
    """Its `Description` as text, if its numbers are an operator's operands."""

    @abc.abstractmethod
    def bind(self, frame: Frame, dtype: str) -> Any:
        """A new `pace_table*` that is valid in this frame for x of this dtype."""

    @abc.abstractmethod
    def key(self, library: Library) -> Hashable | None:
        """A key that is equal for tables that `bind` treats alike, or None."""

    def contiguous_key(self, library: Library, x: Any) -> Hashable | None:
        """A key for evaluating a contiguous x with no gate, which is quicker than `call_key`."""
        call, table = library.contiguous_key(x), self.key(library)
        return None if call is None or table is None else (call, table, x.shape)


class Arrays(Source):
    """A table in the caller's arrays, whose shapes and dtypes complete its `settings`."""

    calls = {}  # noqa: RUF012  All instances share it, as each lasts for one call.

    def __init__(self, arrays: Sequence[Any], settings: str) -> None:
        self.arrays, self.settings = arrays, settings

    def key(self, library: Library) -> Hashable | None:
        coeffs, points, origins = self.arrays
        first = library.array_key(coeffs) or NUMPY.array_key(coeffs)
        second = library.array_key(points) or NUMPY.array_key(points)
        third = origins is None or library.array_key(origins) or NUMPY.array_key(origins)
        return (first, second, third, self.settings) if first and second and third else None

    def bind(self, frame: Frame, dtype: str) -> Any:
        views = {
            name: frame.read(array, name, host_allowed=True)
            for name, array in zip(TABLE_ARRAYS, self.arrays, strict=True)
            if array is not None or name != "origins"
        }
        coeffs, points = views["coeffs"], views["partition_points"]
        description = from_text(self.settings).of_arrays(coeffs, points)
        self.dtype, self.columns = description.dtype, description.columns
        frame.context.flags |= description.linear_scan * lib.PACE_LINEAR_SCAN
        table = _struct(description, views)
        on_host = {n: v._replace(owner=None) for n, v in views.items() if v.device != frame.device}
        if on_host:
            upload = functools.partial(_upload, table, on_host)
            table = _struct(description, views | upload(frame))
            frame.refresh = functools.partial(_refresh, table, upload)
        return table


def with_numbers(tables: Sequence[Source], arrays: Sequence[Any]) -> Sequence[Source]:
    """A call's tables with these arrays in place of the caller's. Plans have none, and stay."""
    return (Arrays(arrays, tables[0].settings),) if arrays else tables


def _struct(description: Description, views: dict[str, View]) -> Any:
    coeffs, points, soa = views["coeffs"], views["partition_points"], description.soa
    strides = coeffs.strides
    if len(strides) == 1:
        strides = strides[0] * (description.pieces if soa else description.degree + 1), strides[0]
    return description.new_struct(
        layout=lib.PACE_STRIDED,
        coeffs=coeffs.pointer,
        piece_stride=strides[soa],
        power_stride=strides[not soa],
        column_stride=strides[-1],
        points=points.pointer,
        point_stride=points.strides[0],
        origins=_origins_pointer(views["origins"], description) if "origins" in views else 0,
    )


def _origins_pointer(origins: View, description: Description) -> int:
    description.require_origins(origins)
    if description.pieces > 1 and origins.strides != (SIZES[origins.dtype],):
        raise ValueError("origins must be contiguous")
    return origins.pointer


def _upload(table: Any, views: dict[str, View], frame: Frame) -> dict[str, View]:
    """The table's host arrays on x's GPU, through one copy."""
    if "partition_points" in views:
        check(lib.pace_check_table(table))
    # The widest elements go first, which keeps all of them aligned.
    names = sorted(views, key=lambda name: -SIZES[views[name].dtype])
    arrays = [np.ascontiguousarray(as_bits(views[name])) for name in names]
    data = np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
    copy = frame.upload(data, "make a pypace.Table and call it once before the capture")
    if frame.library.is_foreign:
        frame.uses.append(Use(copy, frame.context))
    uploaded, pointer = {}, copy.pointer
    for name, array in zip(names, arrays, strict=True):
        uploaded[name] = views[name]._replace(pointer=pointer, strides=array.strides, owner=copy)
        pointer += array.nbytes
    return uploaded


def _refresh(table: Any, upload: Callable[[Frame], dict[str, View]], x: Any) -> object:
    """Points a cached call's table at a new copy of its host arrays, and returns that."""
    uploaded = upload(Frame(x))
    for name, view in uploaded.items():
        setattr(table, name.removeprefix("partition_"), view.pointer)
    return uploaded
