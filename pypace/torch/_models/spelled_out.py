"""Modules that compute one function, and the single rule that replaces their `forward`.

A GELU that is spelled out from `tanh` should get GELU's table, and an RMS norm should be one kernel
rather than eight. Such a module is recognized by what it computes, if its class's name suggests it.
It then needs no function mode, which also saves most of a small call's time.
"""

from __future__ import annotations

import abc
import copy
import functools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pypace.torch._models.rules import Call
from pypace.torch._models.tables import EXACT

_ACTIVATION_CLASS = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
_NORM_CLASS = re.compile("norm", re.IGNORECASE)
_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "mish")


class Whole(abc.ABC):
    """Replaces the `forward` of a module that computes one function of one tensor."""

    kind: str

    @abc.abstractmethod
    def __call__(self, call: Call, module: Any, x: Tensor) -> Tensor | None:
        """The result for dense floats, or None if this call has to be followed step by step."""


class _Activation(Whole):
    kind = "activation"

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = name, options

    def __call__(self, call: Call, module: Any, x: Tensor) -> Tensor | None:
        for name, value in self.options.items():
            if getattr(module, name) != value:  # It has changed since it was recognized.
                return None
        return call.table(self.name, x)


def _is_usual(x: Tensor, weight: Tensor | None, eps: float) -> bool:
    """Whether a norm's call is one on which all agree. They differ in how they mix dtypes."""
    if weight is None or x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return False
    if x.dtype != torch.float32 and (x.dtype == torch.float64 or torch.is_autocast_enabled("cuda")):
        return False
    return 0 <= eps < math.inf


class _LayerNorm(Whole):
    kind = "norm"

    def __call__(self, call: Call, module: Any, x: Tensor) -> Tensor | None:
        weight, eps = module.weight, module.eps
        return (
            call.normalize(x, weight, module.bias, eps, True) if _is_usual(x, weight, eps) else None
        )


class _RMSNorm(Whole):
    kind = "norm"

    def __init__(self, eps_name: str, adds_one: bool) -> None:
        self.eps_name, self.adds_one = eps_name, adds_one

    def __call__(self, call: Call, module: Any, x: Tensor) -> Tensor | None:
        weight, eps = module.weight, getattr(module, self.eps_name)
        if not _is_usual(x, weight, eps):
            return None
        y = call.normalize(x, 1 + weight.float() if self.adds_one else weight, None, eps, False)
        call.function = "rsqrt"  # Records name the function that the module's code calls.
        return y


def recognize(module: Module, kinds: Collection[str]) -> Whole | None:
    """The replacement for a module that turns out to compute one function of these kinds."""
    kind = type(module)
    is_activation = "activation" in kinds and _ACTIVATION_CLASS.search(kind.__name__)
    is_norm = "norm" in kinds and _NORM_CLASS.search(kind.__name__)
    if not (is_activation or is_norm) or [*module.children(), *module.buffers()]:
        return None
    if kind is torch.nn.LayerNorm:
        return _LayerNorm()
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
        for name in _ACTIVATIONS:
            if y is not None and torch.allclose(y, EXACT[name](x), 1e-5, 1e-5):
                return _Activation(name, options)
    return None


@functools.lru_cache(maxsize=1024)
def _norm(kind: type[Module], eps_name: str) -> Whole | None:
    """Tries a new module of the class. Some, such as Gemma's, add one to their weight."""
    numbers = torch.arange(3 * 5 * 64, device="cpu").sin().float()
    x = (numbers.view(3, 5, 64) + 0.5) * torch.logspace(-2, 3, 5, device="cpu").float()[:, None]
    weight, eps, twin = 3 * numbers[7:71], 0.25, kind.__new__(kind)
    Module.__init__(twin)
    twin.weight = torch.nn.Parameter(weight.clone())
    setattr(twin, eps_name, eps)
    y = _result(lambda: twin, x)
    if y is None or _result(twin.bfloat16, x.bfloat16()) is None:
        return None
    normalized = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    for adds_one in False, True:
        if torch.allclose(y, normalized * (weight + adds_one), 1e-5, 1e-6):
            return _RMSNorm(eps_name, adds_one)
    return None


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
