"""Move all points at once until the pieces' errors are equal.

No piece's error falls when it grows, so the least error in any partition is a lower bound for
every partition with as many pieces: equal errors prove a partition optimal.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pypace.fitting._types import Floats, Indices, Mask
from pypace.fitting.partition.density import Density, subdivide

BALANCED = 1.003
"""The ratio of the largest error to the least at which pieces count as balanced."""

_MAX_STEPS = 60
_MIN_STEPS = 4
_PIECE_STEPS = 60 * 512  # With many pieces, the first few steps gain nearly everything.
_PATIENCE = 7  # The search stops after about this many steps without gain.
_ALLOTTING_STEPS = 4


@dataclass(frozen=True)
class Partition:
    points: Floats
    errors: Floats

    @property
    def error(self) -> float:
        return float(self.errors.max())


def balance(
    piece_errors: Callable[[Floats], Floats],
    density: Density,
    order: float,
    pieces: int,
    anchors: Floats,
    exact: Mask,
    enough: float,
) -> Partition:
    """Equalise `piece_errors(points)` between fixed `anchors`, which include the domain's ends.

    A stretch between anchors that is `exact` gets one piece. An error of `enough` ends the search.
    """
    anchor_masses = density.mass_at(anchors)
    counts = _allot(np.diff(anchor_masses), exact, pieces)
    masses = subdivide(anchor_masses, counts)
    gains, last_excess = np.ones(pieces), np.zeros(pieces)
    best, stalled = None, 0
    for step in range(min(_MAX_STEPS, max(_MIN_STEPS, _PIECE_STEPS // pieces))):
        starts = np.append(0, counts.cumsum())
        points = density.position_of(masses)
        points[starts] = anchors
        trial = Partition(points, piece_errors(points))
        stalled = 0 if best is None or trial.error < best.error * 0.9995 else stalled + 1
        if best is None or trial.error < best.error:
            best = trial
        nearly_even = best.error < 1.05 * np.median(best.errors)
        if best.error <= enough or stalled > _PATIENCE * (3 if nearly_even else 1):
            break

        shares = (trial.errors / trial.error + 1e-30) ** (1 / order)
        totals = np.add.reduceat(shares, starts[:-1])
        new_counts = _allot(totals, exact, pieces) if step < _ALLOTTING_STEPS else counts
        worst = np.searchsorted(starts, trial.errors.argmax(), side="right")
        least = trial.errors[starts[worst - 1] : starts[worst]].min()
        if trial.error <= least * BALANCED and np.array_equal(counts, new_counts):
            break

        # Around an inflection, a piece's error stays flat while one end moves by a tenth of its
        # width. So a piece that does not respond takes ever larger steps.
        excess = np.log(shares / (totals / counts).repeat(counts))
        kept = excess / np.where(last_excess == 0, np.inf, last_excess)
        gains = np.where(kept > 0.7, gains * 2, np.where(kept < -0.5, gains / 4, gains))
        gains = np.where(kept < 0.3, np.minimum(gains, 1), gains).clip(0.25, 64)
        boost = np.clip((gains - 1) * excess, -0.03, 0.03)
        cumulative = np.append(0, np.cumsum(shares * np.exp(boost) + 1e-9))
        masses = np.interp(subdivide(cumulative[starts], new_counts), cumulative, masses)
        counts, last_excess = new_counts, excess
    assert best is not None
    return best


def _allot(masses: Floats, exact: Mask, pieces: int) -> Indices:
    """Share out the pieces so that the largest mass in any one is least."""
    masses = np.where(exact, 0, masses + 1e-300)
    counts: Indices = np.maximum(np.ceil(masses / masses.sum() * (pieces - masses.size)), 1).astype(
        int
    )
    for _ in range(pieces - counts.sum()):
        counts[np.argmax(masses / counts)] += 1
    return counts
