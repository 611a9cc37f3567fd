"""What `fit` is asked to approximate, worked out from its arguments."""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pypace._runtime.frame import host_values
from pypace._spec.arguments import require_choice
from pypace._spec.arithmetics import Arithmetic, arithmetic_named
from pypace._spec.floats import Format
from pypace._spec.modes import OUTSIDE
from pypace._spec.reductions import REDUCED_RANGES
from pypace.fitting._metrics import ABSOLUTE, RELATIVE, Metric, metric_named
from pypace.fitting._named import NAMED, TAILS_EXACT_BEYOND
from pypace.fitting._types import Floats, Line

_TAILS_MEASURED_TO = 128.0


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    low: float  # the pieces are fitted on [low, high]
    high: float
    metric: Metric
    partition: str | Floats
    continuous: bool
    outside: str
    arithmetic: Arithmetic
    tails: tuple[Line | None, Line | None] = (None, None)
    reduction: str | None = None

    @property
    def free_points(self) -> bool:
        return isinstance(self.partition, str) and self.partition == "optimal"

    @property
    def min_pieces(self) -> int:
        return 1 if self.tails[0] is None else 2

    @property
    def min_degree(self) -> int:
        return int(self.continuous or any(tail and tail[0] for tail in self.tails))

    def measured_range(self, form: Format) -> tuple[float, float]:
        """The inputs that `max_error` speaks of. One period stands for a reduction's others."""
        if self.reduction == "exp":
            return math.log(form.least_normal), math.log(form.largest) - 1e-9
        if self.tails[0] is not None:
            reach = form.largest if form.bits < 16 else _TAILS_MEASURED_TO
            return -reach, self.high if self.tails[1] is None else reach
        return self.low, self.high


def describe_task(
    f: Any,
    domain: Any,
    error: str | None,
    partition: Any,
    continuous: bool,
    outside: str | None,
    arithmetic: str,
) -> Task:
    metric = None if error is None else metric_named(error)
    require_choice(outside, (None, *OUTSIDE), "outside")
    evaluation = arithmetic_named(arithmetic)
    if evaluation.is_hardware:
        if outside not in (None, "extend"):
            raise ValueError(f"outside is {outside!r}, but the hardware unit always extends")
        outside = "extend"
    if isinstance(partition, str):
        require_choice(partition, ("optimal", "uniform"), "partition")
    else:
        partition = _checked_points(partition)

    metric_or_default, outside_or_default = metric or ABSOLUTE, outside or "nan"
    task = Task(
        _look_up(f),
        0.0,
        0.0,
        metric_or_default,
        partition,
        bool(continuous),
        outside_or_default,
        evaluation,
    )
    if domain is None and isinstance(f, str):
        task = _on_whole_line(task, f, metric, outside)
    elif domain is None and isinstance(partition, str):
        raise ValueError("a callable needs a domain: fit(f, (a, b))")
    else:
        low, high = _checked_domain(partition[[0, -1]] if domain is None else domain)
        task = replace(task, low=low, high=high)
    return task if isinstance(partition, str) else _with_points(task, partition)


def _look_up(f: Any) -> Callable[..., Any]:
    if not isinstance(f, str):
        if not callable(f):
            raise TypeError(f"f must be a callable or a function's name, not {type(f).__name__}")
        function: Callable[..., Any] = f
        return function
    if f not in NAMED:
        close = difflib.get_close_matches(f.lower(), NAMED, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"unknown function {f!r}{hint}; the names are {', '.join(NAMED)}")
    return NAMED[f].function


def _on_whole_line(task: Task, name: str, metric: Metric | None, outside: str | None) -> Task:
    if outside == "periodic":
        raise ValueError(f"outside='periodic' needs a domain; without one {name} has no outside")
    task = replace(task, outside="extend")
    named = NAMED[name]
    if name in REDUCED_RANGES and not (name == "exp" and task.arithmetic.is_hardware):
        if metric and not metric.relative:
            raise ValueError(
                f"on the whole real line only the relative error of {name} is bounded; "
                f"error={metric.name!r} needs a domain"
            )
        low, high = REDUCED_RANGES[name]
        return replace(task, low=low, high=high, metric=RELATIVE, reduction=name)
    if task.metric.relative:
        raise ValueError(
            f"a relative error needs a domain here, because {name} reaches or tends to zero"
        )
    if named.tails is None:  # the unit has no reduction for exp, and softmax needs only x <= 0
        return replace(task, low=-TAILS_EXACT_BEYOND, high=0.0, tails=((0.0, 0.0), None))
    return replace(task, low=-TAILS_EXACT_BEYOND, high=TAILS_EXACT_BEYOND, tails=named.tails)


def _checked_domain(domain: Any) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in domain)
    except (TypeError, ValueError):
        raise ValueError(f"domain is {domain!r}; expected two numbers (a, b)") from None
    if not math.isfinite(high - low):
        raise ValueError(f"the domain ({low}, {high}) must be finite, and so must its width")
    if low >= high:
        problem = "empty" if low == high else "reversed"
        raise ValueError(f"the domain ({low}, {high}) is {problem}; expected (a, b) with a < b")
    return low, high


def _checked_points(partition: Any) -> Floats:
    points = host_values(partition, "partition")[0].astype(np.float64)
    if points.ndim != 1 or points.size < 2:
        raise ValueError(
            f"partition has shape {points.shape}; expected 'optimal', 'uniform' or P+1 points"
        )
    ordered = np.append(~np.isnan(points[0]), points[1:] >= points[:-1])
    if not ordered.all():
        index = ordered.argmin()
        raise ValueError(f"partition point {index} is {points[index]}; they must not decrease")
    return points


def _with_points(task: Task, points: Floats) -> Task:
    """Given points must end where the fit does: at the domain's ends, or at infinity for a tail."""
    ends = np.array([task.low, task.high])
    wanted = np.where([tail is None for tail in task.tails], ends, [-np.inf, np.inf])
    if not np.allclose(points[[0, -1]], wanted, rtol=2e-7, atol=0):
        reason = "the domain's ends" if np.isfinite(wanted).all() else "room for the tails"
        raise ValueError(
            f"partition runs from {points[0]} to {points[-1]}; expected {wanted[0]} to "
            f"{wanted[1]} ({reason})"
        )
    if not np.isfinite(points[1:-1]).all():
        raise ValueError("only the outer two points of partition may be infinite")
    reach = max(TAILS_EXACT_BEYOND, 2 * float(np.abs(points[1:-1]).max(initial=0)))
    low, high = np.where(np.isinf(wanted), [-reach, reach], ends).tolist()
    partition = np.hstack([low, points[1:-1].clip(low, high), high])
    return replace(task, low=low, high=high, partition=partition)
