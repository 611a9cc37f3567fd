"""Makes a module enter its scope whenever one of its methods runs.

An `Entry` in the module's `__dict__` stands in for the method. Unlike a hook it also catches
`module.forward(x)` and `module.encode(x)`, and unlike a subclass it leaves the module's type alone.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pypace._frameworks.torch import _private
from pypace._runtime.compilers import not_compiled
from pypace.torch._models import checkpoints
from pypace.torch._models.mode import NOT_COMPILED, Mode, resumer
from pypace.torch._models.scope import Scope
from pypace.torch._models.threads import thread, within
from pypace.torch._module import PwPA

# Modules of exactly these classes make no call that a recipe covers, so they need no scope.
_PLAIN_CLASSES = frozenset(
    [
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.Dropout, nn.Identity),
        *(nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, PwPA),
    ]
)
_WITH_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_NOT_COMPUTATION = re.compile(r"__.*|_?(init|reset)_(weights|parameters)")
_TOO_OLD = "compiling a converted model needs PyTorch 2.11 or later"
_lock = threading.Lock()


class Entry:
    """Stands in for one method of one module.

    Attributes:
        own: What the module's `__dict__` held under the method's name before, or None.
        samples: Whether the method only picks tokens from the model's output, and stays exact.
        lasting: The scope that `convert` has given the module, alone in a tuple, or else ().
        users: The number of blocks that need the entry, in all threads.
    """

    def __init__(self, module: nn.Module, name: str, samples: bool) -> None:
        self.module, self.name, self.samples = module, name, samples
        self.own = vars(module).get(name)
        self.lasting: tuple[Scope, ...] = ()
        self.users = 0
        self.has_fast_path = name == "forward" and isinstance(module, _WITH_FAST_PATHS)
        self.__setstate__({})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, name, scopes = self.module, self.name, self.lasting
        if is_dynamo_compiling() and (_private.IS_BEFORE_2_11 if scopes else thread.blocks):
            _private.break_graph(_TOO_OLD if scopes else NOT_COMPILED)
            return not_compiled(_again)(self, args, kwargs)
        mode: Mode | None = _private.innermost_function_mode(Mode)
        if not scopes and thread.blocks:
            scopes = _scopes_in_blocks(module, mode)
        if self.own is None and name == "forward" and len(args) + len(kwargs) == 1:
            result = _as_a_whole(module, scopes, mode, *args, *kwargs.values())
            if result is not None:
                return result
        method = self.own or functools.partial(getattr(type(module), name), module)
        if not scopes or (self.samples and mode is None):
            return method(*args, **kwargs)
        if self.has_fast_path and is_dynamo_compiling() and not module.training:
            method = functools.partial(_private.off_the_fast_path, method)

        is_outermost = mode is None
        if mode is None:
            mode = Mode((), name)
            mode.__enter__()  # type: ignore[no-untyped-call]
        outer_scopes, outer_method, outer_marks = mode.scopes, mode.method, mode.marks
        # A checkpoint may run this module again on its own, so it gets no marks from its caller.
        is_same_module = len(outer_scopes) > 0 and outer_scopes[0].tables is scopes[0].tables
        mode.scopes, mode.method = () if self.samples else scopes, name
        mode.marks = outer_marks if is_same_module else None
        try:
            result = method(*args, **kwargs)
        finally:
            if mode.hidden:
                mode.report_hidden()
            marks = mode.marks
            mode.scopes, mode.method, mode.marks = outer_scopes, outer_method, outer_marks
            if is_outermost:
                mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        if is_same_module:
            mode.marks = marks
        elif marks is not None and not is_outermost:
            mode.mark(result, marks.of(result))
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # `inspect.signature` and its users read the arguments from this.
        function = getattr(type(self.module), self.name)
        self.__wrapped__ = self.own or types.MethodType(function, self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__"):
            hint = "; TorchScript cannot take it, so use torch.export" * (name == "__globals__")
            raise AttributeError(f"a method of a model on tables has no {name}{hint}")
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a converted model is converted, and one that is made in a block is exact."""
        if self.lasting:
            return _blank_entry, (type(self).__name__,), {**vars(self), "__wrapped__": None}
        if self.own is not None:
            return functools.partial, (self.own,)
        return functools.partial, (getattr(type(self.module), self.name), self.module)

    def remove(self) -> None:
        """Gives the module its method back. If another has wrapped the entry, it stays, idle."""
        self.lasting, attributes = (), vars(self.module)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            if self.own is not None:
                attributes[self.name] = self.own


