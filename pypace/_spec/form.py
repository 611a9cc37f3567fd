"""What a table is apart from its arrays: its sizes and modes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.exceptions import AxisError

from pypace._binding import check, ffi, lib
from pypace._spec.dtypes import CODES

OUTSIDE: dict[str, int] = {
    "extend": lib.PACE_OUTSIDE_EXTEND,
    "clamp": lib.PACE_OUTSIDE_CLAMP,
    "nan": lib.PACE_OUTSIDE_NAN,
    "periodic": lib.PACE_OUTSIDE_PERIODIC,
}
REDUCTIONS: dict[str | None, int] = {
    None: lib.PACE_REDUCE_NONE,
    "exp": lib.PACE_REDUCE_EXP,
    "reciprocal": lib.PACE_REDUCE_RECIPROCAL,
    "sqrt": lib.PACE_REDUCE_SQRT,
    "rsqrt": lib.PACE_REDUCE_RSQRT,
}
ARITHMETICS: dict[str, int] = {"wide": lib.PACE_ARITHMETIC_WIDE, "pace": lib.PACE_ARITHMETIC_PACE}

MAX_PIECES: int = lib.PACE_MAX_PIECES
MAX_DEGREE: int = lib.PACE_MAX_DEGREE
MAX_COEFFS: int = lib.PACE_MAX_COEFFS


class Modes(NamedTuple):
    outside: str = "extend"
    reduction: str | None = None
    arithmetic: str = "wide"
    eps: float = 0.0
    eps_const: float = 0.0


class Form(NamedTuple):
    pieces: int
    degree: int
    dtype: str
    modes: Modes = Modes()

    def new_struct(self, **fields: int) -> Any:
        """A `pace_table*` of this form, with whatever other fields are given."""
        modes = self.modes
        fields.update(
            pieces=self.pieces,
            degree=self.degree,
            coeffs_dtype=CODES[self.dtype],
            outside=OUTSIDE[modes.outside],
            reduction=REDUCTIONS[modes.reduction],
            arithmetic=ARITHMETICS[modes.arithmetic],
        )
        return ffi.new("pace_table*", {"eps": modes.eps, "eps_const": modes.eps_const, **fields})

    def plan_bytes(self, x_dtype: str) -> int:
        size = ffi.new("size_t*")
        check(lib.pace_plan_bytes(self.new_struct(), CODES[x_dtype], size))
        return int(size[0])


def require_within_limits(pieces: int, degree: int) -> None:
    if pieces > MAX_PIECES:
        raise ValueError(f"the table has {pieces} pieces; the limit is {MAX_PIECES} (2^20)")
    if degree > MAX_DEGREE:
        raise ValueError(f"the table has degree {degree}; the limit is {MAX_DEGREE}")
    if pieces * (degree + 1) > MAX_COEFFS:
        raise ValueError(
            f"the table has {pieces * (degree + 1)} coefficients; the limit is {MAX_COEFFS} (2^24)"
        )


def pieces_and_degree(
    coeffs_shape: Sequence[int], points_shape: Sequence[int], aos: bool = True
) -> tuple[int, int]:
    """Checks the shapes of a table's arrays, and their size against the limits."""
    shape = tuple(coeffs_shape)
    if len(points_shape) != 1 or points_shape[0] < 2:
        raise ValueError(
            f"partition_points has shape {tuple(points_shape)}; expected (P+1,) with P >= 1"
        )
    pieces = points_shape[0] - 1
    terms = 0
    if len(shape) == 1 and shape[0] % pieces == 0:
        terms = shape[0] // pieces
    elif len(shape) == 2 and shape[0 if aos else 1] == pieces:
        terms = shape[1 if aos else 0]
    if terms == 0:
        known = shape[1 if aos else 0] if len(shape) == 2 and all(shape) else "D+1"
        expected = f"({pieces}, {known})" if aos else f"({known}, {pieces})"
        raise ValueError(
            f"coeffs has shape {shape}; with {pieces + 1} partition points and AoS={aos}, expected "
            f"{expected}, or flat with a length that is a positive multiple of {pieces}"
        )
    require_within_limits(pieces, terms - 1)
    return pieces, terms - 1


def matrix_shape(shape: Sequence[int], degree: int | None, aos: bool) -> tuple[int, int]:
    """The two dimensions of coefficients that may be flat, checked against `degree` if given."""
    shape, terms_axis = tuple(shape), int(aos)
    if degree is not None and operator.index(degree) < 0:
        raise ValueError(f"degree is {degree}; expected 0 or more")
    matrix = shape
    if len(shape) == 1:
        if degree is None:
            raise ValueError(f"coeffs is flat, with shape {shape}, so degree must be given")
        pieces, extra = divmod(shape[0], degree + 1)
        matrix = () if extra else (pieces, degree + 1) if aos else (degree + 1, pieces)
    if len(matrix) != 2 or 0 in matrix or degree not in (None, matrix[terms_axis] - 1):
        terms = "D+1" if degree is None else degree + 1
        expected = f"(P, {terms})" if aos else f"({terms}, P)"
        raise ValueError(
            f"coeffs has shape {shape}; expected {expected} with P >= 1, or flat with a length "
            f"that is a positive multiple of {terms}"
        )
    require_within_limits(matrix[1 - terms_axis], matrix[terms_axis] - 1)
    return int(matrix[0]), int(matrix[1])


def row_axis(axis: int, ndim: int) -> int:
    """A row operation's axis, counted from the front."""
    if not -ndim <= axis < ndim:
        raise AxisError(axis, ndim)
    return axis % ndim
