"""A table's numbers on the host, checked and frozen."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._binding import check, ffi, lib
from pypace._spec.arguments import require_choice
from pypace._spec.dtypes import (
    CODES,
    arithmetic_dtype,
    from_bits,
    require_supported,
    round_to,
    to_bits,
)
from pypace._spec.form import ARITHMETICS, OUTSIDE, REDUCTIONS, Form, Modes, pieces_and_degree

if TYPE_CHECKING:
    from numpy.typing import NDArray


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

    `coeffs` is (P, D+1), highest power first, and exact in `dtype`. `points` is (P+1,), in any
    float dtype. `origins` is (P,) and exact in the table's arithmetic type, or None for zeros.
    """

    coeffs: NDArray[Any]
    points: NDArray[Any]
    origins: NDArray[Any] | None
    dtype: str
    outside: str = "extend"
    reduction: str | None = None
    arithmetic: str = "wide"
    eps: float = 0.0
    eps_const: float = 0.0

    def __post_init__(self) -> None:
        require_supported(self.dtype, "the table")
        require_choice(self.outside, OUTSIDE, "outside")
        require_choice(self.reduction, REDUCTIONS, "reduction")
        require_choice(self.arithmetic, ARITHMETICS, "arithmetic")
        pieces, degree = pieces_and_degree(self.coeffs.shape, self.points.shape)
        points_dtype = require_supported(self.points.dtype.name, "partition_points")
        checked = {
            "coeffs": _frozen(self.coeffs.reshape(pieces, degree + 1), self.dtype, "coeffs"),
            "points": _frozen(self.points, points_dtype, "partition_points"),
            "origins": self._checked_origins(pieces),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        struct, _arrays = self.new_struct()
        check(lib.pace_check_table(struct))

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
        return Definition, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def form(self) -> Form:
        modes = Modes(self.outside, self.reduction, self.arithmetic, self.eps, self.eps_const)
        return Form(self.coeffs.shape[0], self.coeffs.shape[1] - 1, self.dtype, modes)

    def new_struct(self) -> tuple[Any, object]:
        """A `pace_table*` over host memory, and what must outlive it."""
        coeffs = to_bits(self.coeffs, self.dtype)
        struct = self.form.new_struct(
            coeffs=coeffs.ctypes.data,
            points=self.points.ctypes.data,
            points_dtype=CODES[self.points.dtype.name],
            origins=0 if self.origins is None else self.origins.ctypes.data,
        )
        return struct, (self, coeffs)


def evaluate_in_dtype(definition: Definition, values: NDArray[Any]) -> NDArray[Any]:
    """The table at values that are exact in its dtype, in that dtype (bfloat16 as float32)."""
    x = to_bits(values, definition.dtype)
    y = np.empty_like(x)
    table, _arrays = definition.new_struct()
    dtype = CODES[definition.dtype]
    check(
        lib.pace_evaluate_contiguous(table, dtype, x.size, x.ctypes.data, y.ctypes.data, ffi.NULL)
    )
    return from_bits(y, definition.dtype)
