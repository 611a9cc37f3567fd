"""The array types and float64 constants that the whole package uses."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Line = tuple[float, float]  # slope, intercept

EPSILON = float(np.finfo(np.float64).eps)
LEAST_NORMAL = float(np.finfo(np.float64).tiny)
