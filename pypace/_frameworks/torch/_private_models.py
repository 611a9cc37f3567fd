"""The private names of PyTorch that the model tools need."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.attention import SDPBackend

from pypace._frameworks.torch._private import _find, have_memory, is_transforming
from pypace._runtime.compilers import not_traced

_MODELS = "putting a model on tables"
_mode_count = _find("torch:_C._len_torch_function_stack", feature=_MODELS)
_mode_at = _find("torch:_C._get_function_stack_at", feature=_MODELS)
_pop_mode = _find("torch:_C._pop_torch_function_stack", feature=_MODELS)
push_function_mode = _find("torch:_C._push_on_torch_function_stack", feature=_MODELS)
backward_pass_id = _find("torch:_C._current_graph_task_id", feature="approximate")
_HIGHER_ORDER = _find("torch:_ops.HigherOrderOperator", type("Gone", (), {}))
_OPERATORS = (
    _find("torch:_ops.OpOverload", _HIGHER_ORDER),
    _find("torch:_ops.OpOverloadPacket", _HIGHER_ORDER),
)
_SCRIPTS = tuple(
    _find(f"torch:jit.Script{name}", type("Gone", (), {})) for name in ("Function", "Module")
)
_has_kernel = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", feature="autocast on tables")
_choose_attention = _find("torch:_fused_sdp_choice")

_CHECKPOINT_FILE = torch.utils.checkpoint.noop_context_fn.__code__.co_filename
_MODULE_FILE = torch.nn.Module.register_forward_hook.__code__.co_filename
_CONTRACT = "torch.distributed._composable.contract"
CHECKPOINTING_FILES = frozenset([_CHECKPOINT_FILE, _MODULE_FILE])
"""The files whose frames are worth giving to `checkpoints_in`."""


def innermost_function_mode(kind: type) -> Any:
    """The function mode of this class that will see the next call, or None."""
    index = _mode_count()
    while index:
        index -= 1
        if type(mode := _mode_at(index)) is kind:
            return mode
    return None


def pop_if_innermost(mode: Any) -> bool:
    """Takes a function mode off the stack, unless another is above it."""
    if _mode_at(_mode_count() - 1) is not mode:
        return False
    _pop_mode()
    return True


def break_graph(reason: str) -> None:
    """Ends the graph that `torch.compile` is making. With `fullgraph`, its error has the reason."""
    if _graph_breaks_have_reasons():
        torch._dynamo.graph_break(msg=reason)
    else:
        torch._dynamo.graph_break()


@not_traced
def _graph_breaks_have_reasons() -> bool:
    return "msg" in inspect.signature(torch._dynamo.graph_break).parameters


def off_the_fast_path(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a Transformer layer without its fused kernel, which only eager modes turn off.

    `torch.compile` cannot follow `set_fastpath_enabled`, but it can follow this assignment.
    """
    switches: Any = torch.backends.mha
    was_enabled = switches.get_fastpath_enabled()
    switches._is_fastpath_enabled = False
    try:
        return method(*args, **kwargs)
    finally:
        switches._is_fastpath_enabled = was_enabled


@not_traced
def show_factories_to_modes() -> None:
    """Has `torch.compile` show `arange` and its like to function modes, as 2.11 does not."""
    shown = _find("torch._dynamo.variables.torch:get_overridable_functions", set)
    shown().update([torch.arange, torch.linspace, torch.logspace, torch.tensor])


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return type(module).__module__.startswith("torch._dynamo")


def runs_compiled_graph(frame: FrameType) -> bool:
    """Whether the frame is the one through which compiled code calls its graph."""
    return (
        frame.f_code.co_name == "_fn"
        and frame.f_back is not None
        and any(name.startswith("__compiled_fn") for name in frame.f_back.f_code.co_names)
    )


def operator_namespace(function: Any) -> str | None:
    """The namespace of an operator in `torch.ops`, such as "aten" or "higher_order"; else None."""
    if isinstance(function, _HIGHER_ORDER):
        return "higher_order"
    is_operator = isinstance(function, _OPERATORS)
    return str(function).partition(".")[0] if is_operator else None


def is_script(value: Any) -> bool:
    """Whether it is a TorchScript module or function. Newer PyTorch has neither."""
    return isinstance(value, _SCRIPTS)


@not_traced
def gpu_autocast_widens(operator: str) -> bool:
    """Whether autocast runs this ATen operator in float32. The list grows with each release."""
    return bool(_has_kernel(f"aten::{operator}", "AutocastCUDA"))


def attention_layout(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, _: Any, gqa: bool
) -> tuple[int, ...]:
    """The dimensions of `scaled_dot_product_attention`'s 4-d result in memory, outermost first."""
    kernel = SDPBackend.MATH.value
    # No kernel that is enabled may do, or PyTorch may no longer tell. A contiguous result serves.
    with contextlib.suppress(RuntimeError, TypeError):
        if have_memory([query, key, value, mask]) and not is_transforming():
            options: dict[str, Any] = {"enable_gqa": True} if gqa else {}
            kernel = _choose_attention(query, key, value, mask, dropout, causal, **options)
    if kernel == SDPBackend.MATH.value:
        return 0, 1, 2, 3
    if kernel == SDPBackend.EFFICIENT_ATTENTION.value or (
        query.is_cpu and torch.__version__ < "2.5"
    ):
        return 0, 2, 1, 3
    return (*sorted(range(3), key=query.stride, reverse=True), 3)


def checkpoints_in(frame: FrameType) -> Iterator[Any]:
    """The non-reentrant checkpoints that a frame holds open. Each has a `recompute_fn` to replace.

    Raises:
        RuntimeError: This PyTorch keeps them elsewhere.
    """
    file = frame.f_code.co_filename
    if file == _CHECKPOINT_FILE:
        if not _can_find_checkpoints():
            raise RuntimeError(
                f"pypace cannot follow torch.utils.checkpoint in PyTorch {torch.__version__}, so "
                "the gradients would be wrong: turn checkpointing off, or upgrade pypace"
            )
        yield from _checkpoints_among(frame.f_locals)
    elif file == _MODULE_FILE and (contract := sys.modules.get(_CONTRACT)):
        # The composable checkpoint works through hooks, so it has no frame of its own.
        module = frame.f_locals.get("self")
        for state in getattr(module, "__dict__", {}).get(contract.STATE_KEY, {}).values():
            yield from _checkpoints_among(vars(state))


def _checkpoints_among(variables: Any) -> Iterator[Any]:
    for value in variables.values():
        if inspect.isgenerator(value) and value.gi_frame is not None:
            yield from (v for v in value.gi_frame.f_locals.values() if _is_checkpoint(v))


def _is_checkpoint(value: Any) -> bool:
    return "recompute_fn" in getattr(value, "__dict__", ())


@functools.cache
def _can_find_checkpoints() -> bool:
    found: list[Any] = []

    def look() -> None:
        frame = sys._getframe().f_back
        while frame is not None and frame.f_code is not _can_find_checkpoints.__wrapped__.__code__:
            found.extend(_checkpoints_among(frame.f_locals))
            frame = frame.f_back

    with torch.no_grad():  # Else it would save a tensor in the checkpoint that it runs in.
        torch.utils.checkpoint.checkpoint(look, use_reentrant=False, preserve_rng_state=False)
    return bool(found)
