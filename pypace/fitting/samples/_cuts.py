"""The points of independent pieces: the best in least squares, and a start for all others."""

from itertools import pairwise

import numpy as np

from pypace.fitting._types import Floats, Indices
from pypace.fitting.partition.dynamic import cell_factors, cheapest_cuts, run_costs
from pypace.fitting.samples._samples import Samples

_BLOCK = 32  # The points of this many pieces are found together.
_CELLS_PER_PIECE = 6
_MIN_CELLS = 96
_LONGEST = 64  # A piece spans at most this many cells.
_MAX_DEGREE = 8  # Higher powers of x are too ill-conditioned.
_WAYS = np.array([-64, -27, -9, -3, -1, 0, 1, 3, 9, 27, 64])  # A cut may move by this many samples.


def _costs(samples: Samples, starts: Indices, degree: int, longest: int) -> Floats:
    """The sum of squares of each run of cells, as `cheapest_cuts` takes them."""
    part = samples[starts[0] : starts[-1]]
    x, starts = (part.x - part.x[0]) / (np.ptp(part.x) or 1), starts - starts[0]
    degree, longest = min(degree, _MAX_DEGREE), min(longest, starts.size - 1)
    factors = (cell_factors(x, y, part.weights, starts, degree) for y in part.y)
    return np.asarray(sum(run_costs(each, x[starts[:-1]], longest) for each in factors))


def least_residual(samples: Samples, pieces: int, degree: int, squares: bool) -> float:
    """A lower bound on the root mean square, or else the largest, of any table's residuals.

    The samples, of one column, are cut into short blocks. All but `pieces` - 1 of them lie within
    one piece, and there no polynomial beats the block's own least-squares fit.
    """
    length = 2 * (degree + 1)
    starts = np.arange(0, samples.size + 1, length)
    if degree > _MAX_DEGREE or starts.size <= pieces:
        return 0.0
    part = samples[: starts[-1]]
    offsets = part.x.reshape(-1, length) - part.x[::length, None]
    unit = offsets / np.where(offsets[:, -1:] > 0, offsets[:, -1:], 1)
    factors = cell_factors(unit.ravel(), part.y[0], part.weights, starts, degree)
    sums = np.sort(factors[:, -1, -1] ** 2)[: starts.size - pieces]
    return float(np.sqrt(sums.sum() / samples.size if squares else sums[-1] / length))


def even_cells(samples: Samples, cells: int, degree: int) -> Indices:
    """The starts of about `cells` cells with similar errors, from halving the worst ones."""
    starts = np.unique(np.linspace(0, samples.size, cells // 4 + 2).astype(np.intp))
    while (missing := min(cells, samples.size) + 1 - starts.size) > 0:
        counts = np.diff(starts)
        worst = np.lexsort((counts, _costs(samples, starts, degree, 1)[:, 0], counts > 1))
        worst = worst[-min(missing, 1 + starts.size // 4) :]
        starts = np.union1d(starts, starts[worst] + counts[worst] // 2)
    return starts


def best_cuts(samples: Samples, pieces: int, degree: int) -> Indices:
    """The indices at which at most `pieces` pieces start, and the last one ends."""
    starts = even_cells(samples, max(_CELLS_PER_PIECE * pieces, _MIN_CELLS), degree)
    cuts = starts[np.unique(np.linspace(0, starts.size - 1, pieces + 1).astype(np.intp))]
    return _among(samples, cuts, starts, degree, _LONGEST, 0)


def moved_cuts(samples: Samples, cuts: Indices, degree: int, rounds: int) -> Indices:
    """Better cuts, from among the samples near the given ones."""
    for turn in range(rounds):
        near = np.unique((cuts[:, None] + _WAYS).clip(0, samples.size))
        cuts, before = _among(samples, cuts, near, degree, 2 * _WAYS.size, turn + 1), cuts
        if np.array_equal(cuts, before):
            break
    return cuts


def _among(
    samples: Samples, cuts: Indices, allowed: Indices, degree: int, longest: int, turn: int
) -> Indices:
    """Replaces `cuts` by the best of the `allowed` ones, a block at a time.

    The cuts between blocks stay, so odd turns shift the blocks by half.
    """
    pieces, found = cuts.size - 1, [cuts[:1]]
    first = _BLOCK // 2 if turn % 2 and pieces > _BLOCK else _BLOCK
    for low, high in pairwise([0, *range(first, pieces, _BLOCK), pieces]):
        starts = allowed[(cuts[low] <= allowed) & (allowed <= cuts[high])]
        present = np.diff(np.searchsorted(starts, cuts[low : high + 1])).max()
        costs = _costs(samples, starts, degree, max(longest if high - low > 4 else 999, present))
        ends = starts.take(np.add.outer(*map(np.arange, costs.shape)) + 1, mode="clip")
        # These runs have too few samples to decide a piece.
        costs[ends - starts[:-1, None] <= degree] = np.inf
        found.append(starts[cheapest_cuts(costs, high - low)[1:]])
    return np.concatenate(found)
