"""The array types and float64 constants that the whole package uses."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Function = Callable[[Floats], Floats]
"""A function that acts on each element of an array of any shape."""

EPSILON = float(np.finfo(np.float64).eps)
LEAST_NORMAL = float(np.finfo(np.float64).tiny)
