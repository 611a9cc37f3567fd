"""A table's numbers on the host, checked and frozen."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._binding import check, ffi, lib
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import (
    CODES,
    arithmetic_dtype,
    from_bits,
    require_supported,
    round_to,
    to_bits,
)
from pypace._spec.modes import Modes
from pypace._spec.shapes import pieces_and_degree

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pypace._spec.circuit import Circuit


def is_exact_in(values: NDArray[Any], dtype: str) -> bool:
    return bool(np.array_equal(round_to(values, dtype), values, equal_nan=True))


def _frozen(values: NDArray[Any], dtype: str, name: str) -> NDArray[Any]:
    """A copy in `dtype` over immutable bytes, so that not even its flags can make it writable."""
    rounded = round_to(values, dtype)
    if not np.array_equal(rounded, values, equal_nan=True):
        raise ValueError(f"{name} must be exact in {dtype}: round them first")
    return np.frombuffer(rounded.tobytes(), rounded.dtype).reshape(rounded.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """Everything that decides a table's values.

    `coeffs` is (P, D+1, *V), highest power first, and exact in `dtype`. `points` is (P+1,), in any
    float dtype. `origins` is (P,) and exact in the table's arithmetic type, or None for zeros.
    """

    coeffs: NDArray[Any]
    points: NDArray[Any]
    origins: NDArray[Any] | None
    dtype: str
    modes: Modes = dataclasses.field(default_factory=Modes)

    def __post_init__(self) -> None:
        require_supported(self.dtype, "the table")
        pieces, degree = pieces_and_degree(self.coeffs.shape, self.points.shape)
        points_dtype = require_supported(self.points.dtype.name, "partition_points")
        checked = {
            "modes": Modes.read(self.modes.spell()),
            "coeffs": _frozen(
                self.coeffs.reshape(pieces, degree + 1, *self.value_shape), self.dtype, "coeffs"
            ),
            "points": _frozen(self.points, points_dtype, "partition_points"),
            "origins": self._checked_origins(pieces),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        struct, _arrays = self.new_struct()
        check(lib.pace_check_table(struct))
        self.circuit()

    def _checked_origins(self, pieces: int) -> NDArray[Any] | None:
        origins = self.origins
        if origins is None:
            return None
        if origins.shape != (pieces,):
            raise ValueError(f"origins has shape {origins.shape}; expected ({pieces},)")
        finite = np.isfinite(origins)
        if not finite.all():
            index = int(finite.argmin())
            raise ValueError(
                f"origins must be finite; the one at index {index} is {origins[index]}"
            )
        return _frozen(origins, arithmetic_dtype(self.dtype), "origins") if origins.any() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.coeffs, self.points, self.origins, self.description.to_text())

    @property
    def value_shape(self) -> tuple[int, ...]:
        """V, which is () unless the table has columns."""
        return tuple(self.coeffs.shape[2:])

    @property
    def description(self) -> Description:
        pieces, terms = self.coeffs.shape[:2]
        columns = math.prod(self.value_shape) if self.value_shape else None
        fields = pieces, terms - 1, self.dtype, self.modes, self.points.dtype.name
        return Description(*fields, columns=columns)

    def circuit(self) -> Circuit | None:
        """The integers of a fixed-point table, or None for any other."""
        if (path := self.modes.fixed) is None:
            return None
        from pypace._spec.circuit import Circuit  # Other tables need not wait for it to load.

        return Circuit.of(path, self.coeffs, self.points, self.origins, self.dtype)

    def new_struct(self) -> tuple[Any, object]:
        """A `pace_table*` over host memory, and what must outlive it."""
        coeffs = to_bits(self.coeffs, self.dtype)
        struct = self.description.new_struct(
            coeffs=coeffs.ctypes.data,
            points=self.points.ctypes.data,
            origins=0 if self.origins is None else self.origins.ctypes.data,
        )
        return struct, (self, coeffs)


def _unpickle(coeffs: Any, points: Any, origins: Any, text: str) -> Definition:
    description = from_text(text)
    return Definition(coeffs, points, origins, description.dtype, description.modes)


def evaluate_in_dtype(definition: Definition, values: NDArray[Any]) -> NDArray[Any]:
    """The table at values that are exact in its dtype, in that dtype (bfloat16 as float32)."""
    x = to_bits(values, definition.dtype)
    y = np.empty(x.shape + definition.value_shape, x.dtype)
    table, _arrays = definition.new_struct()
    shape, dtype = ffi.new("int64_t[]", [x.size, table.columns]), CODES[definition.dtype]
    x_struct = ffi.new("pace_array*", (x.ctypes.data, dtype, 1, shape))
    y_struct = ffi.new("pace_array*", (y.ctypes.data, dtype, 1 + bool(table.column_use), shape))
    check(lib.pace_evaluate(table, x_struct, ffi.NULL, y_struct, ffi.NULL))
    return from_bits(y, definition.dtype)
