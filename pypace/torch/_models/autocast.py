"""The casts that autocast would have made for a call that is replaced."""

from __future__ import annotations

import functools

import torch

_OPERATORS = {
    **{name: name for name in ("exp", "rsqrt", "reciprocal", "softplus")},
    **{name: name for name in ("layer_norm", "rms_norm", "group_norm")},
    "softmax": "softmax.int",
    "pow": "pow.Tensor_Scalar",
    "rdiv": "reciprocal",
}


@functools.cache
def _has_gpu_policy(operator: str) -> bool:
    """The dispatcher is asked, since the list grows from release to release."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "AutocastCUDA")


def widens(function: str, x: torch.Tensor) -> bool:
    """Whether the function would get x in float32."""
    return (
        x.is_cuda
        and x.dtype.itemsize == 2
        and torch.is_autocast_enabled("cuda")
        and function in _OPERATORS
        and _has_gpu_policy(_OPERATORS[function])
    )


def narrowed(x: torch.Tensor) -> torch.Tensor:
    """x as a matrix product would get it."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
