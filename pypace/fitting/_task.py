"""What `fit` is asked for, worked out from its arguments."""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pypace._runtime.frame import host_values
from pypace._spec.arguments import checked_count, require_choice
from pypace._spec.arithmetics import arithmetic_named
from pypace._spec.floats import Format
from pypace._spec.modes import OUTSIDE, Modes
from pypace._spec.reductions import REDUCED_RANGES
from pypace._spec.shapes import MAX_DEGREE, MAX_PIECES
from pypace.fitting._metrics import ABSOLUTE, RELATIVE, Metric, metric_named
from pypace.fitting._named import NAMED, TAILS_EXACT_BEYOND, softmax_weight
from pypace.fitting._shape import Seam, Shape, Tail
from pypace.fitting._types import Floats

_DEFAULT_PIECES = 16
_DEFAULT_DEGREE = 3
_TAILS_MEASURED_TO = 128.0
_TAILS_WEIGHTED_TO = 256.0


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    is_named: bool
    low: float  # The pieces are fitted on [low, high].
    high: float
    metric: Metric
    partition: str | Floats
    modes: Modes
    shape: Shape
    """The shape without its direction and pins, which depend on f's values."""
    monotone: bool
    exact_at: Floats
    weight: Callable[..., Any] | None
    max_calls: int | None

    @property
    def free_points(self) -> bool:
        return isinstance(self.partition, str) and self.partition == "optimal"

    @property
    def reported(self) -> Metric:
        """The metric of `max_error` and `tol`."""
        return RELATIVE if self.modes.reduction else self.metric.peak

    @property
    def min_degree(self) -> int:
        return max(self.shape.smooth + 1, any(tail and tail.slope for tail in self.shape.tails))

    def min_pieces(self, degree: int) -> int:
        """The fewest pieces that leave room for the tails, and for joining them smoothly."""
        left, right = self.shape.tails
        if left is None or right is None or self.shape.smooth < 1:
            return 1 if left is None else 2
        return 2 + math.ceil((self.shape.smooth + 1) / max(degree - self.shape.smooth, 1))

    def sized(self, pieces: Any, degree: Any, tol: float | None) -> tuple[int | None, int | None]:
        """`fit`'s pieces and degree, checked. Without a tolerance they get their defaults."""
        if not isinstance(self.partition, str):
            given = self.partition.size - 1
            if pieces is not None and (pieces < given or (pieces > given and tol is None)):
                raise ValueError(f"pieces is {pieces}, but the points in partition make {given}")
            pieces = given
        if tol is None:
            pieces = _DEFAULT_PIECES if pieces is None else pieces
            degree = max(_DEFAULT_DEGREE, self.min_degree) if degree is None else degree
        pieces = None if pieces is None else checked_count(pieces, "pieces", 1, MAX_PIECES)
        return pieces, None if degree is None else checked_count(degree, "degree", 0, MAX_DEGREE)

    def measured_range(self, form: Format) -> tuple[float, float]:
        """The inputs of this dtype that `max_error` speaks of."""
        # The other reductions are exact, so for them one reduced range stands for all.
        if self.modes.reduction == "exp":
            return math.log(form.least_normal), math.log(form.largest) - 1e-9
        if self.shape.tails[0] is not None:
            reach = form.largest if form.bits < 16 else _TAILS_MEASURED_TO
            return -reach, self.high if self.shape.tails[1] is None else reach
        if self.modes.outside == "periodic":  # The upper end begins the next period.
            return self.low, math.nextafter(self.high, self.low)
        return self.low, self.high


def checked_shape(continuous: Any, smooth: Any, monotone: Any) -> Shape:
    """The shape that these arguments ask for, but for its direction."""
    for name, value in (("continuous", continuous), ("monotone", monotone)):
        if not isinstance(value, bool | np.bool_):
            hint = "; for continuous derivatives use smooth=k" * (name == "continuous")
            raise ValueError(f"{name} is {value!r}; expected True or False{hint}")
    return Shape(checked_count(smooth, "smooth", 0) or int(continuous) - 1)


