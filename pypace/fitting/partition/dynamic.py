"""The partition with the least sum of squared errors, by dynamic programming.

Weighted points are grouped into cells, and a piece is a run of cells. Sums of powers would cancel,
so each cell is held as the triangular factor of its least-squares problem, and runs merge these.
"""

import numpy as np
from scipy import special

from pypace.fitting._remez import triangular_factor
from pypace.fitting._types import Floats, Indices

_ROWS_AT_A_TIME = 128


def cell_factors(x: Floats, y: Floats, weights: Floats, starts: Indices, degree: int) -> Floats:
    """The QR factor (K, D+2, D+2) of each cell's weighted [1, d, ..., d^D, y].

    Cell k is `x[starts[k]:starts[k+1]]`, which is not empty, and d is x less the cell's first x.
    """
    counts, size = np.diff(starts), degree + 2
    rows = np.vander(x - x[starts[:-1]].repeat(counts), size, increasing=True)
    rows[:, -1] = y
    rows *= np.sqrt(weights)[:, None]
    while True:  # Factor blocks of each cell's rows, and then blocks of their factors.
        height = max(min(counts.max(), _ROWS_AT_A_TIME), 2 * size)
        blocks = -(-counts // height)
        padding = blocks * height - counts
        padded = np.zeros((blocks.sum() * height, size))
        padded[np.arange(len(rows)) + (padding.cumsum() - padding).repeat(counts)] = rows
        factors = triangular_factor(padded.reshape(-1, height, size))
        if len(factors) == counts.size:
            return factors
        rows, counts = factors.reshape(-1, size), blocks * size


def run_costs(factors: Floats, firsts: Floats, longest: int) -> Floats:
    """At [i, s], the least sum of w e^2 of one polynomial over the cells i to i + s.

    `firsts` holds each cell's first x. The result is (K, longest), and infinite past the last cell.
    """
    cells, size, _ = factors.shape
    k = np.arange(size - 1)
    binomials, exponents = special.comb(k, k[:, None]), (k - k[:, None]).clip(0)
    costs, runs = np.full((cells, longest), np.inf), factors
    costs[:, 0] = factors[:, -1, -1] ** 2
    for span in range(1, min(longest, cells)):
        # Write the next cell in powers of the distance from the run's first x.
        shifts = np.vander(firsts[span:] - firsts[:-span], size - 1, increasing=True)
        both = np.concatenate([runs[:-1], factors[span:]], axis=1)
        both[:, size:, :-1] = both[:, size:, :-1] @ (binomials * shifts[:, exponents])
        runs = triangular_factor(both)
        costs[:-span, span] = runs[:, -1, -1] ** 2
    return costs


def cheapest_cuts(costs: Floats, pieces: int) -> Indices:
    """The cell indices, from 0 to K, that make at most `pieces` runs with the least total cost."""
    cells, longest = costs.shape
    # This holds the cost from each cell to the end.
    rest = np.append(np.full(cells, np.inf), np.zeros(longest))
    choices = []
    for _ in range(pieces):
        totals = costs + np.lib.stride_tricks.sliding_window_view(rest[1:], longest)
        choices.append(totals.argmin(axis=1))
        rest[:cells] = totals.min(axis=1)
    cuts = [0]
    while cuts[-1] < cells and choices:
        cuts.append(cuts[-1] + 1 + choices.pop()[cuts[-1]])
    return np.array([*cuts[:-1], cells])
