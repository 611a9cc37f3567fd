"""The ways in which a table reaches libpace."""

from __future__ import annotations

import abc
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays import Library, View, library_of
from pypace._arrays.numpy import as_bits
from pypace._binding import check, lib
from pypace._runtime.site import Site
from pypace._spec.description import Description
from pypace._spec.dtypes import CODES, SIZES, arithmetic_dtype
from pypace._spec.modes import Modes
from pypace._spec.shapes import pieces_and_degree

if TYPE_CHECKING:
    from pypace._runtime.recordings import Recording

_PLAIN_MODES = Modes()


class Source(abc.ABC):
    __slots__ = ()

    # Calls that can be made again. Only addresses and shapes are remembered, never values.

    repeats: dict[Hashable, tuple[Any, int, Any]]
    """By `repeat_key`: the `pace_table*`, dtype code and `pace_context*` for a small, plain x."""

    recordings: dict[Hashable, Recording]
    """By `recording_key`: any other call."""

    arrays: tuple[Any, ...] = ()
    """The caller's arrays that each call reads."""

    @abc.abstractmethod
    def bind(self, site: Site, dtype: str) -> Any:
        """A new `pace_table*` that is valid at `site` for x of this dtype."""

    @abc.abstractmethod
    def table_key(self, library: Library) -> Hashable | None:
        """Equal for tables that `bind` treats alike; None if that is unknown."""

    def repeat_key(self, library: Library, x: Any) -> Hashable | None:
        """Equal for calls that differ only in x's memory; None if that is unknown."""
        call, table = library.call_key(x), self.table_key(library)
        return None if call is None or table is None else (call, table, x.shape)

    def may_repeat(self, site: Site) -> bool:
        """Whether what `bind` gave outlives `site`."""
        return True

    def release(self, site: Site) -> None:  # noqa: B027
        """Called once the work is queued."""


class Planned(Source):
    """A table that has been prepared, so that its form is known without reading an array."""

    __slots__ = ("description",)
    description: Description


class PlanArray(Planned):
    """A plan that a framework holds as a uint8 array on x's device."""

    __slots__ = ("plan",)

    repeats, recordings = {}, {}  # for all instances, as each lasts one call

    def __init__(self, plan: Any, description: Description) -> None:
        self.plan, self.description = plan, description

    def table_key(self, library: Library) -> Hashable | None:
        plan = library.array_key(self.plan)
        return None if plan is None else (plan, self.description)

    def bind(self, site: Site, dtype: str) -> Any:
        view = library_of(self.plan).view(self.plan, "the plan")
        expected = (self.description.plan_bytes(dtype),), (1,), "uint8", site.device
        if (view.shape, view.strides, view.dtype, view.device) != expected:
            raise ValueError(f"the plan was not prepared for this table, {dtype} and x's device")
        return self.description.new_struct(plan=view.pointer, plan_dtype=CODES[dtype])


class Arrays(Source):
    """A table in the caller's arrays, read afresh on every call."""

    repeats, recordings = {}, {}  # for all instances, as each lasts one call

    def __init__(
        self,
        coeffs: Any,
        points: Any,
        aos: bool = True,
        origins: Any = None,
        modes: Modes | None = None,
    ) -> None:
        self.coeffs, self.points, self.aos = coeffs, points, aos
        self.origins, self.modes = origins, _PLAIN_MODES if modes is None else modes
        self.arrays = coeffs, points
        self.uploaded = self.borrowed = False

    def table_key(self, library: Library) -> Hashable | None:
        coeffs, points = library.array_key(self.coeffs), library.array_key(self.points)
        origins = () if self.origins is None else library.array_key(self.origins)
        if coeffs is None or points is None or origins is None:
            return None
        return coeffs, points, origins, self.aos, self.modes

    def may_repeat(self, site: Site) -> bool:
        return self.borrowed

    def bind(self, site: Site, dtype: str) -> Any:
        given = {"coeffs": self.coeffs, "partition_points": self.points, "origins": self.origins}
        views = {
            name: site.read(array, name, host_allowed=True)
            for name, array in given.items()
            if array is not None or name != "origins"
        }
        coeffs = views["coeffs"]
        sizes = pieces_and_degree(coeffs.shape, views["partition_points"].shape, self.aos)
        description = Description(*sizes, coeffs.dtype, self.modes)
        on_host = {name: view for name, view in views.items() if view.device != site.device}
        if "partition_points" in on_host:
            check(lib.pace_check_table(self._struct(description, views)))
        if on_host:
            views.update(_upload(site, on_host))
            self.uploaded = True
        self.borrowed = all(view.owner is given[name] for name, view in views.items())
        return self._struct(description, views)

    def _struct(self, description: Description, views: dict[str, View]) -> Any:
        coeffs, points = views["coeffs"], views["partition_points"]
        strides = coeffs.strides
        if len(strides) == 1:
            strides = (
                strides[0] * (description.degree + 1 if self.aos else description.pieces),
                strides[0],
            )
        return description.new_struct(
            layout=lib.PACE_STRIDED,
            coeffs=coeffs.pointer,
            piece_stride=strides[0 if self.aos else 1],
            power_stride=strides[1 if self.aos else 0],
            points=points.pointer,
            points_dtype=CODES[points.dtype],
            point_stride=points.strides[0],
            origins=_origins_pointer(views["origins"], description) if "origins" in views else 0,
        )

    def release(self, site: Site) -> None:
        if self.uploaded and site.library.is_foreign:
            check(lib.pace_synchronize(site.context, 0))


def _origins_pointer(origins: View, description: Description) -> int:
    dtype = arithmetic_dtype(description.dtype)
    contiguous = description.pieces == 1 or origins.strides == (SIZES[dtype],)
    if (origins.shape, origins.dtype) != ((description.pieces,), dtype) or not contiguous:
        raise ValueError(
            f"origins is {origins.dtype} of shape {origins.shape}; expected contiguous {dtype} of "
            f"shape ({description.pieces},)"
        )
    return origins.pointer


def _upload(site: Site, views: dict[str, View]) -> dict[str, View]:
    """Host arrays on x's GPU, through one copy."""
    # The widest elements go first, which keeps all of them aligned.
    names = sorted(views, key=lambda name: -SIZES[views[name].dtype])
    arrays = [np.ascontiguousarray(as_bits(views[name])) for name in names]
    data = np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
    copy = site.upload(data, "make a pypace.Table and call it once before the capture")
    uploaded, pointer = {}, copy.pointer
    for name, array in zip(names, arrays, strict=True):
        uploaded[name] = views[name]._replace(pointer=pointer, strides=array.strides, owner=copy)
        pointer += array.nbytes
    return uploaded
