"""`Description`: all that there is to a table apart from its numbers."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from pypace._binding import VERSION, check, ffi, lib
from pypace._spec.dtypes import CODES, require_supported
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

    def of_arrays(self, coeffs: Any, points: Any) -> Description:
        """With the checked sizes and dtypes of arrays that have a `shape` and a `dtype` name."""
        require_supported(coeffs.dtype, "coeffs")
        require_supported(points.dtype, "partition_points")
        pieces, degree = pieces_and_degree(coeffs.shape, points.shape, not self.soa)
        sizes = self._replace(pieces=pieces, degree=degree)
        return sizes._replace(dtype=coeffs.dtype, points_dtype=points.dtype)

    def new_struct(self, **members: int) -> Any:
        """A `pace_table*` that fits this description, with whatever other members are given."""
        return ffi.new("pace_table*", _members(self) | members)

    def plan_bytes(self, x_dtype: str) -> int:
        size = ffi.new("size_t*")
        check(lib.pace_plan_bytes(self.new_struct(), CODES[x_dtype], size))
        return int(size[0])

    def _spell(self) -> dict[str, Any]:
        fields = {"version": self.modes.version, "plan": self.plan_dtype and VERSION}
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
    own |= {name: int(own[name]) for name in ("pieces", "degree") if name in own}
    return Description(**own, modes=Modes.read(fields))


def _members(description: Description) -> dict[str, Any]:
    modes = description.modes.in_c().items()
    return {
        "pieces": description.pieces,
        "degree": description.degree,
        "layout": lib.PACE_SOA if description.soa else lib.PACE_AOS,
        "coeffs_dtype": CODES[description.dtype],
        "points_dtype": CODES[description.points_dtype],
        "plan_dtype": CODES[description.plan_dtype or "float32"],
        **{name: getattr(lib, v) if isinstance(v, str) else v for name, v in modes},
    }
