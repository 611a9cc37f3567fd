"""Keeps arrays alive for queued work that their own library knows nothing of."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

_kept: collections.deque[tuple[Callable[[], bool], object]] = collections.deque()
_lock = threading.Lock()


def keep(arrays: object, until: Callable[[], bool]) -> None:
    """They are dropped by the first call that finds `until()` true."""
    with _lock:
        _kept.append((until, arrays))
        while _kept and _kept[0][0]():
            _kept.popleft()
