"""Modules that a function mode cannot see as they are, and the `forward` that they get meanwhile.

Those are activations spelled out from tanh, erf or sigmoid, and compiled modules. The stand-in
changes nothing for a thread that is not approximating.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module, functional

_ACTIVATION_NAME = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
_WHOLE_ACTIVATIONS: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (
    functional.gelu,
    functools.partial(functional.gelu, approximate="tanh"),
    functional.silu,
    functional.mish,
)
_lock = threading.Lock()


def is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules


def _whole_activation(module: Module) -> Callable[..., Any] | None:
    """The function that a module with an activation's name turns out to compute."""
    kind = type(module)
    if (
        kind.__module__.startswith("torch.")
        or not _ACTIVATION_NAME.search(kind.__name__)
        or getattr(module, "inplace", False)
        or module._modules
        or module._parameters
    ):
        return None
    with torch.no_grad(), torch._C.DisableTorchFunction(), torch.random.fork_rng(devices=[]):
        magnitudes = torch.logspace(-2, 4, 61, dtype=torch.float64, device="cpu")
        x = torch.cat([-magnitudes, magnitudes])
        try:
            probe, twin = x.clone(), copy.deepcopy(module)
            # It may hold a dropout, and change its mode within the block.
            y, in_training = twin.eval().forward(probe), twin.train().forward(probe)
            matches = [f for f in _WHOLE_ACTIVATIONS if torch.allclose(y, f(x), 1e-5, 1e-5)]
            is_plain = y.shape == x.shape and probe.equal(x) and torch.allclose(y, in_training)
            return matches[0] if matches and is_plain else None
        except Exception:  # it wants other arguments, so its steps are replaced one by one
            return None


class _StandIn:
    """Stands in for a module's `forward` for as long as any thread uses it."""

    def __init__(
        self, module: Module, replacement: Callable[..., Any], is_wanted: Callable[[Module], bool]
    ) -> None:
        self.module, self.replacement, self.is_wanted = module, replacement, is_wanted
        self.original, self.was_own = module.forward, "forward" in vars(module)
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_wanted(self.module):
            return self.original(*args, **kwargs)
        if isinstance(self.replacement, Module):
            return self.replacement(*args, **kwargs)
        if len(args) + len(kwargs) != 1:
            return self.original(*args, **kwargs)
        return self.replacement(*args, *kwargs.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made meanwhile gets its own `forward`."""
        if self.was_own:
            return functools.partial, (self.original,)
        return functools.partial, (type(self.module).forward, self.module)


def find(modules: Iterable[Module]) -> list[tuple[Module, Callable[..., Any]]]:
    """The modules that need a stand-in, each with what replaces it."""
    pairs: Iterable[tuple[Module, Any]] = (
        (m, m._orig_mod if is_compiled(m) else _whole_activation(m)) for m in modules
    )
    return [(module, replacement) for module, replacement in pairs if replacement is not None]


@contextlib.contextmanager
def installed(
    found: list[tuple[Module, Callable[..., Any]]], is_wanted: Callable[[Module], bool]
) -> Iterator[None]:
    """`is_wanted` says whether the calling thread is approximating a module."""
    stand_ins = []
    with _lock:
        for module, replacement in found:
            if not isinstance(vars(module).get("forward"), _StandIn):
                vars(module)["forward"] = _StandIn(module, replacement, is_wanted)
            stand_ins.append(vars(module)["forward"])
            stand_ins[-1].users += 1
    try:
        yield
    finally:
        with _lock:
            for stand_in in stand_ins:
                stand_in.users -= 1
                if not stand_in.users and vars(stand_in.module).get("forward") is stand_in:
                    del vars(stand_in.module)["forward"]
                    if stand_in.was_own:
                        vars(stand_in.module)["forward"] = stand_in.original
