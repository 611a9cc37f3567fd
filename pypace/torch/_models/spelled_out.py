"""Modules that spell one function out in several steps, and the single call that replaces them.

A GELU that is made of `tanh` should get GELU's table, and an RMS norm should be one kernel rather
than eight. A module is recognized by what it computes, once its class's name has raised the hope.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

_ACTIVATION_CLASS = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
_NORM_CLASS = re.compile("norm", re.IGNORECASE)
_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "mish")
_WEIGHTINGS = ("after rounding", "before rounding", "plus one")


class Activation:
    """Replaces the `forward` of a module that computes a named activation."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = name, options

    def fits(self, module: Module, x: Any) -> bool:
        """Whether the module still has the options with which it was recognized."""
        return all([getattr(module, name) == value for name, value in self.options.items()])  # noqa: C419

    def __call__(self, module: Module, x: Tensor) -> Tensor:
        if self.name == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        return getattr(functional, self.name)(x)  # type: ignore[no-any-return]


class Norm:
    """Replaces the `forward` of a module that computes an RMS norm, and rounds where it does."""

    def __init__(self, eps_name: str, weighting: str) -> None:
        self.eps_name, self.weighting = eps_name, weighting

    def fits(self, module: Any, x: Any) -> bool:
        """Whether the call is of the usual sort. Modules differ in how they mix dtypes."""
        weight = module.weight
        if not isinstance(x, Tensor) or x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
            return False
        if x.dtype == torch.float32:
            return True
        return x.dtype != torch.float64 and not torch.is_autocast_enabled("cuda")

    def __call__(self, module: Any, x: Tensor, norm: Callable[..., Tensor] = torch.rms_norm) -> Any:
        weight, eps = module.weight, getattr(module, self.eps_name)
        if self.weighting == "plus one":
            weight = 1 + weight.float()
        elif self.weighting == "after rounding" and x.dtype != torch.float32:
            return weight * norm(x, weight.shape, None, eps)
        return norm(x, weight.shape, weight, eps).to(x.dtype)


def recognize(module: Module, kinds: Collection[str]) -> Activation | Norm | None:
    """The replacement for a module that turns out to compute one function of these kinds."""
    kind = type(module)
    is_activation = "activation" in kinds and _ACTIVATION_CLASS.search(kind.__name__)
    is_norm = "norm" in kinds and _NORM_CLASS.search(kind.__name__)
    if not (is_activation or is_norm) or kind.__module__.startswith("torch."):
        return None
    if [*module.children(), *module.buffers()]:
        return None
    parameters = [name for name, _ in module.named_parameters()]
    options = {
        name: value
        for name, value in vars(module).items()
        if name != "training" and not name.startswith("_") and not callable(value)
    }
    if is_norm and parameters == ["weight"] and [*map(type, options.values())] == [float]:
        return _norm(kind, *options)  # type: ignore[arg-type]
    has_plain_options = all(
        isinstance(value, float | int | str | None) for value in options.values()
    )
    if is_activation and not parameters and has_plain_options and not options.get("inplace"):
        magnitudes = torch.logspace(-2, 4, 61, dtype=torch.float64, device="cpu")
        x = torch.cat([-magnitudes, magnitudes])
        y = _result(lambda: copy.deepcopy(module), x)
        for activation in (Activation(name, options) for name in _ACTIVATIONS):
            if y is not None and torch.allclose(y, activation(module, x), 1e-5, 1e-5):
                return activation
    return None


@functools.lru_cache(maxsize=1024)
def _norm(kind: type[Module], eps_name: str) -> Norm | None:
    """Compares a new module of the class with each way of weighting, to the bit in bfloat16."""
    numbers = torch.arange(3 * 5 * 64, device="cpu").sin().bfloat16()
    x, twin = numbers.view(3, 5, 64) + 0.5, kind.__new__(kind)
    Module.__init__(twin)
    twin.weight = torch.nn.Parameter(3 * numbers[7:71])
    setattr(twin, eps_name, 0.25)

    def exact(x: Tensor, _: Any, weight: Tensor | None, eps: float) -> Tensor:
        y = x.float() * (x.float().pow(2).mean(-1, keepdim=True) + eps).rsqrt()
        return (y if weight is None else y * weight).to(x.dtype)

    y = _result(lambda: twin, x)
    norms = [Norm(eps_name, weighting) for weighting in _WEIGHTINGS]
    return next((norm for norm in norms if y is not None and y.equal(norm(twin, x, exact))), None)


def _result(make: Callable[[], Module], x: Tensor) -> Tensor | None:
    """A throwaway module's result, if it is like x, leaves x alone and is the same in training."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            twin, probe = make(), x.clone()
            y: Tensor = twin.eval().forward(probe)
            is_alike = y.shape == x.shape and y.dtype == x.dtype and probe.equal(x)
            return y if is_alike and y.equal(twin.train().forward(probe)) else None
        except Exception:  # It wants other arguments, so its steps are replaced one by one.
            return None
