"""How far a table can be from the function that it stands for."""

from typing import Any, NamedTuple

import numpy as np

from pypace._spec.floats import FORMATS

_ROUNDINGS = 4


class Accuracy(NamedTuple):
    """A table's own error, in two parts: that of its fit, and that of its dtype."""

    dtype: str
    max_error: float = 0.0
    relative: bool = False

    def fitted(self, values: Any) -> Any:
        """The error of the fit where the table has these values."""
        return self.max_error * (np.abs(values) if self.relative else np.ones(np.shape(values)))

    def rounding(self, sizes: Any) -> Any:
        """The error of rounding where the magnitudes of a piece's terms add up to these sizes."""
        return _ROUNDINGS * FORMATS[self.dtype].roundoff * sizes


def checked_tolerance(tol: Any) -> float | None:
    if tol is None:
        return None
    if not hasattr(tol, "__float__"):
        raise TypeError(f"tol is {tol!r}; expected a number")
    if not 0 < tol < np.inf:
        raise ValueError(f"tol is {tol}; expected a positive, finite number")
    return float(tol)
