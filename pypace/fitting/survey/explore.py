"""A first look at f: where it has detail, where it breaks, and whether it can be fitted.

Panels that their polynomial does not resolve are split, worst first, until they are a few floats
wide. Together the polynomials stand in for f in the search. They are checked against a dense scan
of f, and split again wherever a feature has slipped between their nodes.
"""

import math
from dataclasses import dataclass

import numpy as np

from pypace._spec.subnormals import LEAST_DOUBLE
from pypace.fitting._types import LEAST_NORMAL, Floats, Function, Indices, Mask
from pypace.fitting.survey.breaks import find_breaks, refuse_zero
from pypace.fitting.survey.panels import (
    FINEST_FLOATS,
    NODES,
    Panels,
    interpolate,
    join,
    stand_in,
)

_SCAN = (1 << 17) + 1
_SCAN_PER_OCTAVE = 768
_FIRST_PANELS = 256
_OVERLAP = 0.03
"""How far a panel looks past its edges, in widths, so that it sees a kink on an edge."""
_SPLITS_PER_ROUND = 4096
_MAX_CROWDED = 100_000
"""The number of unresolved panels in dense clusters beyond which f counts as noise."""
_MAX_PANELS = 1 << 21
_MAX_CHECKS = 12
_FAINT = 1e-4  # Only a residual below this share of |f| can be noise.
_SLIVER = 2.0**-20  # A straight panel below this share of the domain is not worth keeping.


@dataclass(frozen=True)
class Survey:
    """What is known of f on [low, high]. The last three errors are relative if the fit's is."""

    low: float
    high: float
    function: Function
    """A quick copy of f, for the search."""
    truth: Function
    """The function for results: f itself, unless its calls are limited."""
    landmarks: Floats
    """Sorted points from one end of the domain to the other, dense where f has detail."""
    breaks: Floats
    """Sorted jumps and kinks, each as the first x of its right side."""
    largest: float
    """The largest |f|."""
    noise: float
    """The roughness that splitting did not remove."""
    blur: float
    """How far `function` may be from `truth`."""
    doubt: float = 0.0
    """How far `truth` may be from f, with limited calls or near a limit."""

    @property
    def ends(self) -> Floats:
        return np.array([self.low, self.high])


