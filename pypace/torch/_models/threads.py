"""The `approximate` blocks that each thread is in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pypace._frameworks.torch import _private

if TYPE_CHECKING:
    from pypace.torch._models.entries import Block


class _Thread(threading.local):
    """A thread's blocks, innermost first, and the backward pass in which it entered them."""

    def __init__(self) -> None:
        self.blocks: tuple[Block, ...] = ()
        self.backward_pass = -1
        self.is_recomputing = False

    def active_blocks(self) -> tuple[Block, ...]:
        """The blocks, but none in a backward pass inside them: what that recomputes has its own."""
        return self.blocks if self.backward_pass == _private.backward_pass_id() else ()


thread = _Thread()


@contextlib.contextmanager
def within(blocks: tuple[Block, ...], is_recomputing: bool) -> Iterator[None]:
    """Puts the calling thread in these blocks, and in no other."""
    before = dict(vars(thread))
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.installed())
        stack.callback(vars(thread).update, before)
        thread.blocks, thread.is_recomputing = blocks, is_recomputing
        thread.backward_pass = _private.backward_pass_id()
        yield
