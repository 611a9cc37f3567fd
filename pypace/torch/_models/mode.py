"""The function mode that sees a module's PyTorch calls, and replaces the non-linear ones."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pypace._frameworks.torch import _private
from pypace._runtime.compilers import not_compiled, not_traced
from pypace.torch._models import autocast, checkpoints, functions
from pypace.torch._models.functions import argument, identify
from pypace.torch._models.marks import CONSTANT, Marks
from pypace.torch._models.rules import FLOATS, RULES, Call, Exact, is_dense
from pypace.torch._models.threads import thread, within

if TYPE_CHECKING:
    from pypace.torch._models.entries import Block
    from pypace.torch._models.scope import Scope

NOT_COMPILED = (
    "a model under pypace.torch.approximate runs uncompiled, so that its calls can be reported: "
    "use pypace.torch.convert to compile or export it"
)
_OPAQUE, _NO_RULE = "it cannot be looked into", "there is no rule for it"
_uneventful: set[Any] = set()
"""The functions seen so far that matter only for the marks. Most calls are to one of them."""


def resumer(mode: Mode | None) -> checkpoints.Resume:
    """What puts a later recomputation into the blocks and the scopes that hold now."""
    return functools.partial(_resumed, thread.active_blocks(), mode.scopes if mode else ())


@contextlib.contextmanager
def _resumed(blocks: tuple[Block, ...], scopes: tuple[Scope, ...]) -> Iterator[None]:
    with within(blocks, True), Mode(scopes, "forward") if scopes else contextlib.nullcontext():
        yield


class Mode(TorchFunctionMode):
    """The function mode of one call to a model. Each module sets it to its own scopes in turn.

    Attributes:
        scopes: The running module's: one for each block around it, innermost first.
        method: The name of the module's running method.
        marks: None until a tensor of this call is marked.
        has_gradients: Whether they have been on in this call, so that a checkpoint can matter.
        hidden: The opaque operators that `torch.compile` met, which a report has yet to hear of.
    """

    def __init__(self, scopes: tuple[Scope, ...], method: str) -> None:
        super().__init__()
        if is_dynamo_compiling():
            _private.show_factories_to_modes()
        self.scopes, self.method = scopes, method
        self.marks: Marks | None = None
        self.has_gradients = torch.is_grad_enabled()
        self.hidden: tuple[str, ...] = ()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.marks is None and not is_dynamo_compiling() and func in _uneventful:
            return func(*args, **kwargs) if kwargs else func(*args)
        function, kwargs = identify(func), kwargs or {}
        name, nature, _ = function
        if not self.scopes:
            return func(*args, **kwargs)
        if nature in (functions.OTHER, functions.CARRIER):
            if not is_dynamo_compiling():
                _uneventful.add(func)
            elif name == "unflatten":  # torch.compile cannot follow the method's Python.
                func = torch.unflatten
        elif nature == functions.COMPOSITE:
            with self:
                return functions.OPENED[name](*args, **kwargs)
        elif nature == functions.CHECKPOINT:
            with self:  # torch.compile lets a checkpoint enter a mode only if its caller has.
                pass
            return func(self._scoped(args[0]), *args[1:], **kwargs)
        elif nature == functions.FACTORY:
            result = func(*args, **kwargs)
            if name != "tensor" or result.ndim == 0:  # A list may hold the model's input.
                self.mark(result, CONSTANT)
            return result
        elif nature != functions.PIECEWISE or self._is_reported(args, kwargs):
            result = self._replace(func, function, args, kwargs)
            if result is not None:
                return result
        result = func(*args, **kwargs)
        if self.marks is not None:
            self.marks.follow(function, (*args, *kwargs.values()), result)
        return result

    def mark(self, value: Any, mark: str | None) -> None:
        if self.marks is None and mark is not None:
            self.marks = Marks()
        if self.marks is not None:
            self.marks.set(value, mark)

    def report_hidden(self) -> None:
        for name in self.hidden:
            self._leave(name, _OPAQUE)
        self.hidden = ()

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function whose own calls are not the model's."""
        if not is_dynamo_compiling() and _private.pop_if_innermost(self):
            try:
                return function(*args)
            finally:
                _private.push_function_mode(self)
        scopes, self.scopes = self.scopes, ()
        try:
            return function(*args)
        finally:
            self.scopes = scopes

    def _mark_of(self, value: Any) -> str | None:
        return None if self.marks is None else self.marks.of(value)

    def _scoped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with Mode(self.scopes, self.method):
                return function(*args, **kwargs)

        return scoped

    def _is_reported(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a piecewise function acts on activations, and there is a report to say so."""
        if is_dynamo_compiling() or self.scopes[0].report is None:
            return False
        return any(
            isinstance(arg, torch.Tensor)
            and arg.is_floating_point()
            and arg.ndim > 0
            and self._mark_of(arg) is None
            for arg in (*args, *kwargs.values())
        )

    def _replace(
        self,
        func: Any,
        function: tuple[str, str, bool],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> torch.Tensor | None:
        """The approximate result of a non-linear call, or None to run the call as it is."""
        amounts_to = functions.reduced(function[0], args, kwargs)
        if amounts_to is None:
            return None
        if not is_dynamo_compiling():
            if not checkpoints.carry(sys._getframe(1), functools.partial(resumer, self)):
                return None
        elif not self.scopes[0].is_lasting:
            if function[1] == functions.OPAQUE:  # PyTorch compiles these even if nobody asks.
                self.hidden = (*self.hidden, function[0])
                return None
            _private.break_graph(NOT_COMPILED)
            return not_compiled(Mode._replace)(self, func, function, args, kwargs)

        name, args, kwargs = amounts_to
        if name not in RULES:
            self._leave(name, _OPAQUE if function[1] == functions.OPAQUE else _NO_RULE)
            return None
        rule = RULES[name]
        first = argument(args, kwargs, 0, "query" if "query" in kwargs else "input")
        operand = argument(args, kwargs, 1, "other") if name == "div" else first
        mark = self._mark_of(operand)
        if name == "div" and mark == CONSTANT and kwargs.get("rounding_mode") is None:
            return None  # It is linear.
        kind = rule.kind or mark
        scope = self._scope_for(kind)
        reason = self._objection(rule.is_step, kind, operand, mark)
        if reason is not None or scope is None:
            self._leave(name, reason or f"{kind} is not among this module's kinds")
            return None

        call = Call(scope.tables, func)
        try:
            result = _apply(scope, call, name, function, first, operand, args, kwargs)
        except Exact as refusal:
            self._leave(name, refusal.args[0], is_covered=True)
            return None
        scope.record(str(kind), operand, call)
        self.mark(result, kind if rule.is_step and rule.kind else None)
        return result

    def _scope_for(self, kind: str | None) -> Scope | None:
        for scope in self.scopes:
            if kind in scope.kinds:
                return scope
        return None

    def _objection(
        self, is_step: bool, kind: str | None, operand: Any, mark: str | None
    ) -> str | None:
        """Why a call that has a rule is not one of the model's activations, softmaxes or norms."""
        if isinstance(operand, torch.Tensor):
            if operand.dtype not in FLOATS:
                return "its input is not a floating-point tensor"
            if is_step and mark == CONSTANT:
                return "it does not depend on the model's input"
            if is_step and mark is None and operand.ndim == 0:
                return "its input is a single number"
        if kind is None:
            return "its divisor is not from a softmax or a norm that was replaced"
        if kind == "softmax" and self.method == "generate":
            return "generate samples from it"
        return None

    def _leave(self, name: str, reason: str, is_covered: bool = False) -> None:
        """Tells of a call that stays exact. A converted model has no report, so it warns."""
        scope = self.scopes[0]
        if not scope.is_lasting:
            for scope in () if thread.is_recomputing else self.scopes:
                if scope.report is not None:
                    scope.report.add_exact(scope.module, name, reason)
        elif name not in RULES and ("attention" in name or "attn" in name or "transformer" in name):
            if "softmax" in scope.kinds:
                raise ValueError(
                    f"the module {scope.module!r} calls {name}, whose softmax cannot be converted: "
                    "use scaled_dot_product_attention, or leave softmax out of its kinds"
                )
        elif is_covered or (reason == _OPAQUE and scope.kinds):
            _warn(scope.module, name, reason)


@not_traced
def _warn(module: str, name: str, reason: str) -> None:
    warnings.warn(f"{name} stays exact in the converted module {module!r}: {reason}", stacklevel=2)


@not_traced
def _accepts(name: str, count: int, *keywords: str) -> bool:
    """Whether a rule takes this many arguments by position, and these by name."""
    return _binds(name, count, keywords)


@functools.lru_cache(maxsize=1024)
def _binds(name: str, count: int, keywords: tuple[str, ...]) -> bool:
    signature = inspect.signature(RULES[name].replace)
    try:
        signature.bind(*[None] * (count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _apply(
    scope: Scope,
    call: Call,
    name: str,
    function: tuple[str, str, bool],
    first: Any,
    operand: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> torch.Tensor:
    """Runs a rule, and sees to what all functions share: `inplace`, `out` and autocast."""
    kwargs = dict(kwargs)
    in_place, out = kwargs.pop("inplace", function[2]), kwargs.pop("out", None)
    if not _accepts(name, len(args), *kwargs):
        raise Exact("its arguments are not understood")
    if not is_dense(operand):
        raise Exact("its input is not a dense tensor")
    out, old, new = first if in_place else out, None, None
    if in_place and torch.is_grad_enabled():  # The gradient needs the input as it was.
        old, new = first, first.clone()
    elif out is None and autocast.widens(function[0], operand):
        old, new = operand, operand.float()
    if old is not None:
        args = tuple([new if arg is old else arg for arg in args])
        kwargs = {key: new if arg is old else arg for key, arg in kwargs.items()}
    result = RULES[name].replace(call, *args, **kwargs)
    if scope.only is not None and call.function not in (scope.only, ""):
        raise Exact("another function is being measured")
    if out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)  # type: ignore[no-any-return]
