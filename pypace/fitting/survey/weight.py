"""The user's weight, sampled once on a mesh that closes in on its spikes and steps."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pypace.fitting._types import Floats, Indices
from pypace.fitting.survey.explore import scan_points
from pypace.fitting.survey.sampler import Sampler
from pypace.fitting.survey.source import Source

_SCAN = 1 << 15
_ROUNDS = 4
_SPLITS_PER_ROUND = 2048
_PARTS = np.arange(1, 8) / 8
_LANDMARKS = 256
_FLOOR = 1e-30
"""The least weight, as a share of the largest, so that a piece without any still follows f."""


@dataclass(frozen=True)
class Weight:
    """A weight that is linear between the points of a mesh, and 1 at its largest."""

    x: Floats
    values: Floats
    _floored: dict[float, "Weight"] = field(default_factory=dict, init=False)

    @cached_property
    def _sums(self) -> tuple[Floats, Floats]:
        """The integrals from each end, which keep the digits of a light tail on either side."""
        cells = np.diff(self.x) * (self.values[:-1] + self.values[1:]) / 2
        return np.append(0, cells.cumsum()), np.append(cells[::-1].cumsum()[::-1], 0)

    @cached_property
    def _peaks(self) -> tuple[Floats, Indices]:
        """Heights, and at [k, i] the index of the highest among the 2^k points from i on."""
        steps = np.abs(np.diff(self.values, prepend=1)) + np.abs(np.diff(self.values, append=1))
        heights = self.values * (1 + 1e-9 * steps)  # The edges of a plateau count most.
        levels = [np.arange(heights.size)]
        while (span := 2 ** (len(levels) - 1)) < heights.size:
            left, right = levels[-1], np.append(levels[-1][span:], levels[-1][-span:])
            levels.append(np.where(heights[left] >= heights[right], left, right))
        return heights, np.array(levels)

    def __call__(self, x: Floats) -> Floats:
        return np.interp(x, self.x, self.values)

    def masses(self, edges: Floats) -> Floats:
        """The integral between each two neighbours along the last axis."""
        edges = edges.clip(self.x[0], self.x[-1])
        cell = np.searchsorted(self.x[1:-1], edges, side="right")
        part = (edges - self.x[cell]) * (self.values[cell] + self(edges)) / 2
        left, right = (sums[cell] for sums in self._sums)
        whole = np.where((left < right)[..., 1:], np.diff(left), -np.diff(right))
        return np.asarray(np.maximum(whole + np.diff(part), _FLOOR * np.diff(edges)))

    def peaks_between(self, x: Floats) -> Floats:
        """Where the weight is greatest between each two neighbours along the last axis."""
        heights, levels = self._peaks
        index = np.searchsorted(self.x, x).clip(max=self.x.size - 1)
        first, count = index[..., :-1], np.diff(index).clip(1)
        level = np.frexp(count)[1] - 1
        left, right = levels[level, first], levels[level, first + count - 2**level]
        peaks = self.x[np.where(heights[left] >= heights[right], left, right)]
        inside = (x[..., :-1] < peaks) & (peaks < x[..., 1:])
        return np.where(inside, peaks, x[..., :-1] + np.diff(x) / 2)

    def support(self) -> Floats:
        """The first and last x at which the weight is not zero."""
        return self.x[np.flatnonzero(self.values > _FLOOR)[[0, -1]]]

    def landmarks(self) -> Floats:
        """Points that are dense where the weight is heavy, and where it changes."""
        found = []
        for amounts in (np.diff(self.x) * np.sqrt(self.values[1:]), np.abs(np.diff(self.values))):
            sums = np.append(0, amounts.cumsum())
            found.append(np.searchsorted(sums, np.linspace(0, sums[-1], _LANDMARKS)[1:-1]))
        return np.unique(self.x[np.hstack([*found, self.values.argmax()])])

    def root(self) -> "Weight":
        return Weight(self.x, np.sqrt(self.values))

    def floored(self, least: float) -> "Weight":
        if least not in self._floored:
            self._floored[least] = Weight(self.x, np.maximum(self.values, least))
        return self._floored[least]


def sample_weight(source: Source) -> Weight:
    """Raises ValueError if the weight is negative or not finite somewhere, or zero everywhere."""
    if source.value_shape:
        raise ValueError(f"weight must give one number for each x, not {source.value_shape}")
    weight = Sampler(source)
    x = np.unique(scan_points(source.low, source.high, _SCAN, per_octave=256))
    values = checked_weights(weight, x)
    if not values.any():
        raise ValueError(f"weight is zero everywhere on ({source.low}, {source.high})")
    for _ in range(_ROUNDS):
        doubts = np.abs(np.diff(values / values.max(), 2)) * (x[2:] - x[:-2])
        worst = np.argpartition(-doubts, min(_SPLITS_PER_ROUND, doubts.size) - 1)[
            :_SPLITS_PER_ROUND
        ]
        worst = worst[doubts[worst] > 1e-9 * (np.diff(x) @ values[1:]) / values.max()]
        if not worst.size:
            break
        cell = np.union1d(worst, worst + 1)
        new = (x[cell, None] + (x[cell + 1] - x[cell])[:, None] * _PARTS).ravel()
        places = cell.repeat(_PARTS.size) + 1
        x, values = (
            np.insert(x, places, new),
            np.insert(values, places, checked_weights(weight, new)),
        )
    return Weight(x, np.maximum(values / values.max(), _FLOOR))


def checked_weights(weight: Sampler, x: Floats) -> Floats:
    values = weight(x)
    if values.min() < 0:
        at = values.argmin()
        raise ValueError(f"weight is {values[at]} at x = {x[at]}; it must not be negative")
    return values
