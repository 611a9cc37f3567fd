"""How thickly pieces are needed along the domain."""

from dataclasses import dataclass

import numpy as np

from pypace.fitting._problem import QUICK, Problem
from pypace.fitting._types import Floats, Indices

_MAX_ROUNDS = 12
_MAX_CHILDREN = 8
MANY_BREAKS = 64


@dataclass(frozen=True)
class Density:
    """A coordinate, mass, in which pieces of equal width have about equal errors.

    A piece's mass is its error to the power 1 / order, which adds up along smooth stretches.
    """

    edges: Floats
    masses: Floats
    """The total mass up to each edge."""

    def mass_at(self, x: Floats) -> Floats:
        return np.interp(x, self.edges, self.masses)

    def position_of(self, mass: Floats) -> Floats:
        return np.interp(mass, self.masses, self.edges)


def subdivide(edges: Floats, counts: Indices) -> Floats:
    """Cut each interval between `edges` into its count of equal parts."""
    return np.interp(np.arange(counts.sum() + 1), np.append(0, counts.cumsum()), edges)


def map_level(problem: Problem, level: float) -> Density:
    """The density of pieces that have this error."""
    survey = problem.survey
    cells = 512 + survey.landmarks.size // 8
    if survey.breaks.size <= MANY_BREAKS:
        return map_density(problem, cells, survey.breaks, level)
    # The breaks take most of the pieces, so cells must straddle them to show what they cost.
    between = np.union1d(survey.ends, survey.breaks[:-1] / 2 + survey.breaks[1:] / 2)
    found = map_density(problem, 8 * between.size, survey.ends, level, cuts=between)
    # No cell around a jump is narrow enough, yet a jump costs only one piece.
    masses = np.diff(found.masses)
    straddling = np.diff(np.searchsorted(survey.breaks, found.edges, side="right")) == 1
    masses[straddling] = masses[straddling].clip(max=1.5 * level ** (1 / problem.order))
    return Density(found.edges, np.append(0, masses.cumsum()))


def map_density(
    problem: Problem, cells: int, anchors: Floats, level: float = 0.0, cuts: Floats | None = None
) -> Density:
    """Split the domain, at `anchors` too, into about `cells` cells or down to `level`.

    Cells are cut evenly among the `cuts`, which by default are the landmarks.
    """
    landmarks = problem.survey.landmarks if cuts is None else cuts
    ranks = np.arange(landmarks.size, dtype=np.float64)
    edges = np.union1d(np.interp(np.linspace(0, ranks[-1], 9), ranks, landmarks), anchors)
    errors = np.empty(edges.size - 1)
    stale = np.ones(errors.size, dtype=bool)
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        errors[stale] = problem.solve(edges[:-1][stale], edges[1:][stale], QUICK).errors
        masses = errors ** (1 / problem.order)
        share = max(masses.sum() / cells, level ** (1 / problem.order), 1e-300)
        stale = (masses > 1.5 * share) & (errors > problem.noise / 8)
        if not (rounds_left and stale.any()):
            break
        counts = np.where(stale, np.minimum(np.ceil(masses / share), _MAX_CHILDREN), 1).astype(int)
        # Cutting by landmarks closes in on a narrow feature much faster than cutting evenly.
        finer = np.interp(subdivide(np.interp(edges, landmarks, ranks), counts), ranks, landmarks)
        finer[np.append(0, counts.cumsum())] = edges
        edges = np.maximum.accumulate(finer)
        errors, stale = errors.repeat(counts), stale.repeat(counts)
    floor = 1e-6 * (masses.mean() or 1e-300)  # This keeps the map invertible.
    return Density(edges, np.append(0, np.cumsum(masses + floor)))
