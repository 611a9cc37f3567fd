"""A first look at f: where it has detail, where it breaks, and whether it can be fitted.

Panels that their polynomial does not resolve are split, worst first, until they are a few floats
wide. Together the polynomials stand in for f in the search. They are checked against a dense scan
of f, and split again wherever a feature has slipped between their nodes.
"""

import math
from dataclasses import dataclass

import numpy as np

from pypace._spec.subnormals import LEAST_DOUBLE
from pypace.fitting._shape import Pin
from pypace.fitting._types import LEAST_NORMAL, Floats, Function, Mask
from pypace.fitting.survey.breaks import breaks_between, find_breaks, refuse_zero
from pypace.fitting.survey.panels import FINEST_FLOATS, TERMS, Panels, interpolate, join, stand_in
from pypace.fitting.survey.sampler import Sampler

_SCAN = 1 << 17
_SCAN_PER_OCTAVE = 1024  # on a logarithmic scale
_FIRST_PANELS = 256
_OVERLAP = 0.03  # panels look this far past their edges, or a kink on an edge would go unseen
_SPLITS_PER_ROUND = 4096
_MAX_CROWDED = 100_000  # unresolved panels among others that are, beyond which f counts as noise
_MAX_PANELS = 1 << 21
_MAX_CHECKS = 12
_FAINT = 1e-4  # of |f|: only a residual below this can be noise
_SLIVER = 2.0**-20  # of the domain: a straight panel this narrow is not worth keeping
_ERROR_PER_RESIDUAL = 16  # a polynomial's error over its last coefficients, even at a jump


@dataclass(frozen=True)
class Survey:
    """What is known of f on [low, high]."""

    low: float
    high: float
    function: Function  # for the search: a quick copy of f
    truth: Function  # for results: f itself, unless its calls are limited
    landmarks: Floats  # sorted, from one end of the domain to the other, dense where f has detail
    breaks: Floats  # sorted jumps and kinks, each as the first x of its right side
    largest: float  # of |f|
    noise: float  # roughness that splitting did not remove; relative if the error is
    blur: float  # how far `function` may be from `truth`, likewise
    doubt: float  # how far `truth` may be from f, with limited calls or near a limit, likewise

    @property
    def ends(self) -> Floats:
        return np.array([self.low, self.high])


def scan_points(low: float, high: float, count: int, per_octave: int = _SCAN_PER_OCTAVE) -> Floats:
    """`count` even points and, near zero where those are coarser, points on a logarithmic scale."""
    parts = [np.linspace(low, high, count)]
    for sign, near, far in ((1, low, high), (-1, -high, -low)):
        far = min(far, (high - low) / count * 2 * per_octave)
        near = near if near > 0 else min(far, 1) * 2.0**-16
        if 0 < near < far:
            octaves = math.log2(far) - math.log2(near)
            parts.append(
                sign * np.geomspace(near, far, min(int(octaves * per_octave), 4 * count) + 1)
            )
    return np.sort(np.concatenate(parts), kind="stable").clip(low, high)