def scan_points(low: float, high: float, count: int, per_octave: int = _SCAN_PER_OCTAVE) -> Floats:
    """`count` even points and, near zero where those are coarser, points on a logarithmic scale."""
    parts = [np.linspace(low, high, count)]
    for sign, near, far in ((1, low, high), (-1, -high, -low)):
        far = min(far, (high - low) / count * 2 * per_octave)
        stretches = [(near, far, per_octave)]
        if near <= 0:  # The octaves never end towards zero, so the deeper ones get fewer points.
            middle = min(far, 1) * 2.0**-14
            stretches = [(middle * 2.0**-32, middle, per_octave // 8), (middle, far, per_octave)]
        for start, stop, density in stretches:
            if 0 < start < stop:
                first, last = math.log2(start), math.log2(stop)
                powers = np.linspace(first, last, min(int((last - first) * density), 4 * count) + 1)
                parts.append(sign * np.exp2(powers).clip(start, stop))
    return np.concatenate(parts)


class Explorer:
    """Surveys an f that may be called freely. Detail below `tol` may be taken for noise."""

    children = 8  # A panel is split into this many.
    steepest = 1 / 16  # In a relative fit, |f| may fall to this share of its size within a panel.

    def __init__(self, f: Function, low: float, high: float, relative: bool, tol: float) -> None:
        self.f, self.low, self.high, self.relative, self.tol = f, low, high, relative, tol
        self._crowded, self._scale, self.largest_miss = 0, 0.0, 0.0
        edges = self.first_edges()
        self._edges, self.panels = [edges], self._interpolate(edges[:0], edges[:0])
        self._rough = np.zeros(0, dtype=bool)  # This marks the panels that were left unresolved.
        self._refine(edges[:-1], edges[1:])

    def survey(self, checks: Floats | None) -> Survey:
        """The survey, once the panels agree with f at the `checks`. With None, f is its own copy.

        Raises ValueError at a pole, and at a zero if the error is relative.
        """
        copy = self.f if checks is None else self._checked_copy(checks)
        panels, edges = self.panels, np.unique(np.concatenate(self._edges))
        breaks = find_breaks(self.f, edges, self.relative)
        marks = [panels.low, panels.high, breaks, np.nextafter(breaks, -np.inf), edges[[0, -1]]]
        landmarks = np.unique(np.concatenate(marks))
        if self.relative:
            refuse_zero(copy, landmarks)
        residuals = panels.residual * (1 if self.relative else panels.size)
        noise = float(residuals[self._rough].max(initial=0))
        largest = float(panels.size.max(initial=0, where=panels.size > LEAST_DOUBLE))
        return Survey(
            self.low,
            self.high,
            copy,
            self.f,
            landmarks,
            breaks,
            largest,
            noise,
            max(noise, self.largest_miss),
        )

    # What follows is the policy, which `ThriftyExplorer` replaces.

    def scan(self) -> Floats:
        """The points of the first check."""
        return np.append(scan_points(self.low, self.high, _SCAN), self._edges[0])

    def first_edges(self) -> Floats:
        """Even panels, and on a wide domain more around zero, where features tend to be."""
        low, high = self.low, self.high
        powers = 2.0 ** np.arange(-2, min(64, math.log2((high - low) / _FIRST_PANELS or 1)))
        extra = np.concatenate([powers, -powers, [0.0]])
        edges = np.union1d(
            np.linspace(low, high, _FIRST_PANELS + 1), extra[(low < extra) & (extra < high)]
        )
        self._scale = 0.0 if self.relative else float(np.median(np.abs(self.f(edges))))
        return edges

    def node_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        reach = (high - low) * _OVERLAP
        return np.maximum(low - reach, self.low), np.minimum(high + reach, self.high)

    def roughness(self, panels: Panels) -> Floats:
        """How badly each panel needs splitting, or 0 if it is resolved."""
        return np.where(panels.residual > panels.rounding, panels.residual, 0)

    def to_split(self, roughness: Floats) -> Indices:
        """The panels to split next. There are none once the budget is spent."""
        return np.argsort(-roughness)[: _SPLITS_PER_ROUND * (self._crowded < _MAX_CROWDED)]

    def geometric_start(self, near: Floats, far: Floats) -> Floats:
        """For panels from |x| = `near` to `far`, where a geometric split starts, or 0 for none."""
        return np.where(near > 0, near * (far > 4 * near), np.maximum(far * 2.0**-64, LEAST_DOUBLE))

    def is_noise(self, parents: Panels, roughness: Floats, by_child: Floats) -> Mask:
        """Which panels have a faint roughness that is all over them, and no less in their parts."""
        noisy: Mask = (roughness < _FAINT) & (np.sort(by_child, axis=1)[:, 2] > roughness / 16)
        if noisy.any():  # Many small kinks look like noise, but between two of them f is smooth.
            suspects = parents.take(noisy)
            width = (suspects.high - suspects.low)[:, None]
            starts = suspects.low[:, None] + width * [0.23, 0.51, 0.82]
            parts = self._interpolate(starts.ravel(), (starts + width / 256).ravel())
            # A staircase is smooth there too, but is mostly f's rounding. Only big steps count.
            steps = suspects.residual * (1 if self.relative else suspects.size)
            wanted = ((suspects.residual > 1e-6) & (steps > self.tol / 16) & (self.tol > 0)).repeat(
                3
            )
            sloping = np.abs(parts.coeffs[:, 1]) > 1e3 * parts.rounding
            smooth = (self.roughness(parts) == 0) & (sloping | wanted)
            noisy[noisy] = ~smooth.reshape(-1, 3).any(axis=1)
        return noisy

    def is_worth_keeping(self, panels: Panels) -> Mask:
        """The copy calls f itself in the gaps that the others leave."""
        return ~panels.straight | (panels.half > _SLIVER * (self.high - self.low)) | self.relative

    def is_trusted(self, panels: Panels) -> Mask:
        return (panels.floats > 2**26) & (panels.residual < _FAINT)

    def allowed_miss(self, panels: Panels) -> Floats:
        """How far f may be from each panel's polynomial without that being news."""
        return 32 * (panels.residual + panels.rounding) * panels.size

    # What follows is the mechanism.

    def _interpolate(self, low: Floats, high: Floats) -> Panels:
        start, stop = self.node_range(low, high)
        panels = interpolate(self.f, low, high, start, stop, self._scale)
        if self.relative and not panels.least.all():
            at = panels.least.argmin()
            refuse_zero(self.f, np.interp(NODES, [-1, 1], [start[at], stop[at]]))
        return panels

    def _urgency(self, panels: Panels) -> Floats:
        urgency = self.roughness(panels)
        if self.relative:  # Close in on a zero that f only touches.
            urgency[(panels.least < self.steepest) & (panels.size > LEAST_NORMAL)] = 1
        return np.asarray(urgency * (panels.floats > FINEST_FLOATS))

    def _refine(self, low: Floats, high: Floats) -> None:
        """Add these panels, split as far as they need and the budgets allow."""
        done, rough = [self.panels], [self._rough]
        waiting = self._interpolate(low, high)
        urgency = self._urgency(waiting)
        while sum(map(len, rough)) < _MAX_PANELS:
            chosen = self.to_split(urgency)
            chosen = chosen[urgency[chosen] > 0]
            if not chosen.size:
                break
            parents = waiting.take(chosen)
            edges, geometric = self._split(parents.low, parents.high)
            self._edges.append(edges[:, 1:-1].ravel())
            children = self._interpolate(edges[:, :-1].ravel(), edges[:, 1:].ravel())
            new = self._urgency(children).reshape(len(edges), -1)
            noisy = self.is_noise(parents, np.where(geometric, 1, urgency[chosen]), new)
            unresolved = np.count_nonzero(new, axis=1)
            self._crowded += int(unresolved[(unresolved >= 6) & ~noisy].sum())

            noisy = noisy.repeat(self.children)
            going = (new.ravel() > 0) & ~noisy
            kept = (
                ~going & (noisy | self.is_worth_keeping(children)) & (children.low < children.high)
            )
            done.append(children.take(kept))
            rough.append(noisy[kept])
            others = np.delete(np.arange(urgency.size), chosen)
            waiting = join([waiting.take(others), children.take(going)])
            urgency = np.append(urgency[others], new.ravel()[going])
        panels = join([*done, waiting])
        order = np.argsort(panels.low)
        self.panels, self._rough = panels.take(order), np.concatenate([*rough, urgency > 0])[order]

    def _split(self, low: Floats, high: Floats) -> tuple[Floats, Mask]:
        """Each panel's children's edges, and which are geometric because it spans many octaves."""
        fractions = np.linspace(0, 1, self.children + 1)
        edges = low[:, None] + (high - low)[:, None] * fractions
        near, far = np.sort(np.abs([low, high]), axis=0)
        near = self.geometric_start(near, far)
        steep = (near > 0) & ((low >= 0) | (high <= 0))
        geometric = np.exp(
            np.log(near)[:, None] + (np.log(far) - np.log(near))[:, None] * fractions
        )
        edges[steep] = np.where((high > 0)[:, None], geometric, -geometric[:, ::-1])[steep]
        edges[:, 0], edges[:, -1] = low, high
        return np.clip(edges, low[:, None], high[:, None]), steep

    def _checked_copy(self, x: Floats) -> Function:
        """The panels as one function, split wherever it missed f at x."""
        y = self.f(x)
        for checks_left in reversed(range(_MAX_CHECKS)):
            panels, allowed = self.panels, self.allowed_miss(self.panels)
            copy = stand_in(self.f, panels.take(self.is_trusted(panels)))
            misses = copy(x)
            np.abs(np.subtract(misses, y, out=misses), out=misses)
            missed = np.flatnonzero(misses > allowed.min())
            owners = np.searchsorted(panels.low, x[missed], side="right") - 1
            order = np.argsort(-misses[missed])
            order = order[(misses[missed] > allowed[owners])[order]]
            owners, first = np.unique(owners[order], return_index=True)
            worst = x[missed[order[first]]]
            chosen = self.to_split(misses[missed[order[first]]])
            if not (checks_left and chosen.size):
                break
            # Cut each such panel around its worst miss, and look on the other side of that too.
            worst, bad = worst[chosen], panels.take(owners[chosen])
            others = np.delete(np.arange(panels.low.size), owners[chosen])
            self.panels, self._rough = panels.take(others), self._rough[others]
            reach = (bad.high - bad.low) / (4 * self.children**2)
            edges = np.array([bad.low, worst - reach, worst, worst + reach, bad.high]).clip(
                bad.low, bad.high
            )
            self._edges.append(edges.ravel())
            before = np.nextafter(worst, self.low)
            x, y = np.append(x, before), np.append(y, self.f(before))
            full = edges[:-1] < edges[1:]
            self._refine(edges[:-1][full], edges[1:][full])
        if self.relative:
            misses /= np.abs(y).clip(LEAST_NORMAL)
        self.largest_miss = float(misses.max(initial=0))
        return copy
