"""Polynomials on intervals, in float64 and in each interval's Chebyshev basis."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import chebyshev

from pypace.fitting._remez import chebyshev_basis, combine
from pypace.fitting._types import Floats


@dataclass(frozen=True)
class Pieces:
    """N polynomials, each on its own interval, and their errors."""

    low: Floats
    high: Floats
    coeffs: Floats  # (N, D+1), lowest order first
    errors: Floats

    def at(self, x: Floats) -> Floats:
        """Each polynomial at its row of x (N, G)."""
        t = to_unit_interval(x, self.low[:, None], self.high[:, None])
        return combine(self.coeffs, chebyshev_basis(t, self.coeffs.shape[1]))

    def end_values(self) -> Floats:
        return self.at(np.column_stack([self.low, self.high]))

    def slopes(self) -> "Pieces":
        """The derivatives, each multiplied by half of its interval's width."""
        return replace(self, coeffs=np.asarray(chebyshev.chebder(self.coeffs, axis=1), float))


def to_unit_interval(x: Floats, low: Floats, high: Floats) -> Floats:
    """x on the scale that runs from -1 at `low` to 1 at `high`."""
    return (x - low) / np.where(high > low, high - low, 1) * 2 - 1


def chebyshev_in_powers(slope: Floats, offset: Floats, terms: int) -> list[Floats]:
    """T_k(slope z + offset) for each k, as (N, terms) coefficients of z, lowest power first."""
    powers = [np.zeros((slope.size, terms))]
    powers[0][:, 0] = 1
    for k in range(1, terms):
        times_t = offset[:, None] * powers[-1]
        times_t[:, 1:] += slope[:, None] * powers[-1][:, :-1]
        powers.append(times_t if k == 1 else 2 * times_t - powers[-2])
    return powers


def lowest(
    values_at: Callable[[Floats], Floats], low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """Where in each interval a smooth function of x (N, G) is least, and its value there."""
    rows, fractions = np.arange(low.size), chebyshev.chebpts2(65) / 2 + 0.5
    for _ in range(4):
        x = np.minimum(low[:, None] + (high - low)[:, None] * fractions, high[:, None])
        values = values_at(x)
        least = values.argmin(axis=1)
        low, high = (x[rows, (least + step).clip(0, fractions.size - 1)] for step in (-1, 1))
    return x[rows, least], values[rows, least]
