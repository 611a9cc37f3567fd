"""Checks on the samples themselves, whose messages say which one is at fault."""

from typing import Any

import numpy as np

from pypace._runtime.frame import host_values
from pypace._spec.arguments import require_choice
from pypace.fitting._metrics import Metric
from pypace.fitting._task import checked_points
from pypace.fitting._types import Floats
from pypace.fitting.samples._samples import Samples


def checked_samples(x: Any, y: Any, weight: Any, metric: Metric) -> tuple[Samples, tuple[int, ...]]:
    """The samples in the order of x, those without weight included, and the shape of one y."""
    x, y = _finite(x, "x"), _finite(y, "y")
    weight = np.ones(x.size) if weight is None else _finite(weight, "weight")
    for name, array in (("x", x), ("weight", weight), ("y", y)):
        if array.ndim == 0 or (array.ndim > 1 and name != "y"):
            raise ValueError(f"{name} has shape {array.shape}; expected (N,)")
        if len(array) != x.size:
            raise ValueError(f"x has length {x.size}, but {name} has length {len(array)}")
    if x.size == 0 or not 0 < np.ptp(x) < np.inf:
        found = f"runs from {x.min()} to {x.max()}" if x.size else "is empty"
        raise ValueError(f"x {found}; a fit needs at least 2 distinct x, a finite way apart")
    if weight.min() < 0:
        raise ValueError(f"weight[{weight.argmin()}] is {weight.min()}; it must not be negative")
    if not weight.any():
        raise ValueError("every weight is zero")
    if metric.relative and not y.all():
        raise ValueError(f"y{_first(y == 0)} is zero, so it has no relative error")
    if y.size == 0:
        raise ValueError(f"y has shape {y.shape}, so there are no values to fit")
    samples = Samples(x, y.reshape(x.size, -1).T, weight)
    return samples[np.argsort(x)] if (x[1:] < x[:-1]).any() else samples, y.shape[1:]


def _first(found: Any) -> list[int]:
    return [int(k) for k in np.unravel_index(found.argmax(), found.shape)]


def _finite(values: Any, name: str) -> Floats:
    if np.ma.is_masked(values):
        raise ValueError(f"{name}{_first(values.mask)} is masked; leave such samples out")
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        is_float = "float" in str(getattr(values, "dtype", "float"))
        values = host_values(values, name)[0] if is_float else values.tolist()
    array = np.asarray(values)
    if array.dtype.kind in "cmMSU":
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers")
    array = array.astype(np.float64, copy=False)
    if (bad := ~np.isfinite(array)).any():
        raise ValueError(f"{name}{_first(bad)} is {array[bad][0]}; samples must be finite")
    return array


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
