"""The survey of an f whose calls are limited, whose panels then take f's place for good."""

import math
from dataclasses import replace

import numpy as np

from pypace.fitting._types import EPSILON, Floats, Function, Indices, Mask
from pypace.fitting.survey.breaks import breaks_between
from pypace.fitting.survey.explore import Explorer, Survey
from pypace.fitting.survey.panels import FINEST_FLOATS, NODES, Panels
from pypace.fitting.survey.source import Source

_SHARE_OF_TOL = 1 / 8  # The panels aim for this share of tol.
_CALLS_PER_CHECK = 6  # One call in this many goes to the scan.


class ThriftyExplorer(Explorer):
    """Halves a few wide panels, and stops once f is known well within `tol` or calls run out."""

    children = 2
    steepest = 1e-4

    def __init__(self, source: Source, f: Function, relative: bool, tol: float) -> None:
        assert source.max_calls is not None
        self._source, self._max_calls = source, source.max_calls
        count = min(source.max_calls // _CALLS_PER_CHECK, 1 << 16)
        fractions = (np.arange(count) + 0.382) / max(count, 1)
        # Scan first, before the panels use up the calls.
        f(source.low + (source.high - source.low) * fractions)
        super().__init__(f, source.low, source.high, relative, tol)

    def survey(self, checks: Floats | None) -> Survey:
        found, panels = super().survey(checks), self.panels
        breaks = np.union1d(found.breaks, breaks_between(panels))
        # These panels are too wide to serve as landmarks by themselves.
        marks = [
            found.landmarks,
            np.linspace(panels.low, panels.high, 33).ravel(),
            np.nextafter(breaks, -np.inf),
        ]
        doubt = float(self._errors(panels).max(initial=0, where=self.is_trusted(panels)))
        landmarks = np.unique(np.concatenate(marks))
        doubt = max(doubt, 1.5 * self.largest_miss)
        return replace(
            found,
            truth=found.function,
            landmarks=landmarks,
            breaks=breaks,
            noise=0.0,
            blur=0.0,
            doubt=doubt,
        )

    def scan(self) -> Floats:
        """Every point at which f is known."""
        x = self._source.known_points()
        return x[(self.low < x) & (x < self.high)]

    def first_edges(self) -> Floats:
        count = 2 ** int(math.log2(min(self._max_calls // 512 + 1, 256)))
        return np.linspace(self.low, self.high, count + 1)

    def node_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Each panel stops short of the next, to which a jump on their edge belongs."""
        return low, np.where(high < self.high, np.nextafter(high, low), high)

    def roughness(self, panels: Panels) -> Floats:
        errors = self._errors(panels)
        return errors * (errors > _SHARE_OF_TOL * self.tol) * (panels.residual > panels.rounding)

    def to_split(self, roughness: Floats) -> Indices:
        """The worst few, as far as the calls would last if each were cut in four."""
        count = np.sum(roughness > roughness.max(initial=0) / 8)
        return np.argsort(-roughness)[: min(count, self._source.calls_left // (4 * NODES.size + 1))]

    def geometric_start(self, near: Floats, far: Floats) -> Floats:
        closing_in = far < (self.high - self.low) / 7
        return np.where(near > 0, near * (far > 64 * near), far / 16 * closing_in)

    def is_noise(self, parents: Panels, roughness: Floats, by_child: Floats) -> Mask:
        return np.zeros(roughness.size, dtype=bool)

    def is_worth_keeping(self, panels: Panels) -> Mask:
        return np.ones(panels.low.size, dtype=bool)

    def is_trusted(self, panels: Panels) -> Mask:
        return panels.floats > FINEST_FLOATS

    def allowed_miss(self, panels: Panels) -> Floats:
        unit = panels.size * panels.least if self.relative else 1
        return np.maximum(super().allowed_miss(panels), _SHARE_OF_TOL * self.tol * unit)

    def _errors(self, panels: Panels) -> Floats:
        """An estimate of each polynomial's error, from its last coefficients.

        It is about their size where they fall steeply, and up to 16 times that at a kink or a jump.
        """
        fall = panels.residual / (np.abs(panels.coeffs[:, -9:-6]).max(axis=1) + 1e-300)
        errors = np.maximum(panels.residual * np.clip(100 * fall, 1, 16), EPSILON)
        return np.asarray(
            errors / panels.least.clip(1e-300) if self.relative else errors * panels.size
        )
