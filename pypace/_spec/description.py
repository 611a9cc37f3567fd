"""`Description`: all that there is to a table apart from its numbers."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple

from pypace._binding import VERSION, check, ffi, lib
from pypace._spec.dtypes import CODES, arithmetic_dtype, require_supported
from pypace._spec.modes import Modes, require_readable
from pypace._spec.shapes import pieces_and_degree


class Description(NamedTuple):
    """A table's sizes, dtypes and modes, and how its numbers reach libpace.

    Compiled graphs, `state_dict`s and pickles hold it as text: see `to_text`.
    """

    pieces: int = 0
    degree: int = 0
    dtype: str = "float32"
    modes: Modes = Modes()
    points_dtype: str = "float32"
    soa: bool = False
    """Whether the coefficients are (D+1, P) rather than (P, D+1)."""
    plan_dtype: str | None = None
    """If the numbers come as a plan, the dtype of x that it was prepared for."""
    linear_scan: bool = False
    """Whether pieces are found by the baseline's plain scan."""
    traced: bool = False
    """Whether a compiled graph makes the call. Bad points then give NaN, not an error."""
    columns: int | None = None
    """How many polynomials each piece has, or None for a scalar table."""

    def of_arrays(self, coeffs: Any, points: Any) -> Description:
        """With the checked sizes and dtypes of arrays that have a `shape` and a `dtype` name."""
        arrays = coeffs.shape, coeffs.dtype, points.shape, points.dtype
        # A compiler's symbolic sizes cannot be cached.
        complete = _with_sizes if type(coeffs.shape) is tuple else _with_sizes.__wrapped__
        return complete(self, *arrays)

    def require_origins(self, origins: Any) -> None:
        expected = (self.pieces,), arithmetic_dtype(self.dtype)
        if (tuple(origins.shape), origins.dtype) != expected:
            raise ValueError(
                f"origins is {origins.dtype} of shape {tuple(origins.shape)}; expected "
                f"{expected[1]} of shape {expected[0]}"
            )

    @property
    def version(self) -> int:
        """The first version of the codec that can hold the table."""
        return max(self.modes.version, 1 if self.columns is None else 2)

    def in_c(self) -> dict[str, str | float]:
        """The members of a `pace_table` but for its pointers: numbers, and names of constants."""
        dtypes = {"coeffs": self.dtype, "points": self.points_dtype, "plan": self.plan_dtype}
        members: dict[str, str | float] = {"pieces": self.pieces, "degree": self.degree}
        members |= {f"{name}_dtype": f"PACE_{d.upper()}" for name, d in dtypes.items() if d}
        if self.soa:
            members["layout"] = "PACE_SOA"
        if self.columns is not None:
            members |= {"columns": self.columns, "column_use": "PACE_VALUES"}
        return members | self.modes.in_c()

    def new_struct(self, **members: int) -> Any:
        """A `pace_table*` that fits this description, with whatever other members are given."""
        return ffi.new("pace_table*", _members(self) | members)

    def plan_bytes(self, x_dtype: str) -> int:
        size = ffi.new("size_t*")
        check(lib.pace_plan_bytes(self.new_struct(), CODES[x_dtype], size))
        return int(size[0])

    def _spell(self) -> dict[str, Any]:
        fields = {"version": self.version, "plan": self.plan_dtype and VERSION}
        fields |= self._asdict()
        del fields["modes"]
        return fields | self.modes.spell()

    def to_text(self) -> str:
        """One word for each field that differs from its default, such as `outside=clamp soa`."""
        defaults = {_word(*item) for item in Description()._spell().items()}
        words = (_word(*item) for item in self._spell().items())
        return " ".join(word for word in words if word not in defaults)


def _word(name: str, value: Any) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return name if value is True else f"{name}={value}"


def _value(text: str) -> Any:
    """What follows the equals sign of a word."""
    if "," in text:
        return [_value(item) for item in text.split(",")]
    with contextlib.suppress(ValueError):
        if text not in ("nan", "inf", "-inf"):
            return float(text)
    return text or True


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> Description:
    """The inverse of `Description.to_text`."""
    words = (word.partition("=") for word in text.split())
    fields = {name: _value(value) for name, _, value in words}
    require_readable(fields.pop("version", 1))
    if (prepared_by := fields.pop("plan", VERSION)) != VERSION:
        raise ValueError(
            f"this program holds a table prepared by pypace {prepared_by}, which {VERSION} cannot "
            "read: export it again"
        )
    if unknown := set(fields) - {*Description._fields, *Modes._fields}:
        raise ValueError(f"a table's description has the unknown field {min(unknown)!r:.40}")
    own = {name: fields[name] for name in Description._fields if name in fields}
    own |= {name: int(own[name]) for name in ("pieces", "degree", "columns") if name in own}
    return Description(**own, modes=Modes.read(fields))


@functools.lru_cache(maxsize=1024)
def _members(description: Description) -> dict[str, Any]:
    spelled = description.in_c().items()
    return {name: getattr(lib, v) if isinstance(v, str) else v for name, v in spelled}


@functools.lru_cache(maxsize=1024)
def _with_sizes(description: Description, *arrays: Any) -> Description:
    shape, dtype, points_shape, points_dtype = arrays
    pieces, degree = pieces_and_degree(shape, points_shape, not description.soa)
    return description._replace(
        pieces=pieces,
        degree=degree,
        columns=math.prod(shape[2:]) if len(shape) > 2 else None,
        dtype=require_supported(dtype, "coeffs"),
        points_dtype=require_supported(points_dtype, "partition_points"),
    )
