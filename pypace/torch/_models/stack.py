"""Reads from Python's stack which module makes a call.

Unlike hooks, this leaves the model untouched for other threads, and also finds calls that start in
`model.forward` or in another of a module's methods.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch


class Caller(NamedTuple):
    module: str
    method: str


def frames(frame: FrameType | None, last: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame is not last:
        yield frame
        frame = frame.f_back


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


@functools.lru_cache(maxsize=4096)
def _is_sampler(owner: type, method: str) -> bool:
    """Whether it is from a mixin that generates, as Hugging Face's models have."""
    return method not in ("forward", "__call__") and any(
        {"generate", method} <= vars(base).keys() and not issubclass(base, torch.nn.Module)
        for base in owner.__mro__
    )


def caller(start: FrameType, names: Mapping[int, str], last: FrameType | None) -> Caller | None:
    """The innermost running module among `names`, looking no further than `last`."""
    for frame in frames(start, last):
        code = frame.f_code
        if code.co_name == "forward" or code.co_varnames[:1] == ("self",):
            owner = first_argument(frame)
            if (name := names.get(id(owner))) is not None:
                is_sampling = _is_sampler(owner.__class__, code.co_name)
                return None if is_sampling else Caller(name, code.co_name)
    return None
