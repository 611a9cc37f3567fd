"""The files that the command writes: their formats, and that none replaces an input."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pypace._inline.c import function_name
from pypace._io.table_file import Contents, encode
from pypace._table import Table
from pypace.cli._header import c_header, c_identifier, words_header
from pypace.hardware import to_words, verilog, verilog_testbench
from pypace.hardware._hex_file import spell_words
from pypace.hardware._vectors import spell_vectors
from pypace.hardware._verilog import module_name

# Each gives a table's text, and makes any names from the given text.
FORMATS: dict[str, Callable[[Table, str], str]] = {
    "c": lambda table, name: c_header(table, c_identifier(name)),
    "inline": lambda table, name: table.source(function_name(name)),
    "pace": lambda table, _: spell_words(to_words(table).tolist()),
    "words": lambda table, name: words_header(table, c_identifier(name)),
    "verilog": lambda table, name: verilog(table, module_name(name)),
    "testbench": lambda table, name: verilog_testbench(table, module_name(name)),
    "vectors": lambda table, _: spell_vectors(table),
    "json": lambda t, _: encode(Contents(t.definition, t.error, t.max_error)).decode(),
}
_SUFFIXES = {".h": "c", ".hex": "pace", ".mem": "pace", ".json": "json"}
_SUFFIXES |= {".v": "verilog", ".sv": "verilog"}


def format_of(path: str, fallback: str) -> str:
    """The format that the path's suffix stands for."""
    return _SUFFIXES.get(Path(path).suffix.lower(), fallback)


@contextlib.contextmanager
def noting_inputs() -> Iterator[Callable[[], list[str]]]:
    """Gives a function that lists the source of every module, and the files read in the block.

    The user's own function may load data or other tables, and only Python knows which.
    """
    opened: set[str] = set()
    noting = True

    def note(event: str, arguments: Any) -> None:
        if noting and event == "open" and not isinstance(arguments[0], int):
            opened.add(os.fsdecode(arguments[0]))

    def inputs() -> list[str]:
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        return [*opened, *(each["__file__"] for each in modules if each.get("__file__"))]

    sys.addaudithook(note)  # A hook cannot be removed again.
    try:
        yield inputs
    finally:
        noting = False


def refuse_overwriting(inputs: Iterable[str], outputs: Iterable[str | None]) -> None:
    """Raises ValueError if an output is one of the inputs, or another output, under any name."""
    paths = [path for path in outputs if path is not None]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise ValueError(f"two outputs cannot both be {paths[-1]}")
    for path in filter(os.path.isfile, paths):
        if any(os.path.isfile(each) and os.path.samefile(each, path) for each in inputs):
            raise ValueError(f"an input and an output cannot both be {path}")
