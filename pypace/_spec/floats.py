"""The floats of each dtype, handled as float64."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pypace._spec.dtypes import round_to

Floats = NDArray[np.float64]

_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # This is the width of the significand.
    max_exponent: int

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.bits

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2 * self.roundoff, self.max_exponent)

    @property
    def least_normal(self) -> float:
        return math.ldexp(1, 1 - self.max_exponent)

    @property
    def least(self) -> float:
        return self.least_normal * 2 * self.roundoff

    def nearest(self, values: ArrayLike) -> Floats:
        return round_to(values, self.name).astype(np.float64)

    def up(self, values: ArrayLike) -> Floats:
        wide = np.asarray(values, np.float64)
        spacing = np.minimum(self._binade(wide), 2.0**self.max_exponent) * (2 * self.roundoff)
        return self.nearest(np.ceil(wide / spacing) * spacing)

    def down(self, values: ArrayLike) -> Floats:
        return 0.0 - self.up(np.negative(values))

    def before(self, values: ArrayLike) -> Floats:
        """The largest float below each value."""
        return self.down(np.nextafter(values, -np.inf))

    def after(self, values: ArrayLike) -> Floats:
        """The least float above each value."""
        return self.up(np.nextafter(values, np.inf))

    def round_in_place(self, values: Floats) -> None:
        """Like `nearest` but much quicker, for formats below float64. It ignores overflow."""
        shift = self._binade(values)
        shift *= 1.5 * 2.0 ** (53 - self.bits)
        values += shift
        values -= shift

    def every_float(self, low: float, high: float) -> Floats | None:
        """The floats in [low, high] in order, with one zero. None if they are too many to try."""
        ends = np.array([self.up(low), self.down(high)]).clip(-self.largest, self.largest)
        binades = self._binade(ends)
        per_binade = 2 ** (self.bits - 1)
        # Number the floats outward from zero.
        first, last = (
            int(np.sign(x))
            * (
                (math.frexp(binade)[1] + self.max_exponent - 2) * per_binade
                + int(abs(x) / binade * per_binade)
            )
            for x, binade in zip(ends, binades, strict=True)
        )
        if last - first > 1 << 17:
            return None
        numbers = np.arange(first, last + 1)
        binade = np.maximum(np.abs(numbers) // per_binade - 1, 0)
        significands = np.sign(numbers) * (np.abs(numbers) - binade * per_binade)
        exponents = binade + 2 - self.max_exponent - self.bits
        return np.asarray(np.ldexp(significands.astype(np.float64), exponents))

    def _binade(self, values: ArrayLike) -> Floats:
        """The power of two at or below each magnitude, but no less than the least normal."""
        powers = np.asarray(np.asarray(values, np.float64).view(np.int64) & _EXPONENT_BITS)
        return np.asarray(np.maximum(powers.view(np.float64), self.least_normal))


FORMATS = {
    "float16": Format("float16", 11, 15),
    "bfloat16": Format("bfloat16", 8, 127),
    "float32": Format("float32", 24, 127),
    "float64": Format("float64", 53, 1023),
}
