"""The arrays that a table's expression reads, made from the table's own with NumPy or PyTorch.

| Name | Holds |
|---|---|
| `thresholds` | The interior points, rounded up so that comparing with them is exact |
| `origins` | Each piece's origin, if the table has any |
| `c0`, `c1`, ... | Each piece's coefficient of that power |
| `limits` | If x can be outside: the least and greatest x inside, and where x beyond them goes |
| `period` | A periodic table's first point and period, in float64 |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.description import Description
from pypace._spec.dtypes import arithmetic_dtype, round_to
from pypace._spec.floats import FORMATS
from pypace._spec.subnormals import keeping_subnormals

Numbers = dict[str, Any]
LOWEST, HIGHEST, FIRST, LAST = range(4)
MAX_COEFFS = 1 << 16


def working_dtype(description: Description, x_dtype: str) -> str:
    """The dtype that the expression computes in."""
    if description.modes.arithmetic.is_hardware:
        return "float32"
    return arithmetic_dtype(description.dtype, x_dtype)


def prepare(
    xp: Any,
    rounded: Callable[[Any, str], Any],
    description: Description,
    x_dtype: str,
    coeffs: Any,
    points: Any,
    origins: Any,
) -> Numbers:
    """The arrays for x of this dtype.

    `xp` is the array library, and `rounded(values, dtype)` rounds one of its arrays to a dtype,
    giving float32 for a 16-bit one.
    """
    dtype = working_dtype(description, x_dtype)
    form = FORMATS[dtype]

    def nearest(values: Any, to: str = dtype) -> Any:
        return rounded(rounded(values, to), "float64")

    def after(values: Any) -> Any:
        """The next float: a step of just over half the spacing rounds to it."""
        step = (abs(values) * (form.roundoff * (1 + 2**-10))).clip(form.least, None)
        return xp.where(values == -math.inf, -form.largest, nearest(values + step))

    def upward(values: Any) -> Any:
        near = nearest(values)
        return xp.where(near < values, after(near), near)

    def least_inside(point: Any) -> Any:
        """An outer point is inside also once rounded to x's dtype, unless it overflows there."""
        seen, exact = nearest(point, x_dtype), upward(point)
        return xp.where((seen < exact) & (seen > -math.inf), seen, exact)

    def limits(first: Any, last: Any) -> list[Any]:
        if description.modes.outside != "periodic":
            return [least_inside(first), -least_inside(-last), first, last]
        below = nearest(last)  # The last point itself belongs to the next period.
        below = xp.where(below < last, below, -after(-below))
        return [least_inside(first), below, first, below]

    points = rounded(points, "float64")
    numbers = {"thresholds": upward(points[1:-1])}
    if description.modes.outside != "extend" or description.modes.fixed:
        numbers["limits"] = xp.concatenate(limits(points[:1], points[-1:]))
    numbers |= {f"c{power}": coeffs[:, -1 - power] for power in range(description.degree + 1)}
    if origins is not None:
        numbers["origins"] = origins
    numbers = {name: rounded(values, dtype) for name, values in numbers.items()}
    if description.modes.outside == "periodic":
        numbers["period"] = xp.concatenate([points[:1], points[-1:] - points[:1]])
    return numbers


@keeping_subnormals()
def numbers_of(definition: Definition, x_dtype: str) -> Numbers:
    """A table's arrays for x of this dtype, in NumPy."""
    arrays = definition.coeffs, definition.points, definition.origins
    with np.errstate(all="ignore"):
        return prepare(np, round_to, definition.description, x_dtype, *arrays)


def require_printable(definition: Definition) -> None:
    if definition.value_shape:
        raise ValueError(
            f"the table has columns of shape {definition.value_shape}, but only a scalar table "
            "can be printed: make a Table of one column"
        )
    if definition.coeffs.size > MAX_COEFFS:
        raise ValueError(
            f"the table has {definition.coeffs.size} coefficients, which is too large to print; "
            f"the limit is {MAX_COEFFS} (2^16)"
        )