def describe_task(
    f: Any,
    domain: Any,
    *,
    error: str | None,
    partition: Any,
    outside: str | None,
    arithmetic: str,
    shape: Shape,
    monotone: bool,
    exact_at: Any,
    weight: Any,
    max_calls: Any,
) -> Task:
    require_choice(outside, (None, *OUTSIDE), "outside")
    modes = Modes(outside or "nan", arithmetic=arithmetic_named(arithmetic))
    if modes.arithmetic.is_hardware:
        if outside not in (None, "extend"):
            raise ValueError(f"outside is {outside!r}, but the hardware unit always extends")
        if monotone and shape.smooth > 0:
            raise ValueError(
                "the hardware unit keeps only lines monotone, and they cannot be smooth"
            )
        modes = modes._replace(outside="extend")
    if outside == "periodic":
        if monotone:
            raise ValueError("a periodic table cannot be monotone")
        shape = replace(shape, seam=Seam())
    if isinstance(partition, str):
        require_choice(partition, ("optimal", "uniform"), "partition")
    else:
        partition = checked_points(partition)
    if weight is not None and not callable(weight):
        raise TypeError(f"weight must be a callable w(x), not {type(weight).__name__}")
    max_calls = None if max_calls is None else checked_count(max_calls, "max_calls", 1)

    task = Task(
        function=_look_up(f),
        is_named=isinstance(f, str),
        low=0.0,
        high=0.0,
        metric=ABSOLUTE if error is None else metric_named(error),
        partition=partition,
        modes=modes,
        shape=shape,
        monotone=monotone,
        exact_at=np.unique(host_values(exact_at, "exact_at")[0].astype(np.float64)),
        weight=weight,
        max_calls=None if isinstance(f, str) else max_calls,
    )
    if domain is None and isinstance(f, str):
        task = _on_whole_line(task, f, default_metric=error is None)
    elif domain is None and isinstance(partition, str):
        raise ValueError("a callable needs a domain: fit(f, (a, b))")
    else:
        low, high = _checked_domain(partition[[0, -1]] if domain is None else domain)
        modes = modes._replace(domain=(low, high) if modes.arithmetic.is_hardware else None)
        task = replace(task, low=low, high=high, modes=modes)
    if not isinstance(partition, str):
        task = _with_points(task, partition)
    if outside == "periodic":  # The upper end is the lower one again.
        task = replace(
            task, exact_at=np.unique(np.where(task.exact_at == task.high, task.low, task.exact_at))
        )
    inside = (
        np.isfinite(task.exact_at)
        if task.modes.reduction
        else (task.low <= task.exact_at) & (task.exact_at <= task.high)
    )
    if not inside.all():
        raise ValueError(
            f"exact_at holds {task.exact_at[inside.argmin()]}, outside ({task.low}, {task.high})"
        )
    return task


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


def _on_whole_line(task: Task, name: str, default_metric: bool) -> Task:
    if task.modes.outside == "periodic":
        raise ValueError(f"outside='periodic' needs a domain; without one {name} has no outside")
    named, modes, weighted = (
        NAMED[name],
        task.modes._replace(outside="extend"),
        task.weight is not None,
    )
    if named.seam and not (name == "exp" and modes.arithmetic.is_hardware):
        metric = RELATIVE if default_metric else task.metric
        if not (metric.relative or weighted):
            raise ValueError(
                f"on the whole real line only the relative error of {name} is bounded; "
                f"error={metric.name!r} needs a domain"
            )
        (low, high), shape = REDUCED_RANGES[name], replace(task.shape, seam=named.seam)
        return replace(
            task,
            low=low,
            high=high,
            metric=metric,
            modes=modes._replace(reduction=name),
            shape=shape,
        )
    if task.metric.relative:
        raise ValueError(
            f"a relative error needs a domain here, because {name} reaches or tends to zero"
        )
    reach = _TAILS_WEIGHTED_TO if weighted else TAILS_EXACT_BEYOND
    reach = max(
        reach, 2 * float(np.abs(np.nan_to_num(task.exact_at, posinf=0, neginf=0)).max(initial=0))
    )
    if named.tails is None:  # The unit has no reduction for exp, and softmax needs only x <= 0.
        shape = replace(task.shape, tails=(Tail(0, 0), None), bounds=named.bounds)
        weight = task.weight or (lambda x: softmax_weight(x) ** (1 + task.metric.squares))
        modes = modes._replace(domain=(-math.inf, 0.0))
        return replace(task, low=-reach, high=0.0, modes=modes, shape=shape, weight=weight)
    left, right = (tail._replace(movable=weighted) for tail in named.tails)
    shape = replace(
        task.shape, tails=(left, right), bounds=task.shape.bounds if weighted else named.bounds
    )
    return replace(task, low=-reach, high=reach, modes=modes, shape=shape)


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


def checked_points(partition: Any) -> Floats:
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
    wanted = np.where([tail is None for tail in task.shape.tails], ends, [-np.inf, np.inf])
    if not np.allclose(points[[0, -1]], wanted, rtol=2e-7, atol=0):
        reason = "the domain's ends" if np.isfinite(wanted).all() else "room for the tails"
        raise ValueError(
            f"partition runs from {points[0]} to {points[-1]}; expected {wanted[0]} to "
            f"{wanted[1]} ({reason})"
        )
    if not np.isfinite(points[1:-1]).all():
        raise ValueError("only the outer two points of partition may be infinite")
    reach = max(-task.low, 2 * float(np.abs(points[1:-1]).max(initial=0)))
    low, high = np.where(np.isinf(wanted), [-reach, reach], ends).tolist()
    partition = np.hstack([low, points[1:-1].clip(low, high), high])
    return replace(task, low=low, high=high, partition=partition)
