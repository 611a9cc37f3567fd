"""What a fixed-point table has to give at each code of x."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pypace._io.plot import Curve
from pypace._spec.fixed import Fixed, Word
from pypace._spec.reductions import REDUCED_RANGES
from pypace.fitting._metrics import RELATIVE, Metric
from pypace.fitting._named import NAMED
from pypace.fitting._progress import Progress
from pypace.fitting._task import Task, checked_points, describe_task
from pypace.fitting._types import Floats, Indices
from pypace.fitting.survey.sampler import Sampler
from pypace.fitting.survey.source import Source
from pypace.fitting.survey.weight import checked_weights

_LEAST_FACTOR = 1e-6  # A piece without any weight still follows f.
_EXACT_FACTOR = 1e6
_PLOTTED = 4096


class Goal(NamedTuple):
    """The value that a polynomial aims for at each code, and what its miss is multiplied by."""

    targets: Floats
    factors: Floats

    def misses(self, results: Any, index: Any = ...) -> Floats:
        """By how much the results miss, at all codes or at those of an index."""
        return np.asarray(np.abs(results - self.targets[index]) * self.factors[index])


class Corridor(NamedTuple):
    """The least and the greatest result that each code may have."""

    low: Floats
    high: Floats

    @property
    def goal(self) -> Goal:
        """A polynomial that misses this by less than 1 rounds into the corridor."""
        return Goal((self.low + self.high) / 2, 2 / (self.high - self.low + 1))

    def holds(self, results: Any, index: Any) -> Any:
        return (self.low[index] <= results) & (results <= self.high[index])


@dataclass(frozen=True)
class Codes:
    """The codes of x from `first` on, which go by their index. Values are in y's last places."""

    x: Word
    y: Word
    first: int
    values: Floats
    weights: Floats | None
    least: int
    most: int
    """The results saturate at `least` and at this."""
    exact: Indices
    """Where the result must be the nearest one."""
    task: Task

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def inputs(self) -> Floats:
        return (self.first + np.arange(self.size, dtype=np.float64)) * self.x.place

    @property
    def nearest(self) -> Floats:
        return np.asarray(np.rint(self.values).clip(self.least, self.most))

    def goal(self, pinned: bool = True) -> Goal:
        """For the metric and the weight. With `pinned`, the exact codes outweigh all others."""
        metric, targets = self.task.metric, self.values.clip(self.least, self.most)
        factors = self._factors(metric)
        if self.weights is not None:
            weights = self.weights / self.weights.max()
            factors *= np.maximum(np.sqrt(weights) if metric.squares else weights, _LEAST_FACTOR)
        factors /= factors.max()
        if pinned:
            targets[self.exact], factors[self.exact] = self.nearest[self.exact], _EXACT_FACTOR
        return Goal(targets, factors)

    def reported(self) -> Goal:
        """The goal whose misses `max_error` and `tol` speak of."""
        metric = self.task.reported
        return Goal(self.values, self._factors(metric) * (1 if metric.relative else self.y.place))

    def corridor(self, goal: Goal, level: float) -> Corridor:
        """The results that miss a goal by no more than a level that the nearest ones meet."""
        reach = np.minimum(level / goal.factors, 1 << self.y.bits)
        low, high = np.floor(goal.targets - reach), np.ceil(goal.targets + reach)
        low += (goal.targets - low) * goal.factors > level
        high -= (high - goal.targets) * goal.factors > level
        low[self.exact] = high[self.exact] = self.nearest[self.exact]
        return Corridor(np.minimum(low, self.nearest), np.maximum(high, self.nearest))

    def curve(self) -> Curve:
        """Samples of f for the table to keep. The step is odd, so that it meets every low bit."""
        shown = np.union1d(np.arange(0, self.size, self.size // _PLOTTED | 1), self.size - 1)
        weights = None if self.weights is None else self.weights[shown]
        return Curve(self.inputs[shown], self.values[shown] * self.y.place, weights)

    def _factors(self, metric: Metric) -> Floats:
        return metric.factors(np.where(self.values == 0, 1, self.values))


def codes_for(f: Any, domain: Any, fixed: Fixed, progress: Progress, **options: Any) -> Codes:
    """From `fit`'s arguments. `options` are those of `describe_task`."""
    _refuse_other_options(options)
    name = f if isinstance(f, str) and f in NAMED and domain is None else None
    reduction = name if name in REDUCED_RANGES and name != "exp" else None
    task = _task(f, domain, fixed, name, reduction, options)
    x, first, last = _inputs(task, fixed.x)
    if task.max_calls is not None and task.max_calls < last - first + 8:
        raise ValueError(
            f"max_calls={task.max_calls} is too few: a fixed-point fit needs f at each of its "
            f"{last - first + 1} codes, and at 7 more points"
        )
    inputs = np.arange(first, last + 1, dtype=np.float64) * x.place
    ends = float(inputs[0]), float(inputs[-1])
    values = _sampler(Source(task.function, "f", ends, progress, task.max_calls))(inputs)
    weights = None
    if task.weight is not None:
        weights = checked_weights(_sampler(Source(task.weight, "weight", ends, progress)), inputs)
        if not weights.any():
            raise ValueError(f"weight is zero at every code of {ends}")
    y = _output_format(fixed.y, inputs, values)
    low, high = NAMED[name].bounds if name else (-math.inf, math.inf)
    least, most = int(max(low / y.place, y.least)), int(min(high / y.place, y.most))
    exact = _exact_codes(task, x, inputs, values / y.place)
    return Codes(x, y, first, values / y.place, weights, least, most, exact, task)


def _refuse_other_options(options: dict[str, Any]) -> None:
    if options["outside"] not in (None, "clamp"):
        raise ValueError(
            f"outside is {options['outside']!r}, but a fixed-point table saturates x at the ends "
            "of its domain, which is 'clamp'"
        )
    if options["shape"].smooth >= 0 or options["monotone"]:
        raise ValueError(
            "a fixed-point table's pieces are independent and rounded, so it cannot be "
            "continuous, smooth or monotone; a small tol bounds its steps"
        )


def _task(
    f: Any, domain: Any, fixed: Fixed, name: str | None, reduction: str | None, options: Any
) -> Task:
    """Without a domain, a table covers the given points, or a mantissa, or every code."""
    points = None if isinstance(options["partition"], str) else checked_points(options["partition"])
    if reduction:
        domain = REDUCED_RANGES[reduction]
        options["error"] = options["error"] or RELATIVE.name
    elif domain is None and points is not None and np.isfinite(points).all():
        domain = points[[0, -1]]
    elif domain is None:
        if not isinstance(fixed.x, Word):
            raise ValueError(
                f"x's fraction bits cannot be chosen without a domain: give one, or the bits as in "
                f"Fixed(x=({fixed.x}, {fixed.x - 5})), or let pypace.torch.calibrate choose"
            )
        domain = fixed.x.least * fixed.x.place, (name != "exp") * fixed.x.most * fixed.x.place
        if points is not None:
            options["partition"] = points.clip(*domain)
    task = describe_task(f, domain, arithmetic="wide", **options)
    return replace(task, modes=task.modes._replace(reduction=reduction))


def _inputs(task: Task, given: Word | int) -> tuple[Word, int, int]:
    """x's format, and the first and last code in the domain. A mantissa stays below its end."""
    low, high, is_reduced = task.low, task.high, task.modes.reduction is not None
    bits = given.bits if isinstance(given, Word) else given
    fitting = Word.holding(bits, low, high, spare=isinstance(given, Word) or is_reduced)
    x = given if isinstance(given, Word) else fitting
    if x is None or not x.holds(low, high, spare=1):
        raise ValueError(f"the domain ({low:g}, {high:g}) is beyond {_shortfall('x', x, fitting)}")
    first = max(math.ceil(low / x.place), x.least)
    last = min(math.ceil(high / x.place) - 1 if is_reduced else math.floor(high / x.place), x.most)
    if first >= last:
        raise ValueError(
            f"the domain ({low:g}, {high:g}) has under two codes of x={x}; x={fitting} would do"
        )
    return x, first, last


def _output_format(given: Word | int, inputs: Floats, values: Floats) -> Word:
    low, high = float(values.min()), float(values.max())
    fitting = Word.holding(given.bits if isinstance(given, Word) else given, low, high, spare=1)
    y = given if isinstance(given, Word) else fitting
    if y is None or not y.holds(low, high, spare=1):
        at = values.argmin() if y and y.holds(0, high, spare=1) else values.argmax()
        raise ValueError(
            f"f is {values[at]:.7g} at x = {inputs[at]:.7g}, beyond {_shortfall('y', y, fitting)}, "
            "as would a smaller domain"
        )
    return y


def _shortfall(name: str, word: Word | None, fitting: Word | None) -> str:
    """The end of a sentence on values that a format cannot hold."""
    held = f"every format of {name}"
    if word is not None:
        low, high = word.least * word.place, word.most * word.place
        held = f"{name}={word}, which holds {low:g} to {high:.7g}"
    return f"{held}; {f'{name}={fitting}' if fitting else 'rescaling'} would do"


def _sampler(source: Source) -> Sampler:
    if source.value_shape:
        raise ValueError(
            f"{source.name} gives values of shape {source.value_shape}, but fixed point is scalar"
        )
    sampler = Sampler(source)
    sampler.take_limits()
    return sampler


def _exact_codes(task: Task, x: Word, inputs: Floats, values: Floats) -> Indices:
    """Those of `exact_at`, and f's zeros under a relative error."""
    for point in np.setdiff1d(task.exact_at, inputs):
        nearest = inputs[np.abs(inputs - point).argmin()]
        raise ValueError(f"exact_at holds {point}, which is no code of x={x}; {nearest} would do")
    is_exact = np.isin(inputs, task.exact_at)
    if task.metric.relative:
        is_exact |= values == 0
        if (is_lost := (np.abs(values) <= 0.5) & (values != 0)).any():
            raise ValueError(
                f"f rounds to zero at x = {inputs[is_lost.argmax()]:.7g}, so its relative error is "
                "1 there; give y more fraction bits, or use error='abs'"
            )
    return np.flatnonzero(is_exact)
