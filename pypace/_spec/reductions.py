"""The interval onto which each of libpace's range reductions maps x."""

import math

REDUCED_RANGES = {
    "exp": (-math.log(2) / 2, math.log(2) / 2),
    "reciprocal": (1.0, 2.0),
    "sqrt": (1.0, 4.0),
    "rsqrt": (1.0, 4.0),
}