def _again(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Starts a call afresh, once its entry has left the compiler."""
    mode = _private.innermost_function_mode(Mode)
    checkpoints.carry(checkpoints.beyond_entry(sys._getframe()), functools.partial(resumer, mode))
    return entry(*args, **kwargs)


def _as_a_whole(module: nn.Module, scopes: tuple[Scope, ...], mode: Mode | None, x: Any) -> Any:
    """The result of a module that computes one function, or None if its `forward` has to run."""
    for scope in scopes:
        if scope.whole is not None:
            run = scope.run_whole
            return run(module, x) if mode is None else mode.aside(run, module, x)
    return None


@functools.cache
def _entry_class(label: str) -> type[Entry]:
    """An `Entry` with code of its own, since `torch.compile` limits the graphs of each code."""
    call: Any = Entry.__call__
    code = call.__code__.replace(co_name=checkpoints.ENTRY_NAME + label)
    return type(label, (Entry,), {"__call__": types.FunctionType(code, call.__globals__)})


def _blank_entry(label: str) -> Entry:
    return object.__new__(_entry_class(label))


def _scopes_in_blocks(module: nn.Module, mode: Mode | None) -> tuple[Scope, ...]:
    key = id(module)
    scopes = [block.scopes[key] for block in thread.active_blocks() if key in block.scopes]
    # A reentrant checkpoint turns gradients off, but forward mode too, which `no_grad` does not.
    if mode is not None and (torch.is_grad_enabled() or not _private.is_forward_mode_enabled()):
        mode.has_gradients = True
    # The blocks may be over by the time that a checkpoint calls the module again.
    if scopes and (mode is None or mode.has_gradients):
        checkpoints.carry(sys._getframe(2), functools.partial(resumer, mode))
    return tuple(scopes)


@functools.lru_cache(maxsize=4096)
def _methods(kind: type) -> dict[str, bool]:
    """The names of a class's methods that may compute for the model, and whether each samples."""
    methods = {"forward": False}
    # Model hubs' base classes have hundreds of methods that load, save and configure.
    hub_bases = {b for base in kind.__mro__ if _is_hub_class(base) for b in base.__mro__}
    for base in kind.__mro__:
        if "generate" in vars(base) and not issubclass(base, nn.Module):
            methods.setdefault("generate", True)
        elif base not in hub_bases and base.__module__.partition(".")[0] != "torch":
            for name in vars(base):
                if not hasattr(nn.Module, name) and not _NOT_COMPUTATION.fullmatch(name):
                    methods.setdefault(name, False)
    return {n: s for n, s in methods.items() if inspect.isfunction(inspect.getattr_static(kind, n))}


def _is_hub_class(base: type) -> bool:
    return "save_pretrained" in vars(base) and "forward" not in vars(base)


def needs_scope(module: nn.Module) -> bool:
    is_plain = type(module) in _PLAIN_CLASSES and "forward" not in vars(module)
    return not (is_plain or _private.is_compiled_wrapper(module) or _private.is_script(module))


def install(module: nn.Module) -> list[Entry]:
    """The entries of a module's methods, which are put in place if they are not yet."""
    attributes, entries = vars(module), []
    for name, samples in _methods(type(module)).items():  # type: ignore[arg-type]
        own = attributes.get(name)
        if not isinstance(own, Entry) and (name not in attributes or callable(own)):
            kind = _entry_class(f"{type(module).__name__}_{name}")
            own = attributes[name] = kind(module, name, samples)
        if isinstance(own, Entry):
            entries.append(own)
    return entries


class Block:
    """Scopes that hold for a while, in the threads that enter the block."""

    def __init__(self, modules: dict[str, nn.Module], scope_of: Callable[..., Scope]) -> None:
        self._modules = [module for module in modules.values() if needs_scope(module)]
        self.scopes = {id(m): scope_of(name, m) for name, m in modules.items() if needs_scope(m)}
        self._entries: list[Entry] = []
        self._users = 0

    @contextlib.contextmanager
    def entered(self, alone: bool = False) -> Iterator[None]:
        """Puts the calling thread in the block. `alone` sets the blocks around it aside."""
        # A checkpoint around the block will enter it again by itself.
        mode = _private.innermost_function_mode(Mode)
        if not is_dynamo_compiling():
            checkpoints.carry(sys._getframe(), functools.partial(resumer, mode))
        with within((self, *(() if alone else thread.active_blocks())), False):
            yield

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Keeps the modules' entries in place."""
        with _lock:
            self._users += 1
            if self._users == 1:
                self._entries = [entry for module in self._modules for entry in install(module)]
                for entry in self._entries:
                    entry.users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                for entry in () if self._users else self._entries:
                    entry.users -= 1
                    if not entry.users and not entry.lasting:
                        entry.remove()
