"""Reads from Python's stack which module makes a call, and under which checkpoints.

Unlike hooks, this leaves the model untouched for other threads, and also finds calls that start in
`model.forward` or in another of a module's methods.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

_CHECKPOINT_FILE = torch.utils.checkpoint.noop_context_fn.__code__.co_filename

Resume = Callable[[Callable[..., Any], str | None], Callable[..., Any]]
"""Wraps a function that will be run again, given the module that is around it now."""


@functools.lru_cache(maxsize=4096)
def _is_module_method(owner: type, name: str) -> bool:
    """Not so for a mixin's, such as the `generate` that samples from a Hugging Face model."""
    return not any(
        name in vars(base) and not issubclass(base, torch.nn.Module) for base in owner.__mro__
    ) or name in ("forward", "__call__")


def _module_at(frame: FrameType, names: Mapping[int, str]) -> str | None:
    code = frame.f_code
    if not code.co_argcount or (code.co_varnames[0] != "self" and code.co_name != "forward"):
        return None
    owner: Any = frame.f_locals.get(code.co_varnames[0])
    name = names.get(id(owner))
    return name if name is not None and _is_module_method(owner.__class__, code.co_name) else None


def _calling_module(frame: FrameType | None, names: Mapping[int, str], last: Any) -> str | None:
    while frame is not None and frame is not last:
        name = _module_at(frame, names)
        if name is not None:
            return name
        frame = frame.f_back
    return None


def calling_module(names: Mapping[int, str], last: FrameType | None) -> str | None:
    """The name of the innermost running module among `names`, looking no further than `last`."""
    return _calling_module(sys._getframe(1), names, last)


def extend_checkpoints(
    names: Mapping[int, str], last: FrameType | None, resume: Resume, owner: object
) -> None:
    """Has each checkpoint around this call recompute through `resume`, once for each owner.

    The backward pass runs outside any function mode, and would silently use the exact functions.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not last:
        if frame.f_code.co_filename == _CHECKPOINT_FILE and (found := _recomputation(frame)):
            holder, attribute = found
            owners = vars(holder).setdefault("_pypace_owners", set())
            if owner not in owners:
                owners.add(owner)
                around = _calling_module(frame, names, last)
                setattr(holder, attribute, resume(getattr(holder, attribute), around))
        frame = frame.f_back


def _recomputation(frame: FrameType) -> tuple[Any, str] | None:
    """The object and attribute where a checkpoint keeps the function that it will run again."""
    name, variables = frame.f_code.co_name, frame.f_locals
    if name == "forward" and "run_function" in variables:
        holder, attribute = variables.get("ctx"), "run_function"
    elif name == "checkpoint" and not variables.get("use_reentrant"):
        generator = getattr(variables.get("gen"), "gi_frame", None)
        holder, attribute = generator and generator.f_locals.get("new_frame"), "recompute_fn"
    else:
        return None
    if not hasattr(holder, attribute):
        raise RuntimeError(
            f"approximate cannot follow torch.utils.checkpoint in PyTorch {torch.__version__}, so "
            "the gradients would be wrong: turn checkpointing off"
        )
    return holder, attribute
