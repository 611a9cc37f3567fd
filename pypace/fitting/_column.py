"""What a fit knows of one column of f. A scalar f is a single column."""

import math
from dataclasses import replace

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.floats import FORMATS, Format
from pypace.fitting._measure import Gauge, Measurement
from pypace.fitting._shape import Pin
from pypace.fitting._storing import input_formats
from pypace.fitting._task import Task
from pypace.fitting._types import EPSILON, Floats, Function
from pypace.fitting.survey.explore import Explorer, Survey, scan_points
from pypace.fitting.survey.panels import RESOLVED
from pypace.fitting.survey.sampler import Sampler
from pypace.fitting.survey.thrifty import ThriftyExplorer
from pypace.fitting.survey.zeros import Zeros, multiplicity

_MAX_SURVEYS = 4


class Overlooked(Exception):
    """A check has found a feature that the survey lacked. It has been added, so search again."""


class Column:
    """f's survey, and the parts of the shape that follow from f's values."""

    def __init__(
        self, task: Task, sampler: Sampler, form: Format | None, tol: float | None
    ) -> None:
        self._task, self._sampler, self._surveys_left = task, sampler, _MAX_SURVEYS
        sampler.take_limits()
        inputs = task.exact_at if form is None else np.unique(form.nearest(task.exact_at))
        self.shape = replace(task.shape, pins=tuple(map(self._pin, inputs.tolist())))
        self._zeros = Zeros([pin for pin in self.shape.pins if pin.zeros], task.low, task.high)
        f, relative = self._zeros.divided_out(sampler), task.metric.relative
        if task.max_calls:
            self._explorer: Explorer = ThriftyExplorer(sampler.source, f, relative, tol or 0)
        else:
            self._explorer = Explorer(f, task.low, task.high, relative, tol or 0)
        self._take_survey(None if task.is_named else self._explorer.scan())

    def truth(self, x: Floats, error: float) -> Floats:
        """f at x. Raises `Overlooked` if its copy is off by enough to matter at this error."""
        y = self.survey.truth(x)
        misses = np.abs(y - self.survey.function(x)) * self._task.metric.factors(y)
        missed = misses > max(0.01 * error, 100 * self.survey.blur)
        if self._surveys_left and missed.any():
            self._take_survey(x[missed])
            raise Overlooked
        return y

    def largest_jump(self) -> float:
        """f's largest jump, from one period to the next too, in the terms of `max_error`."""
        task, breaks = self._task, self.survey.breaks
        sides = np.array([np.nextafter(breaks, -np.inf), breaks])
        if task.modes.outside == "periodic":
            sides = np.column_stack(
                [sides[:, breaks < task.high], task.measured_range(FORMATS["float64"])]
            )
        y = self.survey.truth(sides)
        return float(
            (np.ptp(y, axis=0) * task.reported.factors(np.abs(y).max(axis=0))).max(initial=0)
        )

    def measure(self, definition: Definition, ideal_error: float, exact: bool) -> Measurement:
        """The largest error for x in the table's dtype and, if it takes that too, in float64.

        With `exact`, f itself guides the search for that, in place of its copy.
        """
        task, survey, landmarks = self._task, self.survey, self.survey.landmarks
        points = np.union1d(definition.points.astype(np.float64).clip(*survey.ends), survey.ends)
        for pin in self._zeros.pins:
            steps = (task.high - task.low) * np.geomspace(1e-30, 1e-2, 64)
            landmarks = np.union1d(landmarks, pin.x + np.append(-steps, steps)).clip(*survey.ends)
        guide: Function = survey.truth if exact else survey.function
        judge: Function = lambda x: self.truth(x, ideal_error)  # noqa: E731
        if task.is_named:  # A named function is measured beyond the survey too.
            guide = judge = self._sampler
        forms = input_formats(definition)
        gauges = [
            Gauge(
                definition, form, *task.measured_range(form), task.reported.relative, guide, judge
            )
            for form in dict.fromkeys([forms[0], forms[-1]])
        ]
        error, where = max(gauge.measure(points, landmarks, ideal_error) for gauge in gauges)
        return Measurement(error + survey.doubt, where)

    def _pin(self, given: float) -> Pin:
        task, f = self._task, self._sampler
        if task.modes.reduction:
            x = _reduced(task, given)
            result, y = f(np.array([given, x])).tolist()
            return Pin(given, result, x, y)
        x = min(max(given, task.low), task.high)  # Rounding may have pushed it out of the domain.
        y = float(f(np.array([x]))[0])
        return Pin(
            given, y, x, y, task.metric.relative and multiplicity(f, x, y, task.low, task.high)
        )

    def _take_survey(self, checks: Floats | None) -> None:
        task, found = self._task, self._explorer.survey(checks)
        self._surveys_left -= 1

        def on_domain(f: Function) -> Function:
            """An x that rounding has pushed out of the domain is pulled back."""
            return lambda x: f(x.clip(task.low, task.high))

        function = on_domain(self._zeros.put_back(found.function))
        truth = function if found.truth is found.function else on_domain(self._sampler)
        largest = (
            float(np.abs(function(found.landmarks)).max()) if self._zeros.pins else found.largest
        )
        doubt, rounding = self._sampler.doubt, 2 * EPSILON * largest
        if task.metric.relative:
            doubt, rounding = (
                doubt and doubt / np.abs(found.function(found.ends)).min(),
                2 * EPSILON,
            )
        self.survey = replace(
            found,
            function=function,
            truth=truth,
            largest=largest,
            blur=max(found.blur, rounding),
            doubt=found.doubt + doubt,
        )
        if task.monotone:
            self.shape = replace(
                self.shape, direction=_direction(self.survey, task.metric.relative)
            )


def _reduced(task: Task, x: float) -> float:
    if task.modes.reduction == "exp":
        return math.remainder(x, math.log(2))
    if x == 0:
        raise ValueError(f"exact_at holds 0, where the {task.modes.reduction} needs no pieces")
    fraction, exponent = math.frexp(abs(x))
    return math.ldexp(fraction, 1 + (exponent - 1) % round(math.log2(task.high)))


def _direction(survey: Survey, relative: bool) -> int:
    """1 if f rises overall, and -1 if it falls. Raises ValueError if it turns back anywhere."""
    ranks = np.arange(survey.landmarks.size)
    x = np.interp(np.linspace(0, ranks[-1], 8 * ranks[-1] + 1), ranks, survey.landmarks)
    x = np.union1d(x, scan_points(survey.low, survey.high, 1 << 14))
    y = survey.function(x)
    direction = 1 if y[-1] >= y[0] else -1
    unit = np.abs(y) if relative else 1
    noise = (8 * survey.noise + 2 * survey.doubt) * unit + 8 * RESOLVED * (
        unit if relative else survey.largest
    )
    setbacks = np.maximum.accumulate(direction * y) - direction * y
    if (setbacks > noise).any():
        at = np.argmax(setbacks - noise)
        turn = np.argmax(direction * y[: at + 1])
        raise ValueError(
            f"monotone=True needs a monotone f, but f {'falls' if direction > 0 else 'rises'} by "
            f"{setbacks[at]:.3g} from x = {x[turn]:.6g} to x = {x[at]:.6g}"
        )
    return direction