class Explorer:
    """Surveys f, and does so again when it is shown points that it has overlooked.

    In a relative fit, f's `zeros` are divided out first. With limited calls, it stops once f is
    known to within `enough`.
    """

    def __init__(
        self, sampler: Sampler, relative: bool, zeros: list[Pin], enough: float, known: bool
    ) -> None:
        self._sampler, self._relative, self._zeros, self._enough = sampler, relative, zeros, enough
        self._thrifty, self._known = sampler.max_calls is not None, known
        self._low, self._high = low, high = sampler.low, sampler.high
        self._crowded, self._scale, self._blur = 0, 0.0, 0.0
        if self._thrifty:
            edges = np.linspace(
                low, high, 1 + 2 ** int(math.log2(min(sampler.calls_left // 512 + 1, 256)))
            )
        else:  # a wide domain gets more panels around zero, where features tend to be
            powers = 2.0 ** np.arange(-2, min(64, math.log2((high - low) / _FIRST_PANELS or 1)))
            extra = np.concatenate([powers, -powers, [0.0]])
            edges = np.union1d(
                np.linspace(low, high, _FIRST_PANELS + 1), extra[(low < extra) & (extra < high)]
            )
            self._scale = 0.0 if relative else float(np.median(np.abs(self._f(edges))))
        self._edges, self._panels, self._rough = (
            [edges],
            self._interpolate(edges[:0], edges[:0]),
            edges[:0] > 0,
        )
        self._refine(edges[:-1], edges[1:])

        self._x = self._y = np.zeros(0)
        if self._thrifty:
            count = min(sampler.calls_left // 4, _SCAN)
            self._f(low + (high - low) * (np.arange(count) + 0.382) / max(count, 1))
            self.add_checks(np.array([x for x, y in sampler.known.items() if math.isfinite(y)]))
        elif not known:
            self.add_checks(scan_points(low, high, _SCAN))

    def add_checks(self, x: Floats) -> None:
        """Have the polynomials agree with f at these points too."""
        self._x, self._y = np.append(self._x, x), np.append(self._y, self._f(x))

    def survey(self) -> Survey:
        """Raises ValueError at a pole, and at a zero if the error is relative."""
        copy = self._f if self._known else self._checked_copy()
        panels, edges = self._panels, np.unique(np.concatenate(self._edges))
        breaks = find_breaks(self._f, edges, self._relative)
        if self._thrifty:
            breaks = np.union1d(breaks, breaks_between(panels))
        marks = [panels.low, panels.high, breaks, np.nextafter(breaks, -np.inf), edges[[0, -1]]]
        if self._thrifty:  # its panels are too wide to serve as landmarks by themselves
            marks.append(np.linspace(panels.low, panels.high, 33).ravel())
        landmarks = np.unique(np.concatenate(marks))
        if self._relative:
            refuse_zero(copy, landmarks)

        units = (
            1 / panels.least.clip(1e-300)
            if self._relative and self._thrifty
            else 1
            if self._relative
            else panels.size
        )
        residuals = panels.residual * units * (panels.floats > FINEST_FLOATS)
        noise = 0.0 if self._thrifty else float(residuals[self._rough].max(initial=0))
        doubt = self._thrifty * _ERROR_PER_RESIDUAL * float(residuals.max(initial=0))
        function = self._with_zeros(copy)
        if self._sampler.doubt:
            doubt += self._sampler.doubt / (
                np.abs(copy(edges[[0, -1]])).min() if self._relative else 1
            )
        largest = float(np.abs(function(landmarks)).max() if self._zeros else panels.size.max())
        truth = function if self._thrifty else self._inside(self._sampler)
        return Survey(
            self._low,
            self._high,
            function,
            truth,
            landmarks,
            breaks,
            largest * (largest > LEAST_DOUBLE),
            noise,
            max(noise, self._blur),
            doubt,
        )

    def _inside(self, f: Function) -> Function:
        """f, with any x that rounding has pushed out of the domain pulled back."""
        return lambda x: f(x.clip(self._low, self._high))

    def _zero_parts(self, x: Floats) -> tuple[Floats, Floats]:
        """f's tiny value at the nearest zero, and the product of the distances to them all."""
        distances = x[..., None] - [pin.x for pin in self._zeros]
        values = np.array([pin.y for pin in self._zeros])[np.abs(distances).argmin(axis=-1)]
        return values, np.prod(distances ** [pin.zeros for pin in self._zeros], axis=-1)

    def _f(self, x: Floats) -> Floats:
        if not self._zeros:
            return self._sampler(x)
        for pin in self._zeros:  # the quotient has no value at a zero, so take it from just beside
            step = max(4 * np.spacing(abs(pin.x)), 1e-40 * (self._high - self._low))
            x = np.where(
                np.abs(x - pin.x) < step, pin.x + (step if pin.x < self._high else -step), x
            )
        values, product = self._zero_parts(x)
        return (self._sampler(x) - values) / product

    def _with_zeros(self, quotient: Function) -> Function:
        def function(x: Floats) -> Floats:
            values, product = self._zero_parts(x)
            return values + product * quotient(x)

        return self._inside(function if self._zeros else quotient)

    def _interpolate(self, low: Floats, high: Floats) -> Panels:
        reach = (high - low) * (0 if self._thrifty else _OVERLAP)
        start, stop = np.maximum(low - reach, self._low), np.minimum(high + reach, self._high)
        if self._thrifty:  # a jump belongs to the panel on its right
            stop = np.where(stop < self._high, np.nextafter(stop, start), stop)
        panels = interpolate(self._f, low, high, start, stop, self._scale)
        if self._relative and not panels.least.all():
            at = panels.least.argmin()
            refuse_zero(
                self._f,
                start[at] + (stop[at] - start[at]) * np.sin(np.linspace(0, np.pi / 2, TERMS)) ** 2,
            )
        return panels

    def _roughness(self, panels: Panels) -> Floats:
        """How badly each panel needs splitting, or 0 once there is no more to learn from that."""
        roughness = np.where(panels.residual > panels.rounding, panels.residual, 0)
        if self._thrifty:
            roughness = (
                roughness / panels.least.clip(1e-300) if self._relative else roughness * panels.size
            )
            roughness[roughness * _ERROR_PER_RESIDUAL <= self._enough] = 0
        if self._relative:  # close in on a zero that f only touches
            steep = panels.least < (1e-4 if self._thrifty else 1 / 16)
            roughness[steep & (panels.size > LEAST_NORMAL)] = 1
        return np.asarray(roughness * (panels.floats > FINEST_FLOATS))

    def _refine(self, low: Floats, high: Floats) -> None:
        """Add these panels, split as far as they need and the budgets allow."""
        waiting = self._interpolate(low, high)
        roughness = self._roughness(waiting)
        done, rough = (
            [self._panels, waiting.take(roughness == 0)],
            [self._rough, np.zeros(np.sum(roughness == 0), dtype=bool)],
        )
        waiting, roughness = waiting.take(roughness > 0), roughness[roughness > 0]
        while (
            roughness.size and self._crowded < _MAX_CROWDED and sum(map(len, rough)) < _MAX_PANELS
        ):
            order, count = np.argsort(-roughness), _SPLITS_PER_ROUND
            if self._thrifty:
                count = min(
                    self._sampler.calls_left // (2 * TERMS), np.sum(roughness > roughness.max() / 8)
                )
                if not count:
                    break
            parents, others = waiting.take(order[:count]), order[count:]
            edges, geometric = self._split(parents.low, parents.high)
            self._edges.append(edges[:, 1:-1].ravel())
            children = self._interpolate(edges[:, :-1].ravel(), edges[:, 1:].ravel())
            new = self._roughness(children).reshape(len(edges), -1)
            noisy = self._is_noise(parents, roughness[order[:count]], new, geometric).repeat(
                new.shape[1]
            )
            unresolved = np.count_nonzero(new, axis=1)
            self._crowded += int(unresolved[(unresolved >= 6) & ~noisy[:: new.shape[1]]].sum())
            going = (new.ravel() > 0) & ~noisy
            sliver = (
                children.straight & (children.half < _SLIVER * (self._high - self._low)) & ~noisy
            )
            kept = (
                ~going & (~sliver | self._thrifty | self._relative) & (children.low < children.high)
            )
            done.append(children.take(kept))
            rough.append(noisy[kept])
            waiting = join([waiting.take(others), children.take(going)])
            roughness = np.append(roughness[others], new.ravel()[going])
        panels = join([*done, waiting])
        order = np.argsort(panels.low)
        self._panels, self._rough = (
            panels.take(order),
            np.concatenate([*rough, roughness > 0])[order],
        )

    def _is_noise(
        self, parents: Panels, roughness: Floats, by_child: Floats, geometric: Mask
    ) -> Mask:
        """Which panels have a faint roughness that is all over them, and no less in their parts."""
        if self._thrifty:
            return np.zeros(roughness.size, dtype=bool)
        noisy: Mask = (
            (roughness < _FAINT) & ~geometric & (np.sort(by_child, axis=1)[:, 2] > roughness / 16)
        )
        if noisy.any():  # many small kinks look the same, but between two of them f is smooth
            width = (parents.high - parents.low)[noisy, None]
            starts = parents.low[noisy, None] + width * [0.23, 0.51, 0.82]
            parts = self._interpolate(starts.ravel(), (starts + width / 256).ravel())
            smooth = (self._roughness(parts) == 0) & (
                np.abs(parts.coeffs[:, 1]) > 1e3 * parts.rounding
            )
            noisy[noisy] = ~smooth.reshape(-1, 3).any(axis=1)
        return noisy

    def _split(self, low: Floats, high: Floats) -> tuple[Floats, Mask]:
        """Each panel's children's edges, and which are geometric because it spans many octaves."""
        fractions = np.linspace(0, 1, 3 if self._thrifty else 9)
        edges = low[:, None] + (high - low)[:, None] * fractions
        near, far = np.minimum(np.abs(low), np.abs(high)), np.maximum(np.abs(low), np.abs(high))
        steep = (far > 4 * near) & ((low >= 0) | (high <= 0))
        if self._thrifty:
            steep &= (near > 0) & (far > 64 * near) | (far < (self._high - self._low) / 7)
        near = np.where(
            near > 0, near, np.maximum(far * 2.0 ** (-4 if self._thrifty else -64), LEAST_DOUBLE)
        )
        geometric = np.exp(
            np.log(near)[:, None] + (np.log(far) - np.log(near))[:, None] * fractions
        )
        edges[steep] = np.where((high > 0)[:, None], geometric, -geometric[:, ::-1])[steep]
        edges[:, 0], edges[:, -1] = low, high
        return np.clip(edges, low[:, None], high[:, None]), steep

    def _checked_copy(self) -> Function:
        """The panels as one function, once they have been split wherever it missed a check."""
        for checks_left in reversed(range(_MAX_CHECKS)):
            panels = self._panels
            trusted = (
                (panels.floats > FINEST_FLOATS)
                if self._thrifty
                else (panels.floats > 2**26) & (panels.residual < _FAINT)
            )
            copy = stand_in(self._f, panels.take(trusted))
            misses = np.abs(copy(self._x) - self._y)
            allowed = 2 * _ERROR_PER_RESIDUAL * (panels.residual + panels.rounding) * panels.size
            suspects = np.flatnonzero(misses > allowed.min())
            owners = np.searchsorted(panels.low, self._x[suspects], side="right") - 1
            missed = (
                misses[suspects]
                > np.maximum(
                    allowed, self._enough * (panels.size * panels.least if self._relative else 1)
                )[owners]
            )
            if not missed.any():
                units = np.abs(self._y).clip(LEAST_NORMAL) if self._relative else 1
                self._blur = float(np.max(misses / units, initial=0))
                break
            # Cut each such panel around its worst miss.
            order = np.argsort(-misses[suspects[missed]])
            owners, first = np.unique(owners[missed][order], return_index=True)
            x, bad = self._x[suspects[missed][order][first]], panels.take(owners)
            others = np.setdiff1d(np.arange(panels.low.size), owners)
            self._panels, self._rough = panels.take(others), self._rough[others]
            if not checks_left or self._crowded >= _MAX_CROWDED:  # leave these panels to f itself
                return stand_in(self._f, self._panels.take(trusted[others]))
            reach = (bad.high - bad.low) / (16 if self._thrifty else 256)
            edges = np.array([bad.low, x - reach, x, x + reach, bad.high]).clip(bad.low, bad.high)
            self._edges.append(edges.ravel())
            full = edges[:-1] < edges[1:]
            self._refine(edges[:-1][full], edges[1:][full])
        return copy
