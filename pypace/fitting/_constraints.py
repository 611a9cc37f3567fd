"""The parts of a shape that follow from f's own values: its pins and its direction."""

import math

import numpy as np

from pypace._spec.floats import Format
from pypace.fitting._shape import Pin
from pypace.fitting._task import Task
from pypace.fitting._types import Function
from pypace.fitting.survey.explore import Survey, scan_points
from pypace.fitting.survey.panels import RESOLVED


def find_pins(task: Task, f: Function, form: Format | None) -> tuple[Pin, ...]:
    """A pin for each point of `exact_at`, once that is rounded to the dtype that was asked for."""
    inputs = task.exact_at if form is None else np.unique(form.nearest(task.exact_at))
    pins = []
    for given in inputs.tolist():
        if task.modes.reduction:
            x = _reduced(task, given)
            result, y = f(np.array([given, x])).tolist()
        else:
            x = min(max(given, task.low), task.high)
            result = y = float(f(np.array([x]))[0])
        pins.append(
            Pin(given, result, x, y, _multiplicity(task, f, x, y) if task.metric.relative else 0)
        )
    return tuple(pins)


def _reduced(task: Task, x: float) -> float:
    if task.modes.reduction == "exp":
        return math.remainder(x, math.log(2))
    if x == 0:
        raise ValueError(f"exact_at holds 0, where the {task.modes.reduction} needs no pieces")
    fraction, exponent = math.frexp(abs(x))
    return math.ldexp(fraction, 1 + (exponent - 1) % round(math.log2(task.high)))


def _multiplicity(task: Task, f: Function, x: float, y: float) -> int:
    """How many times f is zero at x, or within a float or two of it."""
    step = math.copysign(
        1e-4 * min(task.high - task.low, max(abs(x), 1)), task.low / 2 + task.high / 2 - x
    )
    near, far = np.abs(f(x + step * np.array([1.0, 2.0])) - y)
    if not 0 < near < far or abs(y) > 4 * near * np.spacing(abs(x)) / abs(step):
        return 0
    power = math.log2(far / near)
    return round(power) if abs(power - round(power)) < 0.1 else 0


def find_direction(survey: Survey, relative: bool) -> int:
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
