"""A relative fit through zeros of f, which is surveyed with those zeros divided out."""

import math
from dataclasses import dataclass

import numpy as np

from pypace.fitting._shape import Pin
from pypace.fitting._types import Floats, Function


def multiplicity(f: Function, x: float, y: float, low: float, high: float) -> int:
    """How many times f, which is y at x, is zero there or within a float or two of it."""
    step = math.copysign(1e-4 * min(high - low, max(abs(x), 1)), low / 2 + high / 2 - x)
    near, far = np.abs(f(x + step * np.array([1.0, 2.0])) - y)
    if not 0 < near < far or abs(y) > 4 * near * np.spacing(abs(x)) / abs(step):
        return 0
    power = math.log2(far / near)
    return round(power) if abs(power - round(power)) < 0.1 else 0


@dataclass(frozen=True)
class Zeros:
    pins: list[Pin]
    low: float
    high: float

    def divided_out(self, f: Function) -> Function:
        def quotient(x: Floats) -> Floats:
            # The quotient has no value at a zero, so take it from just beside.
            for pin in self.pins:
                step = max(4 * np.spacing(abs(pin.x)), 1e-40 * (self.high - self.low))
                beside = pin.x + (step if pin.x < self.high else -step)
                x = np.where(np.abs(x - pin.x) < step, beside, x)
            values, product = self._parts(x)
            return (f(x) - values) / product

        return quotient if self.pins else f

    def put_back(self, quotient: Function) -> Function:
        def f(x: Floats) -> Floats:
            values, product = self._parts(x)
            return values + product * quotient(x)

        return f if self.pins else quotient

    def _parts(self, x: Floats) -> tuple[Floats, Floats]:
        """f's tiny value at the nearest zero, and the product of the distances to them all."""
        distances = x[..., None] - [pin.x for pin in self.pins]
        values = np.array([pin.y for pin in self.pins])[np.abs(distances).argmin(axis=-1)]
        return values, np.prod(distances ** [pin.zeros for pin in self.pins], axis=-1)
