"""The functions that the row operations make of their tables, as libpace's `core/roles.h` has them.

These are equal to libpace's but for rounding.
"""

from __future__ import annotations

import math

from pypace._inline.evaluation import (
    EXP_CONSTANTS,
    Evaluator,
    reduce_binades,
    reduce_exp,
    scale,
)
from pypace._inline.nodes import Node, halve, power_of_two, select
from pypace._spec.definition import Definition
from pypace._spec.floats import FORMATS


def _range_of(definition: Definition) -> tuple[float, float]:
    low, high = definition.modes.domain or definition.points[[0, -1]]
    return float(low), float(high)


def exp_cutoff(definition: Definition, dtype: str) -> float:
    """Below it softmax's exp is 0, in this working dtype."""
    underflow = EXP_CONSTANTS[dtype].least
    return underflow if definition.modes.reduction else max(underflow, _range_of(definition)[0])


def exp_role(definition: Definition, x: Node, order: int = 0) -> Node:
    """The derivative of this order of softmax's exp, for x <= 0."""
    evaluator = Evaluator.of(definition)
    t = evaluator.input(x, x.dtype)
    cutoff = exp_cutoff(definition, t.dtype)
    if definition.modes.reduction is None:
        y = evaluator.polynomial(t, order)
    else:
        t, exponent = reduce_exp(t)
        lift = FORMATS[t.dtype].max_exponent // 2  # This keeps the power of two a normal number.
        y = evaluator.polynomial(t, order) * power_of_two(exponent + lift, t.dtype) * 2.0**-lift
    return select(x < cutoff, 0, y.to(x.dtype))


def scaled_role(definition: Definition, role: str, x: Node, order: int = 0) -> Node:
    """The derivative of this order of a "reciprocal" or an "rsqrt".

    An x beyond the table's range is scaled into it by a power of two, and the result back.
    """
    evaluator = Evaluator.of(definition)
    if definition.modes.reduction is None:
        form = FORMATS[definition.dtype if evaluator.is_hardware else x.dtype]
        low, high = _range_of(definition)
        low, high = max(low, form.least_normal), min(high, form.largest)
    elif evaluator.is_hardware:
        # The unit reduces x itself, so scaling only keeps x within its format.
        low, high = 1.0, 4.0
    else:
        return evaluator.evaluate(x, x.dtype, order).to(x.dtype)

    # x goes to just above `start`, which is as near 1 as the range allows.
    is_even = role == "rsqrt" and high >= 4 * low
    start_fraction, start_exponent = math.frexp(max(low, min(1, high / (4 if is_even else 2))))
    significand, exponent = reduce_binades(x, is_root=False)
    shift = exponent - start_exponent
    shift = select(significand < 2 * start_fraction, shift, shift + 1)
    misses = ((x < low) | (x > high)) & (x > 0) & (x < math.inf)
    shift = select(misses, halve(shift) * 2 if is_even else shift, 0)

    y = evaluator.evaluate(scale(x, -shift), x.dtype, order).to(x.dtype)
    halves = shift * -((1 if role == "rsqrt" else 2) + 2 * order)
    return scale(select(halve(halves) * 2 < halves, y * math.sqrt(2), y), halve(halves))
