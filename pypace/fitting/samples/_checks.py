"""Checks on the samples themselves, whose messages say which one is at fault."""

from typing import Any

import numpy as np

from pypace._runtime.frame import host_values
from pypace._spec.arguments import require_choice
from pypace.fitting._metrics import Metric
from pypace.fitting._task import checked_points
from pypace.fitting._types import Floats
from pypace.fitting.samples._samples import Samples


def checked_samples(x: Any, y: Any, weight: Any, metric: Metric) -> Samples:
    """The samples in the order of x, those without weight included."""
    x, y = _column(x, "x"), _column(y, "y")
    weight = np.ones(x.size) if weight is None else _column(weight, "weight")
    for name, column in (("y", y), ("weight", weight)):
        if column.size != x.size:
            raise ValueError(f"x has length {x.size}, but {name} has length {column.size}")
    if x.size == 0 or not 0 < np.ptp(x) < np.inf:
        found = f"runs from {x.min()} to {x.max()}" if x.size else "is empty"
        raise ValueError(f"x {found}; a fit needs at least 2 distinct x, a finite way apart")
    if weight.min() < 0:
        raise ValueError(f"weight[{weight.argmin()}] is {weight.min()}; it must not be negative")
    if not weight.any():
        raise ValueError("every weight is zero")
    if metric.relative and not y.all():
        raise ValueError(f"y[{np.abs(y).argmin()}] is zero, so it has no relative error")
    samples = Samples(x, y, weight)
    return samples[np.argsort(x)] if (x[1:] < x[:-1]).any() else samples


def _column(values: Any, name: str) -> Floats:
    if np.ma.is_masked(values):
        raise ValueError(f"{name}[{values.mask.argmax()}] is masked; leave such samples out")
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack__"):
        array = np.asarray(values.get() if hasattr(values, "__cuda_array_interface__") else values)
        if array.dtype.kind in "cmMSU":
            raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers")
    else:
        array = host_values(values * 1.0, name)[0]  # the product makes integers floats
    column = array.astype(np.float64, copy=False)
    if column.ndim != 1:
        raise ValueError(f"{name} has shape {column.shape}; expected (N,)")
    if not (finite := np.isfinite(column)).all():
        index = finite.argmin()
        raise ValueError(f"{name}[{index}] is {column[index]}; samples must be finite")
    return column


def checked_partition(partition: Any, pieces: int | None, x: Floats) -> str | Floats:
    if isinstance(partition, str):
        require_choice(partition, ("optimal", "uniform"), "partition")
        return partition
    points = checked_points(partition)
    if not (np.isfinite(points).all() and points[0] <= x[0] and x[-1] <= points[-1]):
        raise ValueError(
            f"partition runs from {points[0]} to {points[-1]}; expected finite points that cover "
            f"the samples, from {x[0]} to {x[-1]}"
        )
    if pieces is not None and pieces < points.size - 1:
        raise ValueError(f"pieces is {pieces}, but the points in partition make {points.size - 1}")
    return np.unique(points)


def require_enough(x: Floats, points: Floats, degree: int, smooth: int) -> None:
    """Raises ValueError if some run of pieces has more coefficients than these distinct x decide.

    This is Schoenberg and Whitney's condition: each B-spline needs an x of its own where it is not
    zero.
    """
    knots = np.pad(points.repeat(degree - smooth), smooth + 1, "edge")
    low, high = knots[: -degree - 1], knots[degree + 1 :]
    k = np.arange(low.size)
    # Only a B-spline that jumps at an end of its support is not zero there.
    first = np.where(
        low == knots[degree:-1], np.searchsorted(x, low), np.searchsorted(x, low, "right")
    )
    stop = np.where(knots[1 : low.size + 1] == points[-1], x.size, np.searchsorted(x, high))
    if (short := np.maximum.accumulate(first - k) + k >= stop).any():
        last = int(short.argmax())
        start = int((first - k)[: last + 1].argmax())
        raise ValueError(
            f"too few distinct x between {low[start]:g} and {high[last]:g} to decide pieces of "
            f"degree {degree}; only samples with a weight above zero count"
        )
