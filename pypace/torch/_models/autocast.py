"""The casts that autocast would have made for a call that is replaced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pypace._frameworks.torch import _private

_OPERATORS = {
    **{name: name for name in ("exp", "rsqrt", "reciprocal", "softplus")},
    **{name: name for name in ("layer_norm", "rms_norm", "group_norm")},
    "softmax": "softmax.int",
    "pow": "pow.Tensor_Scalar",
    "rdiv": "reciprocal",
}


def widens(function: str, x: torch.Tensor) -> bool:
    """Whether the function would get x in float32."""
    return (
        x.is_cuda
        and torch.is_autocast_enabled("cuda")
        and x.dtype in (torch.float16, torch.bfloat16)
        and function in _OPERATORS
        and _private.gpu_autocast_widens(_OPERATORS[function])
    )


def without(function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Calls a function on x with autocast off, since x has been cast already."""
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return function(x, *args, **kwargs)
    with torch.autocast(device, enabled=False):
        return function(x, *args, **kwargs)


def narrowed(x: torch.Tensor) -> torch.Tensor:
    """x as a matrix product would get it."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
