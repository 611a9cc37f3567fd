"""Carries a block into the backward passes that run parts of the model again.

Those run outside any function mode, and would silently use the exact functions.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from pypace.torch._models import stack

_CHECKPOINT_FILE = torch.utils.checkpoint.noop_context_fn.__code__.co_filename
_MODULE_FILE = torch.nn.Module.register_forward_hook.__code__.co_filename
_HOOKED_CALL = (  # newer PyTorch runs a module's hooks in a function of their own
    "inner" if "inner" in torch.nn.Module._call_impl.__code__.co_varnames else "_call_impl"
)
_FRAME_NAMES = {"forward", "checkpoint", _HOOKED_CALL}

Resume = Callable[[FrameType, stack.Caller | None], contextlib.AbstractContextManager[None]]
"""Enters a block again, given the frame that does so and the module that was around it."""


class _Rerun:
    """A function that runs later, in the blocks that were around it the first time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.blocks: dict[int, tuple[Resume, stack.Caller | None]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for _, (resume, around) in sorted(self.blocks.items()):
                stack.enter_context(resume(sys._getframe(), around))
            return self.function(*args, **kwargs)


def extend(names: Mapping[int, str], last: FrameType | None, resume: Resume, serial: int) -> None:
    """Has whatever will repeat this call resume its block. Inner blocks have greater serials."""
    for frame in stack.frames(sys._getframe(1), last):
        if frame.f_code.co_name in _FRAME_NAMES:
            for rerun in _reruns(frame):
                if serial not in rerun.blocks:
                    rerun.blocks[serial] = resume, stack.caller(frame, names, last)


def _reruns(frame: FrameType) -> Iterator[_Rerun]:
    """Reading a frame's locals is slow, so a plain module's frames are told by their code."""
    code, outer = frame.f_code, frame.f_back
    if code.co_name == "forward" and outer is not None and outer.f_code.co_name != "_call_impl":
        # Reentrant checkpoints, other libraries' and reversible layers are all such functions.
        node = stack.first_argument(frame)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            yield from (_backward(node, name) for name in ("apply", "apply_boxed"))
    elif code.co_name == "checkpoint" and code.co_filename == _CHECKPOINT_FILE:
        if not frame.f_locals.get("use_reentrant"):
            yield _recomputation(frame.f_locals.get("gen"))
    elif code.co_name == _HOOKED_CALL and code.co_filename == _MODULE_FILE:
        # The composable checkpoint works through hooks, so it has no frame of its own.
        contract = sys.modules.get("torch.distributed._composable.contract")
        states = vars(frame.f_locals["self"]).get(contract.STATE_KEY, {}) if contract else {}
        for state in states.values():
            if generator := getattr(state, "_ac_generator", None):
                yield _recomputation(generator)


def _backward(node: Any, name: str) -> _Rerun:
    if name not in vars(node):
        reference = weakref.ref(node)  # a cycle would keep its saved tensors alive
        vars(node)[name] = _Rerun(
            lambda *args: getattr(type(reference()), name)(reference(), *args)
        )
    return vars(node)[name]  # type: ignore[no-any-return]


def _recomputation(generator: Any) -> _Rerun:
    frame = getattr(generator, "gi_frame", None)
    holder: Any = frame and frame.f_locals.get("new_frame")
    if not hasattr(holder, "recompute_fn"):
        raise RuntimeError(
            f"approximate cannot follow torch.utils.checkpoint in PyTorch {torch.__version__}, so "
            "the gradients would be wrong: turn checkpointing off"
        )
    if not isinstance(holder.recompute_fn, _Rerun):
        holder.recompute_fn = _Rerun(holder.recompute_fn)
    return holder.recompute_fn
