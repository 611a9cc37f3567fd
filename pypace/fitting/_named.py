"""The functions that `fit` knows by name, and how each is carried to the whole real line."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from pypace.fitting._types import Floats, Line

TAILS_EXACT_BEYOND = 48.0  # |x| past which every activation is its asymptote, to float64


@dataclass(frozen=True)
class Named:
    function: Callable[[Floats], Floats]
    tails: tuple[Line, Line] | None = None  # the others have range reduction


def _gelu_tanh(x: Floats) -> Floats:
    # (1 + tanh(u)) / 2 is expit(2u), which does not cancel for negative x.
    return np.asarray(x * special.expit(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


_ZERO, _ONE, _MINUS_ONE, _IDENTITY = (0.0, 0.0), (0.0, 1.0), (0.0, -1.0), (1.0, 0.0)
_RAMP = (_ZERO, _IDENTITY)

NAMED = {
    "gelu": Named(lambda x: x * special.ndtr(x), _RAMP),
    "gelu_tanh": Named(_gelu_tanh, _RAMP),
    "silu": Named(lambda x: x * special.expit(x), _RAMP),
    "sigmoid": Named(special.expit, (_ZERO, _ONE)),
    "tanh": Named(np.tanh, (_MINUS_ONE, _ONE)),
    "erf": Named(special.erf, (_MINUS_ONE, _ONE)),
    "softplus": Named(lambda x: np.logaddexp(0, x), _RAMP),
    "mish": Named(lambda x: x * np.tanh(np.logaddexp(0, x)), _RAMP),
    "elu": Named(lambda x: np.where(x > 0, x, np.expm1(x)), (_MINUS_ONE, _IDENTITY)),
    "relu": Named(lambda x: np.maximum(x, 0), _RAMP),
    "leaky_relu": Named(lambda x: np.maximum(x, 0.01 * x), ((0.01, 0.0), _IDENTITY)),
    "hardswish": Named(lambda x: x * (np.clip(x + 3, 0, 6) / 6), _RAMP),
    "exp": Named(np.exp),
    "reciprocal": Named(np.reciprocal),
    "sqrt": Named(np.sqrt),
    "rsqrt": Named(lambda x: 1 / np.sqrt(x)),
}
