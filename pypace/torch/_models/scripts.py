"""Finds the TorchScript that a model may call, which no function mode sees."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pypace._frameworks.torch._private import is_script


def scripts_in(module: torch.nn.Module, name: str) -> list[str]:
    """The TorchScript that a module is, or reaches from its attributes and its class's methods."""
    if is_script(module):
        return [name or "the model"]
    if not hasattr(torch.jit, "script"):
        return []
    owner: type = type(module)
    return sorted({*_reached(filter(callable, vars(module).values())), *_reached_by_class(owner)})


@functools.lru_cache(maxsize=1024)
def _reached_by_class(owner: type) -> frozenset[str]:
    return frozenset(_reached(_members(owner)))


def _members(owner: type) -> list[Any]:
    bases = [base for base in owner.__mro__ if not _is_pytorchs(base)]
    return [value for base in bases for value in vars(base).values()]


def _is_pytorchs(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] == "torch"


def _reached(roots: Iterable[Any]) -> Iterator[str]:
    """Follows the names in Python code, as far as one function beyond the file of each root."""
    pending: list[tuple[Any, str | None]] = [(root, None) for root in roots]
    seen: dict[int, Any] = {}
    while pending:
        value, home = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_script(value):
            yield str(getattr(value, "name", type(value).__name__))
        elif isinstance(value, functools.partial):
            pending.append((value.func, home))
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            pending.append((value.__func__, home))
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            pending.append((vars(value).get("forward"), home))
        elif isinstance(value, types.FunctionType) and not _is_pytorchs(value):
            value = inspect.unwrap(value)
            is_home = home in (None, value.__module__)
            for named in _named_in(value) if inspect.isfunction(value) else ():
                if is_home or is_script(named):
                    pending.append((named, value.__module__))


def _named_in(function: types.FunctionType) -> Iterator[Any]:
    """The globals, attributes of imported modules and closed-over values that it may use."""
    codes, names = [function.__code__], set[str]()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # The cell is not empty.
            values.append(cell.cell_contents)
    for value in values:
        if isinstance(value, types.ModuleType):
            yield from map(vars(value).get, names)
        else:
            yield value
