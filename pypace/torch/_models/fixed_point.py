"""The fraction bits and fit options that suit a model's functions in fixed point."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._spec.fixed import MAX_FRACTION, Fixed, Word
from pypace.fitting._named import NAMED, softmax_weight

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STRETCH = 1.25  # Other batches may reach this many times as far as those of the calibration.


def softmax_options(fixed: Fixed) -> dict[str, Any]:
    """`fit`'s options for an exp whose small results matter, as far down as y can hold them."""
    least = math.log(fixed.y.place if isinstance(fixed.y, Word) else 2.0 ** (1 - fixed.y))
    return {"error": "l2", "weight": lambda x: softmax_weight(np.maximum(x, least)) ** 2}


def with_fraction_bits(
    fixed: Fixed, function: str, edges: NDArray[np.float64], masses: NDArray[np.float64]
) -> Fixed:
    """With those of x that best weigh saturation against rounding, for a histogram of x."""
    assert isinstance(fixed.x, int)
    f, top = NAMED[function].function, 0 if function == "exp" else math.inf
    edges = np.minimum(edges, top)
    far = _STRETCH * np.where(edges[1:] > 0, edges[1:], edges[:-1])
    slopes = np.diff(f(edges)) / np.maximum(np.diff(edges), 1e-300)

    def damage(x: Word) -> float:
        low, high = x.least * x.place, min(x.most * x.place, top)
        values = f(np.linspace(low, high, 257))
        ends = values.min(), values.max()
        y = fixed.y if isinstance(fixed.y, Word) else Word.holding(fixed.y, *ends, spare=1)
        if y is None or not y.holds(*ends, spare=1):
            return math.inf
        rounding = ((slopes * x.place) ** 2 + y.place**2) / 12
        return float(masses @ ((f(far.clip(low, high)) - f(far)) ** 2 + rounding))

    words = (Word(fixed.x, fraction) for fraction in range(-8, MAX_FRACTION + 1))
    return Fixed(min(words, key=damage), fixed.y, fixed.coeff_bits)
