"""Whether a table can stand in for exp, reciprocal or rsqrt in a row operation."""

from __future__ import annotations

import weakref

import numpy as np

from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.dtypes import round_to

_serving: weakref.WeakKeyDictionary[Definition, set[str]] = weakref.WeakKeyDictionary()


def _objection(definition: Definition, role: str) -> str | None:
    """Only the function's outline is checked, because coarse tables are what users study."""
    if definition.value_shape:
        return f"its values have shape {definition.value_shape}"
    if definition.modes.reduction is not None:
        return (
            None
            if definition.modes.reduction == role
            else f"it is one for {definition.modes.reduction}"
        )
    first, last = (float(point) for point in definition.points[[0, -1]])
    if role == "exp":
        if not first <= 0 <= last:
            return f"softmax needs exp(0), but the table covers [{first:g}, {last:g}]"
        low, high = max(first, -1.0), 0.0
    else:
        if last <= 0:
            return f"its input is positive, but the table covers [{first:g}, {last:g}]"
        low = max(first, min(1.0, last / 2))
        high = min(last, 4 * low)
    at_low, at_high = evaluate_in_dtype(
        definition, round_to(np.array([low, high]), definition.dtype)
    )
    plausible = at_high >= max(at_low, 0.25) if role == "exp" else at_low >= at_high and at_low > 0
    return None if plausible else f"it gives {at_low:g} at {low:g} and {at_high:g} at {high:g}"


def require_serves(definition: Definition, role: str) -> None:
    roles = _serving.setdefault(definition, set())
    if role not in roles:
        if objection := _objection(definition, role):
            raise ValueError(f"the table given as {role} cannot serve as {role}: {objection}")
        roles.add(role)
