"""The call cache, which makes a call again with nothing changed but its arrays' addresses.

Checking arrays and filling structs costs several times a launch, and a model makes the same few
calls over and over. The cache holds shapes and addresses, never values or the caller's arrays.
libpace still checks each call for overlap.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from pypace._binding import check
from pypace._runtime.memory import PER_THREAD_STREAM
from pypace._spec.dtypes import CODES

if TYPE_CHECKING:
    from pypace._arrays import Library
    from pypace._runtime.frame import Frame
    from pypace._runtime.sources import Source

_MOST_ENTRIES = 512


def call_key(
    library: Library, tables: Sequence[Source], arrays: Sequence[Any], out: Any, *settings: Hashable
) -> Hashable | None:
    """A key that is equal for calls that differ only in their arrays' addresses, or None.

    A replay writes to the cached structs, so each thread has keys of its own.
    """
    layout_key = library.layout_key
    key = [() if out is None else layout_key(out)]
    for table in tables:
        key.append(table.key(library))
    for array in arrays:
        key.append(() if array is None else layout_key(array))
    if None in key:
        return None
    return *key, settings, library.stream_key(arrays[0]), get_ident()


def remember(calls: dict[Hashable, CachedCall], key: Hashable | None, call: CachedCall) -> None:
    if key is not None:
        if len(calls) >= _MOST_ENTRIES:
            calls.clear()
        calls[key] = call


class CachedCall:
    """A libpace function with its arguments.

    `models` says how to allocate each result: like the input with this index, with this shape and
    dtype, or not at all for None.
    """

    def __init__(
        self, frame: Frame, function: Any, arguments: list[Any], models: list[Any]
    ) -> None:
        self._library, self._context, self._uses = frame.library, frame.context, frame.uses
        self._function, self._arguments = function, (*arguments, frame.context)
        self._structs, self._dimensions = frame.structs, frame.dimensions
        self._models, self._workspace_bytes = models, frame.context.workspace_bytes
        self._refresh = frame.refresh
        self.contiguous: Any = None
        """What `pace_evaluate_contiguous` and its `Use` need. They serve any thread and size."""
        if not (self._workspace_bytes or self._refresh) and frame.stream != PER_THREAD_STREAM:
            use = frame.uses[0] if frame.uses else None
            self.contiguous = arguments[0], CODES[frame.view.dtype], frame.context, use

    def launch(self) -> None:
        if status := self._function(*self._arguments):
            check(status)
        for use in self._uses:
            use.note()

    def replay(self, inputs: Sequence[Any], out: Any) -> Any:
        """The result, or a tuple of them, for these inputs."""
        library, address, structs, index = self._library, self._library.address, self._structs, 0
        for array in inputs:
            if array is not None:
                structs[index].data = address(array)
                index += 1
        results = []
        for model in self._models:
            result = out
            if result is None and model is not None:
                is_like_input = type(model) is int
                result = (
                    library.new_result(inputs[model])
                    if is_like_input
                    else library.empty(model[0], model[1], inputs[0])
                )
            if result is not None:
                structs[index].data = address(result)
                index += 1
            results.append(result)
        if self._workspace_bytes:
            workspace = library.workspace(self._workspace_bytes, inputs[0])
            self._context.workspace = address(workspace)
        _held_for_the_launch = self._refresh and self._refresh(inputs[0])
        self.launch()
        return result if len(results) == 1 else tuple(results)
