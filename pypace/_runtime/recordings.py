"""Calls into libpace that are made again with nothing changed but their arrays' addresses.

Checking arrays and filling structs costs several times a launch, and a training step or a model
makes the same few calls over and over. libpace still checks each call for overlap.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import Any, TypeVar

from pypace._arrays import Library
from pypace._binding import check
from pypace._runtime.site import Site
from pypace._runtime.sources import Source

_MOST_ENTRIES = 512
_Entry = TypeVar("_Entry")


def remember(entries: dict[Hashable, _Entry], key: Hashable, entry: _Entry) -> None:
    if len(entries) >= _MOST_ENTRIES:
        entries.clear()
    entries[key] = entry


def recording_key(
    source: Source, library: Library, inputs: Sequence[Any], *settings: Hashable
) -> Hashable | None:
    """Equal for calls that one recording serves, or None. `inputs` is x, then arrays or None.

    A replay writes to the recording's structs, so each thread has its own.
    """
    key = [source.table_key(library)]
    for array in inputs:
        key.append(() if array is None else library.layout_key(array))
    if None in key:
        return None
    return *key, settings, library.stream_key(inputs[0]), get_ident()


class Recording:
    """It holds no array. `arrays` are the inputs and results, in the order of the structs."""

    __slots__ = ("arguments", "context", "function", "library", "shapes", "structs", "workspace")

    def __init__(self, site: Site, function: Any, arguments: tuple[Any, ...]) -> None:
        self.library, self.context = site.library, site.context
        self.function, self.arguments = function, arguments
        self.structs, self.shapes, _ = zip(*site.structs, strict=True)
        self.workspace = site.context.workspace_bytes

    def replay(self, *arrays: Any) -> None:
        address, structs, index = self.library.address, self.structs, 0
        for array in arrays:
            if array is not None:
                structs[index].data = address(array)
                index += 1
        if self.workspace:
            workspace = self.library.workspace(self.workspace, arrays[0])
            self.context.workspace = address(workspace)
        if status := self.function(*self.arguments):
            check(status)

    def result_of(self, x: Any, *inputs: Any) -> Any:
        """Replays a call whose only result is a new array like x."""
        result = self.library.new_result(x)
        self.replay(x, *inputs, result)
        return result


def run(
    source: Source,
    key: Hashable | None,
    site: Site,
    arrays: Sequence[Any],
    function: Any,
    *arguments: Any,
) -> None:
    """Makes a call, whose last argument is the context, and records it if it can be replayed."""
    arguments = (*arguments, site.context)
    check(function(*arguments))
    site.hand_back()
    source.release(site)
    given = [id(array) for array in arrays if array is not None]
    read_in_place = given == [id(owner) for _, _, owner in site.structs]
    if key is not None and read_in_place and source.may_repeat(site):
        remember(source.recordings, key, Recording(site, function, arguments))
