"""The shape of a table: what must hold of it, whatever that costs in error."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pypace.fitting._pieces import Pieces, lowest
from pypace.fitting._types import EPSILON, Floats, Mask


class Conflict(ValueError):
    """The constraints cannot hold together on these pieces. More pieces may resolve that."""


class Tail(NamedTuple):
    """The line that an end piece follows out to infinity."""

    slope: float
    intercept: float
    movable: bool = False
    """Whether the fit may choose another intercept."""

    def at(self, x: Floats) -> Floats:
        return self.slope * x + self.intercept


Tails = tuple[Tail | None, Tail | None]


class Pin(NamedTuple):
    """An input at which the table gives f, correctly rounded."""

    input: float
    result: float
    x: float
    """The input after range reduction."""
    y: float
    """What the piece must give at x."""
    zeros: int = 0
    """In a relative fit, the multiplicity of f's zero at x."""


class Seam(NamedTuple):
    """How the last piece joins a copy of the first: f(high + stretch * d) = gain * f(low + d)."""

    gain: float = 1.0
    stretch: float = 1.0


@dataclass(frozen=True)
class Shape:
    smooth: int = -1
    """The derivatives up to this order are continuous. With -1, even the value may jump."""
    direction: int = 0
    """1 if the table must never fall, and -1 if it must never rise."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    tails: Tails = (None, None)
    seam: Seam | None = None
    pins: tuple[Pin, ...] = ()

    @property
    def has_inequalities(self) -> bool:
        return bool(self.direction or np.isfinite(self.bounds).any())

    def is_tail(self, pieces: int) -> Mask:
        found = np.zeros(pieces, dtype=bool)
        found[0], found[-1] = self.tails[0] is not None, self.tails[1] is not None
        return found

    def pins_held(self, pieces: Pieces) -> Mask:
        """At [i, k], whether pin k binds piece i. A zero at a point binds both neighbours."""
        held = np.zeros((pieces.low.size, len(self.pins)), dtype=bool)
        for k, pin in enumerate(self.pins):
            for side in ("right", "left")[: 1 + bool(pin.zeros)]:
                held[np.searchsorted(pieces.low[1:], pin.x, side), k] = True  # type: ignore[call-overload]
        return held

    def violations(self, pieces: Pieces) -> Floats:
        """How far each piece leaves the bounds or turns back, beyond float64's rounding."""
        low, high = pieces.low, pieces.high
        worst = np.zeros(low.size)
        for sign, bound in zip((1, -1), self.bounds, strict=True):
            if np.isfinite(bound):
                inside = lowest(lambda x, s=sign, b=bound: s * (pieces.at(x) - b), low, high)[1]  # type: ignore[misc]
                worst = np.maximum(worst, -inside)
        if self.direction:
            slopes, ends = pieces.slopes(), self.direction * pieces.end_values()
            worst = np.maximum(
                worst, -lowest(lambda x: self.direction * slopes.at(x), low, high)[1]
            )
            worst[1:] = np.maximum(worst[1:], ends[:-1, 1] - ends[1:, 0])
            if self.seam:
                worst[0] = max(worst[0], ends[-1, 1] - self.seam.gain * ends[0, 0])
        rounding: Floats = 16 * EPSILON * np.abs(pieces.coeffs).sum(axis=1)
        return np.maximum(worst - rounding, 0)
