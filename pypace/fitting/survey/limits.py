"""What f tends to at an end of the domain where it is NaN, as sin(x) / x is at 0.

f is sampled on a ladder of ever smaller distances from that end. Either its values settle, or
cancellation makes them ever noisier, and a polynomial from further out must stand in for them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from pypace.fitting._types import EPSILON, Floats, Function

_STEP = 4  # the ratio between the distances of two rungs
_RUNG = 1 + 0.005 * chebyshev.chebpts2(9)  # so close together that only noise is not a quintic
_PATCH_NODES = chebyshev.chebpts1(28) / 2 + 0.5
_MAX_PATCH_DEGREE = 16


@dataclass(frozen=True)
class Patch:
    """A polynomial in the distance from an end, which replaces f within `reach` of it."""

    end: float
    reach: float
    polynomial: Chebyshev

    def share(self, x: Floats) -> Floats:
        """How much of the value is the polynomial's. It fades out, so as to leave no jump."""
        fading = np.nan_to_num(2 - np.abs(x - self.end) / self.reach, nan=1.0).clip(0, 1)
        return np.asarray(fading * fading * (3 - 2 * fading))


def find_patch(f: Function, end: float, other_end: float) -> Patch | None:
    """The patch for this end, or None if f has no finite limit there. f may return NaN."""
    width = abs(other_end - end)

    def sample(distances: Floats) -> tuple[Floats, Floats]:
        x = end + np.copysign(distances, other_end - end)
        return np.abs(x - end), f(x)

    def rung(distance: float) -> tuple[float, float]:
        """f's value at this distance, and its noise."""
        distances, y = sample(distance * _RUNG)
        if not np.isfinite(y).all():
            return np.nan, np.nan
        t = (distances / distance - 1) / 0.005
        return y[4], np.abs(chebyshev.chebval(t, chebyshev.chebfit(t, y - y[4], 5)) + (y[4] - y)).max()

    rungs, was_noisy = [(width / 2, *rung(width / 2))], False
    while (distance := rungs[-1][0] / _STEP) > max(4096 * np.spacing(abs(end)), 1e-300):
        rungs.append((distance, *rung(distance)))
        distances, values, noises = np.array(rungs).T
        scale, changes = np.abs(values).max(), np.abs(np.diff(values))
        if np.isnan(scale):
            return None
        if noises[-1] > max(1e-10 * scale, 100 * noises.min()):
            was_noisy = True
            if noises[-1] < 1e-4 * scale and (patch := _bridge(sample, end, distances, noises, scale)):
                return patch
        if was_noisy and changes[-1] == 0 and changes[-2:][0] > 1e-9 * scale:
            return None  # cancellation has taken every digit
        if distance < 1e-9 * min(width, 1) and changes[-2:].max() <= EPSILON * scale:
            limit = values[-1] * (abs(values[-1]) > 4 * EPSILON * scale)
            return Patch(end, distance / 2, Chebyshev([limit]))
    # The floats ran out first. The limit exists if the changes shrink geometrically.
    if len(rungs) < 4 or not changes[-1] <= 0.8 * changes[-2] <= 0.64 * changes[-3]:
        return Patch(end, 0, Chebyshev([values[-1]])) if len(rungs) >= 4 and changes[-1] <= 64 * EPSILON * scale else None
    return Patch(end, 0, Chebyshev(f(np.array([np.nextafter(end, other_end)]))))


def _bridge(
    sample: Callable[[Floats], tuple[Floats, Floats]], end: float, distances: Floats, noises: Floats, scale: float
) -> Patch | None:
    """The widest polynomial that agrees with f to within its noise, down to the last rung and on."""
    first = int(np.flatnonzero(noises <= max(noises.min(), EPSILON * scale))[0])
    envelope = np.log(np.maximum.accumulate(noises[first:]) + EPSILON * scale)
    deeper, deeper_y = sample(distances[-1] / np.array([2.0, 4, 16]))
    for reach in distances[first:-1]:
        near, y = sample(distances[-1] + (reach - distances[-1]) * _PATCH_NODES)
        if not np.isfinite(y).all():
            return None
        # Each distance is allowed the noise of the next rung down.
        noise = np.exp(np.interp(-np.log(near / 2), -np.log(distances[first:]), envelope))
        for degree in range(0, _MAX_PATCH_DEGREE + 1, 2):
            fitted = Chebyshev.fit(near, y, degree, (0, reach), w=noise.min() / noise, full=True)[0]
            if (np.abs(fitted(near) - y) < 8 * noise).all():
                allowed = 30 * noise.max() * (distances[-1] / deeper) ** 4
                if (np.abs(fitted(deeper) - deeper_y) > allowed).any():
                    return None
                return Patch(end, reach / 2, fitted)
    return None
