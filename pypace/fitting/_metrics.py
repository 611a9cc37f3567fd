"""The metrics: the measures of error that a fit can minimise."""

from dataclasses import dataclass

import numpy as np

from pypace._spec.arguments import require_choice
from pypace.fitting._types import LEAST_NORMAL, Floats, Indices


@dataclass(frozen=True)
class Metric:
    name: str
    relative: bool = False
    """Whether each error is divided by |f|."""
    squares: bool = False
    """Whether errors add up as squares. Otherwise only the largest counts (minimax)."""

    @property
    def peak(self) -> "Metric":
        """The metric of `max_error`."""
        return ABSOLUTE if self.squares else self

    def order(self, degree: int) -> float:
        """The power of a narrow piece's width to which its error is proportional."""
        return degree + (1.5 if self.squares else 1.0)

    def factors(self, y: Floats) -> Floats:
        """What the errors at these values of f are multiplied by."""
        return 1 / np.maximum(np.abs(y), LEAST_NORMAL) if self.relative else np.ones(y.shape)

    def total(self, errors: Floats, axis: int = -1) -> Floats:
        """The joint error of the nodes or pieces along an axis."""
        return np.asarray(np.linalg.norm(errors, 2 if self.squares else np.inf, axis=axis))

    def totals(self, errors: Floats, starts: Indices) -> Floats:
        """The joint error of each run along the last axis. The runs begin at `starts`."""
        if self.squares:
            return np.sqrt(np.add.reduceat(errors * errors, starts, axis=-1))
        return np.maximum.reduceat(errors, starts, axis=-1)


ABSOLUTE = Metric("abs")
RELATIVE = Metric("rel", relative=True)
LEAST_SQUARES = Metric("l2", squares=True)
METRICS = {metric.name: metric for metric in (ABSOLUTE, RELATIVE, LEAST_SQUARES)}


def metric_named(name: str) -> Metric:
    require_choice(name, METRICS, "error")
    return METRICS[name]
