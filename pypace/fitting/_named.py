"""The functions that `fit` knows by name, and how each is carried to the whole real line."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from pypace.fitting._shape import Seam, Tail
from pypace.fitting._types import Floats, Function

TAILS_EXACT_BEYOND = 48.0  # Past this |x|, every activation equals its asymptote in float64.


@dataclass(frozen=True)
class Named:
    function: Function
    tails: tuple[Tail, Tail] | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The range that its table must stay in."""
    seam: Seam | None = None
    """The seam of its range reduction, if it has no tails."""


def softmax_weight(x: Floats) -> Floats:
    """How much an error in exp(x) matters to softmax.

    The KL divergence adds up e^2 / exp(x) over a row, which asks for exp(-x / 2), and a little more
    because small values are the most common. Below -15 a long row adds up to almost nothing.
    """
    return np.exp(-0.6 * np.maximum(x, -15))


def _gelu_tanh(x: Floats) -> Floats:
    # (1 + tanh(u)) / 2 is expit(2u), which does not cancel for negative x.
    return np.asarray(x * special.expit(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


_ZERO, _ONE, _MINUS_ONE, _IDENTITY = Tail(0, 0), Tail(0, 1), Tail(0, -1), Tail(1, 0)
_POSITIVE = (0, math.inf)
_RAMP = (_ZERO, _IDENTITY)

NAMED = {
    "gelu": Named(lambda x: x * special.ndtr(x), _RAMP),
    "gelu_tanh": Named(_gelu_tanh, _RAMP),
    "silu": Named(lambda x: x * special.expit(x), _RAMP),
    "sigmoid": Named(special.expit, (_ZERO, _ONE), (0, 1)),
    "tanh": Named(np.tanh, (_MINUS_ONE, _ONE), (-1, 1)),
    "erf": Named(special.erf, (_MINUS_ONE, _ONE), (-1, 1)),
    "softplus": Named(lambda x: np.logaddexp(0, x), _RAMP, _POSITIVE),
    "mish": Named(lambda x: x * np.tanh(np.logaddexp(0, x)), _RAMP),
    "elu": Named(
        lambda x: np.where(x > 0, x, np.expm1(x)), (_MINUS_ONE, _IDENTITY), (-1, math.inf)
    ),
    "relu": Named(lambda x: np.maximum(x, 0), _RAMP, _POSITIVE),
    "leaky_relu": Named(lambda x: np.maximum(x, 0.01 * x), (Tail(0.01, 0), _IDENTITY)),
    "hardswish": Named(lambda x: x * (np.clip(x + 3, 0, 6) / 6), _RAMP),
    "exp": Named(np.exp, bounds=_POSITIVE, seam=Seam(2, 1)),
    "reciprocal": Named(np.reciprocal, seam=Seam(0.5, 2)),
    "sqrt": Named(np.sqrt, seam=Seam(2, 4)),
    "rsqrt": Named(lambda x: 1 / np.sqrt(x), seam=Seam(0.5, 4)),
}
