"""A status line for fits that keep someone waiting."""

import sys
import time

_QUIET_SECONDS = 1.5
_REDRAW_SECONDS = 0.1


class Progress:
    """Keeps one line of stderr current, once a fit has run for a while in a terminal."""

    def __init__(self) -> None:
        self.stage = "surveying the function"
        self._samples = 0
        self._start = time.monotonic()
        self._next_draw = self._start + _QUIET_SECONDS
        self._width = 0

    def advance(self, samples: int) -> None:
        self._samples += samples
        now = time.monotonic()
        if now < self._next_draw:
            return
        self._next_draw = now + _REDRAW_SECONDS
        if sys.stderr is not None and sys.stderr.isatty():
            line = f"fit: {self.stage}, {self._samples:,} samples, {now - self._start:.0f} s"
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
