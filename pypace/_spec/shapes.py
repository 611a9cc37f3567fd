"""Checks on the shapes of a table's arrays, and the limits on its size."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from numpy.exceptions import AxisError

from pypace._binding import lib

TABLE_ARRAYS = ("coeffs", "partition_points", "origins")

MAX_PIECES: int = lib.PACE_MAX_PIECES
MAX_DEGREE: int = lib.PACE_MAX_DEGREE
MAX_COEFFS: int = lib.PACE_MAX_COEFFS


def require_within_limits(pieces: int, degree: int, columns: int = 1) -> None:
    if pieces > MAX_PIECES:
        raise ValueError(f"the table has {pieces} pieces; the limit is {MAX_PIECES} (2^20)")
    if degree > MAX_DEGREE:
        raise ValueError(f"the table has degree {degree}; the limit is {MAX_DEGREE}")
    if (count := pieces * (degree + 1) * columns) > MAX_COEFFS:
        shape = f", of shape {(pieces, degree + 1, columns)}" if columns > 1 else ""
        raise ValueError(
            f"the table has {count} coefficients{shape}; the limit is {MAX_COEFFS} (2^24)"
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
    elif len(shape) >= 2 and shape[0 if aos else 1] == pieces:
        terms = shape[1 if aos else 0]
    if terms == 0:
        known = shape[1 if aos else 0] if len(shape) >= 2 and all(shape[:2]) else "D+1"
        expected = f"({pieces}, {known})" if aos else f"({known}, {pieces})"
        raise ValueError(
            f"coeffs has shape {shape}; with {pieces + 1} partition points and AoS={aos}, expected "
            f"{expected}, or flat with a length that is a positive multiple of {pieces}"
        )
    require_within_limits(pieces, terms - 1, math.prod(shape[2:]))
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
