"""What f tends to at an end of the domain where it is NaN, as sin(x) / x is at 0.

f is sampled on a ladder of ever smaller distances from that end. Either its values settle, or
cancellation makes them ever noisier, and a polynomial from further out must stand in for them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from pypace.fitting._types import EPSILON, Floats, Function, Mask

_STEP = 4
"""The ratio between the distances of two neighbouring rungs from the end."""
_RUNG = chebyshev.chebpts2(9)
_RUNG_WIDTH = 0.00517
"""A rung's half width over its distance: so narrow that all but noise is a quintic there."""
_PATCH_NODES = chebyshev.chebpts1(32) / 2 + 0.5
_MAX_PATCH_DEGREE = 16

_Sample = Callable[[Floats], tuple[Floats, Floats]]


@dataclass(frozen=True)
class Patch:
    """A polynomial in the distance from an end, which replaces f near there."""

    end: float
    polynomial: Chebyshev
    distances: Floats
    """Ascending distances from the end. Below the first, f is not even called."""
    noises: Floats
    """The noise of f at those distances."""
    doubt: float = 0.0
    """How far the polynomial may be from the true function."""

    def covers(self, x: Floats) -> Mask:
        return np.asarray(np.abs(x - self.end) <= self.distances[0])

    def apply(self, x: Floats, y: Floats) -> None:
        """Replace f's values y in place, but keep any that differ by more than noise."""
        near = np.abs(x - self.end) <= self.distances[-1]
        distances = np.abs(x[near] - self.end)
        values = self.polynomial(distances)
        # Both changes from the polynomial to f are gradual, so that they leave no jump.
        excess = np.abs(y[near] - values) / _noise_at(distances, self.distances, self.noises) / 64
        own = np.fmax(np.maximum(excess, 2 * distances / self.distances[-1]) - 1, 0).clip(max=1)
        y[near] = np.where(self.covers(x[near]), values, values + own * (y[near] - values))


def find_patch(f: Function, end: float, other_end: float) -> Patch | None:
    """The patch for this end, or None if f has no finite limit there. f may return NaN."""
    width = abs(other_end - end)

    def sample(distances: Floats) -> tuple[Floats, Floats]:
        x = end + np.copysign(distances, other_end - end)
        return np.abs(x - end), f(x)

    def constant(value: float, reach: float) -> Patch:
        return Patch(end, Chebyshev([value]), np.array([reach]), np.ones(1))

    rungs, was_noisy = [_rung(sample, 0.49 * width)], False
    while (distance := rungs[-1][0] / _STEP) > max(4096 * np.spacing(abs(end)), 1e-300):
        rungs.append(_rung(sample, distance))
        distances, values, noises = np.array(rungs).T
        scale, changes = np.abs(values).max(), np.abs(np.diff(values))
        if np.isnan(scale):
            return None
        if noises[-1] > max(1e-10 * scale, 100 * noises.min()):
            was_noisy = True
            if noises[-1] < 1e-4 * scale and (
                patch := _bridge(sample, end, distances, noises, scale)
            ):
                return patch
        if was_noisy and changes[-1] == 0 and changes[-2:][0] > 1e-9 * scale:
            return None  # Cancellation has taken every digit.
        if distance < 1e-9 * min(width, 1) and changes[-2:].max() <= EPSILON * scale:
            return constant(values[-1] * (abs(values[-1]) > 4 * EPSILON * scale), distance)
    # The floats ran out first. There is a limit if the changes were shrinking geometrically.
    if len(rungs) < 4 or not changes[-1] <= max(0.5 * changes[-3], 64 * EPSILON * scale):
        return None
    return constant(f(np.array([np.nextafter(end, other_end)]))[0], 0)


def _rung(sample: _Sample, distance: float) -> tuple[float, float, float]:
    """The distance, and f's value and noise there."""
    distances, y = sample(distance * (1 + _RUNG_WIDTH * _RUNG))
    if not np.isfinite(y).all():
        return distance, np.nan, np.nan
    value, t = y[y.size // 2], (distances / distance - 1) / _RUNG_WIDTH
    smooth = chebyshev.chebval(t, chebyshev.chebfit(t, y - value, 5))
    return distance, value, np.abs(y - value - smooth).max()


def _noise_at(x: Floats, distances: Floats, noises: Floats) -> Floats:
    return np.exp(np.interp(np.log(x), np.log(distances), np.log(noises)))


def _bridge(
    sample: _Sample, end: float, distances: Floats, noises: Floats, scale: float
) -> Patch | None:
    """The widest polynomial that agrees with f to within its noise, right down the ladder."""
    first = int(np.flatnonzero(noises <= max(noises.min(), 4 * EPSILON * scale))[0])
    noises = np.maximum.accumulate(noises[first:] + EPSILON * scale)[::-1]
    distances = distances[first:][::-1]
    # A rung's few samples may happen to be quiet, so it is allowed a share of the next one's noise.
    noises[1:] = np.maximum(noises[1:], noises[:-1] / _STEP)
    deeper, deeper_y = sample(distances[0] / np.array([2.0, 4, 16]))
    for top in range(distances.size - 1, 0, -1):
        near, y = sample(distances[0] + (distances[top] - distances[0]) * _PATCH_NODES)
        if not np.isfinite(y).all():
            return None
        noise = _noise_at(near, distances, noises)
        for degree in range(0, _MAX_PATCH_DEGREE + 1, 2):
            rough, fitted = (
                Chebyshev.fit(near, y, k, (0, distances[top]), w=noise.min() / noise, full=True)[0]
                for k in (degree, degree + 2)
            )
            if (np.abs(rough(near) - y) < 8 * noise).all():
                if (
                    np.abs(fitted(deeper) - deeper_y)
                    > 30 * noises[0] * (distances[0] / deeper) ** 4
                ).any():
                    return None
                doubt = 2 * abs(fitted(0) - rough(0)) + 4 * noises[top]
                return Patch(end, fitted, distances[: top + 1], noises[: top + 1], doubt)
    return None
