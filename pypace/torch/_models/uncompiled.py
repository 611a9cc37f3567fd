"""Turns `torch.compile` off for the threads that are approximating, and for no other."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_lock = threading.Lock()
SELF_COMPILING = ("flex_attention", "cond", "while_loop", "scan", "associative_scan", "map_impl")
"""The higher-order operators that PyTorch compiles even when nobody asks."""


class _Stance:
    """`torch.compiler.set_stance` would hold for the whole process. This answers by thread."""

    def __init__(self, shared: Any, is_wanted: Callable[[], bool]) -> None:
        self.shared, self.is_wanted, self.users = shared, is_wanted, 0

    def __getattr__(self, name: str) -> Any:
        is_eager = name == "stance" and self.is_wanted()
        return "force_eager" if is_eager else getattr(self.shared, name)


@contextlib.contextmanager
def installed(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """`is_wanted` says whether the calling thread is approximating."""
    dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
    if not hasattr(dynamo, "_stance"):  # nothing is compiled yet, or PyTorch is older than 2.6
        yield
        return
    with _lock:
        if not isinstance(dynamo._stance, _Stance):
            dynamo._stance = _Stance(dynamo._stance, is_wanted)
        stance = dynamo._stance
        stance.users += 1
    try:
        yield
    finally:
        with _lock:
            stance.users -= 1
            if not stance.users and dynamo._stance is stance:
                dynamo._stance = stance.shared


@functools.cache
def captured(operator: Any) -> Callable[..., Any]:
    """One of `SELF_COMPILING` as PyTorch runs it, finding the tensors its functions close over.

    Uncompiled, those would get no gradient.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    compiled = torch.compile(call, backend="eager", fullgraph=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        if operator.name() == "flex_attention":
            args = args[:7]  # the rest is for those tensors, and Dynamo fills it in
        with torch._dynamo.utils.disable_cache_limit():
            return compiled(*args, **kwargs)

    return run
