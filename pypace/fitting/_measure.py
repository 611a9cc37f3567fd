"""A stored table's largest error, found by running it through libpace."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.floats import Format
from pypace.fitting._storing import evaluator
from pypace.fitting._types import Floats, Function

_SCATTERED = 1 << 15
_EVEN_INTERVALS = 256
_PER_LANDMARK = 6
_PIECES_AT_A_TIME = 4096
_SUSPECTS = 128  # Each round looks around this many of the worst inputs so far.
_ZOOM = (8, 1, 0.05)
"""How far around them each round looks, in gaps between the first inputs."""
_ZOOM_ON_ROUNDING = (512, 128, 32) * 3


class Measurement(NamedTuple):
    error: float
    where: float


@dataclass(frozen=True)
class Gauge:
    """Measures a table on the inputs in [low, high] that have the dtype `form`."""

    definition: Definition
    form: Format
    low: float
    high: float
    relative: bool
    function: Function
    """The function that guides the search for the worst inputs."""
    truth: Function
    """The function that judges them."""

    @cached_property
    def _table(self) -> Function:
        return evaluator(self.definition, self.form)

    def measure(self, points: Floats, landmarks: Floats, ideal_error: float) -> Measurement:
        """Try every input if they are few, else search. `points` are the pieces' finite ends."""
        x = self.form.every_float(self.low, self.high)
        if x is not None:
            errors = self._errors(x, self.truth)
            return Measurement(float(errors.max()), float(x[errors.argmax()]))

        rng = np.random.default_rng(0)
        even = np.linspace(self.low, self.high, _EVEN_INTERVALS + 1)
        groups = [self._scatter(edges, _PER_LANDMARK, rng) for edges in (even, landmarks)]
        terms = min(self.definition.coeffs.shape[1], 32)
        per_piece = terms * int(np.clip(_SCATTERED / points.size, 12, 64))
        for start in range(0, points.size - 1, _PIECES_AT_A_TIME):
            edges = points[start : start + _PIECES_AT_A_TIME + 1]
            groups.append(self._scatter(edges, per_piece, rng))
        suspects = _worst(np.hstack(groups))
        unseen = 0.0
        if suspects[0].max() > 1.02 * ideal_error and self.form.name == self.definition.dtype:
            # Rounding errors peak where several happen to add up. Rarer inputs still exceed the
            # worst one seen, by less than it exceeds the other suspects.
            even = np.linspace(self.low, self.high, 16 * _EVEN_INTERVALS + 1)
            suspects = _worst(np.hstack([suspects, self._scatter(even, 8, rng)]))
            suspects = self._zoom(suspects, _ZOOM_ON_ROUNDING, 96, rng)
            worst = suspects[0].max()
            unseen = min(np.ptp(suspects[0]) / 2, (worst - ideal_error) / 12)
        x = self._zoom(suspects, _ZOOM, 24, rng)[1]
        errors = self._errors(x, self.truth)
        return Measurement(float(errors.max() + np.nan_to_num(unseen)), float(x[errors.argmax()]))

    def _zoom(
        self, suspects: Floats, reaches: tuple[float, ...], count: int, rng: np.random.Generator
    ) -> Floats:
        for reach in reaches:
            _, x, gaps = suspects[:, :, None]
            x = x + gaps * reach * rng.uniform(-1, 1, (x.size, count))
            both = np.hstack([suspects, self._try(x, gaps)])
            suspects = _worst(both[:, np.unique(both[1], return_index=True)[1]])
        return suspects

    def _scatter(self, edges: Floats, count: int, rng: np.random.Generator) -> Floats:
        """Suspects from each interval: its first and last inputs, and `count` more between."""
        form, low, high = self.form, edges[:-1, None], edges[1:, None]
        angles = (np.arange(count) + rng.random((low.size, count))) * (np.pi / count)
        inner = low + (high - low) * np.sin(angles / 2) ** 2
        x = np.hstack([form.up(low), inner, form.before(high), form.down(high)])
        return self._try(x, (high - low) / count)

    def _try(self, x: Floats, gaps: Floats) -> Floats:
        """The worst of these inputs, as rows of errors, inputs and gaps to their neighbours."""
        gaps = np.broadcast_to(gaps, x.shape).ravel()
        x = self.form.nearest(x.ravel()).clip(self.form.up(self.low), self.form.down(self.high))
        errors = self._errors(x, self.function)
        worst = np.argpartition(errors, -min(_SUSPECTS, x.size))[-_SUSPECTS:]
        return np.stack([errors[worst], x[worst], gaps[worst]])

    def _errors(self, x: Floats, f: Function) -> Floats:
        form, y, result = self.form, f(x), self._table(x)
        errors = np.abs(result - y)
        if self.relative:
            size = np.abs(y)
            at_overflow = (size > form.largest) | (np.isinf(result) & (size > form.largest / 2))
            errors = np.where((size < form.least_normal) | at_overflow, 0, errors / size)
        errors[np.isnan(errors)] = np.inf
        return np.asarray(errors)


def _worst(candidates: Floats) -> Floats:
    if candidates.shape[1] <= _SUSPECTS:
        return candidates
    return candidates[:, np.argpartition(candidates[0], -_SUSPECTS)[-_SUSPECTS:]]
