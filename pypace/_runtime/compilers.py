"""Keeps torch.compile out of code that it cannot follow, without importing PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_traced(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: it runs once, while the graph is made."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def not_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, so that NumPy code is not turned into PyTorch's."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        return (function if disable is None else disable(function))(*args, **kwargs)

    return cast(_Function, wrapper)
