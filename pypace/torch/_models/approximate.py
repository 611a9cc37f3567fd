"""`approximate`: an unmodified model, run on tables."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from pypace._table import Table
from pypace.torch._models import autocast, checkpoints, stack, stand_ins, uncompiled
from pypace.torch._models.functions import Function, Nature, identify, opened, reduced
from pypace.torch._models.origins import CONSTANT, Origins
from pypace.torch._models.report import KINDS, Report, Site
from pypace.torch._models.rules import RULES, Call, Exact, Rule
from pypace.torch._models.scripts import scripts_in
from pypace.torch._models.tables import Tables

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_serials = itertools.count()


class _Setup(NamedTuple):
    """What a block approximates, and with which tables."""

    model: torch.nn.Module
    names: dict[int, str]
    stand_ins: list[tuple[torch.nn.Module, Callable[..., Any]]]
    kinds: tuple[str, ...]
    tables: Tables


@functools.lru_cache(maxsize=1024)
def _accepts(rule: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


class _Mode(TorchFunctionMode):
    """Sees every PyTorch call of its thread, and replaces those that the model makes.

    One that recomputes for a checkpoint has no report. It looks no further up the stack than
    `last`, beyond which the module `around` was running.
    """

    def __init__(
        self,
        setup: _Setup,
        report: Report | None,
        last: FrameType | None = None,
        around: stack.Caller | None = None,
    ) -> None:
        super().__init__()
        self.setup, self.report, self.last, self.around = setup, report, last, around
        self.origins, self.serial, self.is_paused = Origins(), next(_serials), False
        self.non_linear: Callable[..., torch.Tensor | None] = _Mode._non_linear
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import takes seconds
            self.non_linear = torch.compiler.disable(self.non_linear)  # type: ignore[no-untyped-call]
        self.task = torch._C._current_graph_task_id()

    def is_dormant(self) -> bool:
        """Whether a backward pass has inherited the mode. What that recomputes has its own."""
        return bool(torch._C._current_graph_task_id() != self.task)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            stand_ins.installed(self.setup.stand_ins, _is_approximated),
            uncompiled.installed(lambda: bool(_active_modes())),
            self,
        ):
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()  # tables are chosen and counted call by call
        function, kwargs = identify(func), kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if function.nature is Nature.NON_LINEAR:
            result = self.non_linear(self, func, function, args, kwargs)
            if result is not None:
                return result
            if function.name in uncompiled.SELF_COMPILING and not self.is_dormant():
                func = uncompiled.captured(func)
        elif function.nature is Nature.COMPOSITE and inspect.isfunction(func):
            with self:
                return opened(func)(*args, **kwargs)
        elif function.nature is Nature.PIECEWISE and self._is_activation(args):
            self.non_linear(self, func, function, args, kwargs)  # to be reported
        result = func(*args, **kwargs)
        if function.nature is Nature.CONSTANT:
            if function.name != "tensor" or result.ndim == 0:  # a list may hold the model's input
                self.origins.mark(result, CONSTANT)
        elif self.origins.concern(args):
            self.origins.follow(function, (*args, *kwargs.values()), result)
        return result

    def _is_activation(self, args: tuple[Any, ...]) -> bool:
        """Whether an argument holds floats that are no constant, and carry no exp or root."""
        return any(
            isinstance(arg, torch.Tensor)
            and arg.is_floating_point()
            and arg.ndim > 0
            and self.origins.of(arg) is None
            for arg in args
        )

    def _non_linear(
        self, func: Any, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor | None:
        """The approximate result, or None to run the call as it is."""
        amounts_to = reduced(function.name, args, kwargs)
        if amounts_to is None or self.is_dormant():
            return None
        caller = stack.caller(sys._getframe(1), self.setup.names, self.last) or self.around
        if caller is None:
            return None
        name, args, kwargs = amounts_to
        # Outer blocks would take a rule's own steps for the model's, and approximate them again.
        outer = _active_modes()
        try:
            for mode in outer:
                mode.is_paused = True
            call = Call(self.setup.tables, func)
            return self._replace(call, name, function, caller, args, kwargs)
        except Exact as reason:
            if self.report is not None:
                self.report.add_exact(name, str(reason))
            return None
        finally:
            for mode in outer:
                mode.is_paused = False

    def _replace(
        self,
        call: Call,
        name: str,
        function: Function,
        caller: stack.Caller,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        rule, kwargs = RULES.get(name), dict(kwargs)
        if rule is None:
            raise Exact("there is no rule for it")
        in_place, out = kwargs.pop("inplace", function.in_place), kwargs.pop("out", None)
        if not _accepts(rule.replace, len(args), tuple(kwargs)):
            raise Exact("its arguments are not understood")
        first: Any = args[0] if args else kwargs.get("input", kwargs.get("query"))
        operand = (args[1] if len(args) > 1 else kwargs["other"]) if name == "div" else first
        kind = self._kind(rule, operand)
        if kind == "softmax" and caller.method == "generate":
            raise Exact("generate samples from it")

        out, given = first if in_place else out, None
        if in_place and torch.is_grad_enabled():  # the gradient needs the input as it was
            given = first, first.clone()
        elif out is None and autocast.widens(function.name, operand):
            given = operand, operand.float()
        if given is not None:
            old, new = given
            args = tuple(new if arg is old else arg for arg in args)
            kwargs = {key: new if arg is old else arg for key, arg in kwargs.items()}
        result = rule.replace(call, *args, **kwargs)
        checkpoints.extend(self.setup.names, self.last, self._resumed, self.serial)
        if self.report is not None and call.inputs is not None:
            site = Site(caller.module, kind, call.function)
            self.report.add_replaced(site, operand, call.inputs, call.squaring)
        if out is not None:
            result = (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        self.origins.mark(result, kind if rule.is_step and rule.kind else None)
        return result

    def _kind(self, rule: Rule, operand: Any) -> str:
        """The call's kind, if it is to be replaced."""
        if not (
            isinstance(operand, torch.Tensor)
            and operand.dtype in _FLOATS
            and operand.layout is torch.strided
            and not operand.is_nested
        ):
            raise Exact("its input is not a dense floating-point tensor")
        origin = self.origins.of(operand)
        if rule.is_step and origin == CONSTANT:
            raise Exact("it does not depend on the model's input")
        if rule.is_step and operand.ndim == 0 and origin is None:
            raise Exact("its input is a single number")
        kind = rule.kind or origin
        if kind is None:
            raise Exact("its divisor is not from a softmax or a norm that was replaced")
        if kind not in self.setup.kinds:
            raise Exact(f"{kind} is not among the kinds")
        return kind

    @contextlib.contextmanager
    def _resumed(self, last: FrameType, around: stack.Caller | None) -> Iterator[None]:
        mode = _Mode(self.setup, None, last, around or self.around)
        del last
        try:
            with mode.running():
                yield
        finally:
            mode.last = None  # or that frame and the mode would keep each other alive


