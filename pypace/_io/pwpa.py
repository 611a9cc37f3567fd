"""A table as the arguments of `pwpa`, which has no origins and no modes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._spec.accuracy import Accuracy
from pypace._spec.arithmetics import WIDE
from pypace._spec.definition import Definition
from pypace._spec.dtypes import arithmetic_dtype, round_to
from pypace._spec.floats import FORMATS
from pypace._spec.polynomials import Polynomials, horner, magnitude, shifted, value_axes_last
from pypace._spec.shapes import require_within_limits
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNFITTED_LOSS = 1e-10
"""The share of its values that a float64 table with no error of its own may lose."""


@keeping_subnormals()
@np.errstate(all="ignore")
def to_pwpa(definition: Definition, accuracy: Accuracy) -> tuple[NDArray[Any], NDArray[Any]]:
    """Coefficients in powers of x, in the table's dtype or else in float64, and their points."""
    modes = definition.modes
    if modes.arithmetic is not WIDE:
        raise ValueError("pwpa does not round as the hardware does; call the table itself")
    if modes.outside == "periodic":
        raise ValueError("pwpa cannot repeat a periodic table; call the table itself")
    own = Polynomials.of(definition, "form for pwpa")
    # With "nan" no value beyond the ends is lost, and NaN coefficients would spoil training.
    pieces = own if modes.outside == "nan" else own.with_pieces_beyond(modes.outside, True)
    require_within_limits(pieces.origins.size, definition.description.degree)
    points = definition.points.copy() if pieces is own else pieces.points
    exact = shifted(pieces.coeffs, pieces.origins, 0)

    # Each piece is judged at its ends and at its origin, where its own form is most accurate.
    finite = pieces.finite_points()
    low, high = finite[:-1], finite[1:]
    x = np.stack([low, pieces.origins.clip(low, high), high])
    offsets = x - pieces.origins
    scale = np.abs(horner(pieces.coeffs, offsets)) if accuracy.relative else 1.0
    sizes = magnitude(pieces.coeffs, np.maximum(np.abs(offsets), np.minimum(high - low, 1))) / scale
    judged = np.isfinite(sizes)
    # Where a column is small it may lose as much as where it is typical.
    ordered = np.sort(np.where(judged, sizes, 0).reshape(*sizes.shape[:-2], 1, x.size))
    sizes = np.maximum(sizes, ordered[..., (x.size - 1) // 2, None])
    own_loss = sizes * _roundoff(definition.dtype)

    def loss_in(dtype: str) -> NDArray[Any]:
        stored = magnitude(round_to(exact, dtype) - exact, x)
        loss = np.maximum(stored, magnitude(exact, x) * _roundoff(dtype)) / scale
        return np.where(judged, np.nan_to_num(loss, nan=np.inf), 0)

    if not (loss_in(definition.dtype) > np.maximum(own_loss, accuracy.max_error / 20)).any():
        return round_to(value_axes_last(exact), definition.dtype).copy(), points
    if definition.dtype == "float64":
        own_loss = 64 * own_loss if accuracy.max_error else sizes * _UNFITTED_LOSS
    loss = loss_in("float64")
    if (lost := loss > np.maximum(own_loss, accuracy.max_error)).any():
        raise ValueError(
            f"in powers of x itself, the table would err by about {float(loss[lost][0]):.1g} near "
            f"x = {np.broadcast_to(x, lost.shape)[lost][0]:.6g}, even in float64; call the table "
            "itself, which keeps its origins, or give pwpa those"
        )
    return round_to(value_axes_last(exact), "float64").copy(), points


def _roundoff(dtype: str) -> float:
    return FORMATS[arithmetic_dtype(dtype)].roundoff
