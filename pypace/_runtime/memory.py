"""Keeps GPU memory alive until the kernels and graphs that read it are done, and never waits.

An array library frees memory at once, in the order of the stream that allocated it. That is too
early for a kernel on another stream, for a captured graph, and for a library of unknown habits.
"""

from __future__ import annotations

import collections
import ctypes
from typing import Any

from pypace._binding import check, ffi, lib

DEFAULT_STREAMS = (0, 1)
"""The handles of the legacy default stream, which no graph can capture."""

PER_THREAD_STREAM = 2
"""A handle that means another stream in each thread."""

_MOST_UNFINISHED = 4  # One sweep looks at no more of them, so its cost stays bounded.

# Deques are safe to change from any thread, and from a finalizer.
_dropped: collections.deque[tuple[Any, Any, object]] = collections.deque()
# A graph may be destroyed late at exit and CUDA then writes to its state, so this is never freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_dropped))


class Use:
    """One stream's use of some memory, which outlives this object until that use has ended.

    `is_ordered` says that the memory is freed in this stream's order, so that only graphs matter.
    """

    def __init__(self, owner: object, context: Any, is_ordered: bool = False) -> None:
        self._owner, self._context, self._record = owner, context, not is_ordered
        self._state = ffi.new("pace_use*")
        self._dropped = _dropped  # The module may be gone before this is, at exit.
        release_finished()

    def note(self) -> None:
        """Call it after queueing work that reads the memory."""
        if status := lib.pace_note_use(self._context, self._state, self._record):
            check(status)

    def __del__(self) -> None:
        if self._state.event or self._state.graphs:
            self._dropped.append((self._context, self._state, self._owner))


def release_finished() -> None:
    """Lets go of the memory whose dropped uses have ended."""
    finished = ffi.new("int32_t*")
    unfinished: list[Any] = []
    try:
        while len(unfinished) < _MOST_UNFINISHED:
            unfinished.append(entry := _dropped.popleft())
            check(lib.pace_is_finished(entry[0], entry[1], finished))
            if finished[0]:
                unfinished.pop()
    except IndexError:
        pass
    finally:
        _dropped.extend(unfinished)