def _active_modes() -> list[_Mode]:
    """Those of this thread that will see the next call. A mode is off the stack while it works."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [m for m in modes if isinstance(m, _Mode) and not (m.is_paused or m.is_dormant())]


def _is_approximated(module: torch.nn.Module) -> bool:
    return any(
        id(module) in mode.setup.names
        and ("activation" in mode.setup.kinds or stand_ins.is_compiled(module))
        for mode in _active_modes()
    )


def checked_kinds(kinds: str | Iterable[str]) -> tuple[str, ...]:
    chosen = (KINDS if kinds == "all" else (kinds,)) if isinstance(kinds, str) else tuple(kinds)
    for kind in chosen:
        if kind not in KINDS:
            raise ValueError(f"kinds has {kind!r}; expected 'activation', 'softmax' or 'norm'")
    return tuple(kind for kind in KINDS if kind in chosen)


@contextlib.contextmanager
def approximate(
    model: torch.nn.Module,
    pieces: int = 8,
    degree: int = 2,
    *,
    kinds: str | Iterable[str] = KINDS,
    tables: Mapping[str, Table] | None = None,
    arithmetic: str = "wide",
    dtype: Any = None,
) -> Iterator[Report]:
    """Runs a model with its activations, softmaxes and norms computed from tables.

    Only what the model's own modules call is replaced, and only in this thread. Gradients are
    those of the approximation. Afterwards the model is as it was.

    Args:
        model: Any module, such as one from `torch.nn` or Hugging Face.
        pieces: Of each fitted table, an activation's two tails included.
        degree: Of each fitted table.
        kinds: Which of "activation", "softmax" and "norm" to replace.
        tables: Your own, in place of fitted ones, by the names that `pypace.fit` knows. A softmax
            uses "exp" and "reciprocal", and a norm "rsqrt".
        arithmetic: "pace" fits tables of the PACE hardware unit, which round as it does.
        dtype: Of the fitted tables; float32 by default.

    Yields:
        A `Report` of what was replaced, the input ranges, and what was left exact.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.GELU())
    >>> with approximate(model, pieces=8, degree=2) as report:
    ...     y = model(torch.randn(3, 4))
    >>> report.replaced
    {'activation': 1, 'softmax': 0, 'norm': 1}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    modules = dict(model.named_modules())
    setup = _Setup(
        model,
        {id(module): name for name, module in modules.items()},
        stand_ins.find(modules.values()),
        checked_kinds(kinds),
        Tables(tables or {}, pieces, degree, arithmetic, dtype),
    )
    report = Report(setup.tables.unused)
    for name, module in modules.items():
        for script in scripts_in(module, name or "the model"):
            report.add_exact(script, "TorchScript cannot be looked into")
        if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
            raise ValueError("DataParallel runs the model in other threads: pass its .module")
    with _Mode(setup, report).running():
        yield report
