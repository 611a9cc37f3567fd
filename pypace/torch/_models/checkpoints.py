"""Carries the tables into the backward passes that run parts of a model again.

Those run after the module's method, and perhaps the `approximate` block, has ended. Left alone,
they would recompute with the exact functions, and the gradients would be wrong.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from pypace._frameworks.torch import _private

ENTRY_NAME = "_pace_entry_"
"""Part of the name of each frame in which a module's scope is entered."""

Resume = Callable[[], contextlib.AbstractContextManager[None]]
"""Puts the thread back into the blocks and the scope that it was in."""


class _Rerun:
    """A function that runs later, with the tables that its first run had."""

    def __init__(self, function: Callable[..., Any], resume: Resume) -> None:
        self.function, self.resume = function, resume

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.resume():
            return self.function(*args, **kwargs)


def carry(frame: FrameType | None, resumer: Callable[[], Resume]) -> bool:
    """Prepares each checkpoint between a frame and the entry of its scope to recompute alike.

    Checkpoints further out were prepared at that entry, or will pass through it again.

    Returns:
        False if the frame belongs to a compiled graph, whose calls were all settled in tracing.
    """
    while frame is not None:
        code = frame.f_code
        if ENTRY_NAME in code.co_name or code is _Rerun.__call__.__code__:
            break
        if code.co_name == "forward":
            # Reentrant checkpoints, other libraries' and reversible layers are autograd Functions.
            if code.co_argcount and code.co_varnames[0] != "self":
                _prepare_backward(frame.f_locals.get(code.co_varnames[0]), resumer)
        elif code.co_filename in _private.CHECKPOINTING_FILES:
            for checkpoint in _private.checkpoints_in(frame):
                if not isinstance(checkpoint.recompute_fn, _Rerun):
                    checkpoint.recompute_fn = _Rerun(checkpoint.recompute_fn, resumer())
        elif _private.runs_compiled_graph(frame):
            return False
        frame = frame.f_back
    return True


def beyond_entry(frame: FrameType | None) -> FrameType | None:
    """The caller of the nearest entry, of which `torch.compile` may have made several frames."""
    for is_entry in False, True:
        while frame is not None and (ENTRY_NAME in frame.f_code.co_name) == is_entry:
            frame = frame.f_back
    return frame


def _prepare_backward(node: Any, resumer: Callable[[], Resume]) -> None:
    if not isinstance(node, torch.autograd.function.BackwardCFunction) or "apply" in vars(node):
        return
    reference = weakref.ref(node)  # A cycle would keep the node's saved tensors alive.
    for name in ("apply", "apply_boxed"):
        if method := getattr(type(node), name, None):
            vars(node)[name] = _Rerun(lambda *a, run=method: run(reference(), *a), resumer())
