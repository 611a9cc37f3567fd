"""Files of hex words, as Verilog's $readmemh reads them."""

import os
import re
from collections.abc import Iterable

_MAX_SPARE_CHARACTERS = 1 << 20  # This leaves room for comments.
_MAX_CHARACTERS_PER_WORD = 256
_COMMENT = re.compile(r"(//|#)[^\n]*|/\*.*?(\*/|(?P<unclosed>\Z))", re.DOTALL)
_WORD = re.compile(r"(?P<at>@)?(0x|32'h)?(?P<digits>[0-9a-f][0-9a-f_]*)", re.IGNORECASE)


def spell_words(words: Iterable[int]) -> str:
    return "".join(f"{word:08x}\n" for word in words)


def read_words(path: str | os.PathLike[str], expected: int) -> list[int]:
    """The words of a file that should hold `expected` of them, which bounds how much is read."""
    limit = _MAX_SPARE_CHARACTERS + expected * _MAX_CHARACTERS_PER_WORD
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise ValueError(f"{path} has over {limit} characters, too many for {expected} words")

    def line_breaks(comment: re.Match[str]) -> str:
        return " /*" if comment["unclosed"] is not None else " " + "\n" * comment[0].count("\n")

    words: list[int] = []
    for number, line in enumerate(_COMMENT.sub(line_breaks, text).split("\n"), 1):
        for token in line.replace(",", " ").split():
            match = _WORD.fullmatch(token)
            if not match or (value := int(match["digits"].replace("_", ""), 16)) >> 32:
                raise ValueError(
                    f"line {number} of {path} has {token!r:.40}; expected 32-bit hex words, in "
                    "UTF-8 text"
                )
            if not match["at"]:
                words.append(value)
            elif value != len(words):
                raise ValueError(
                    f"line {number} of {path} goes to address {token}, but word {len(words):#x} "
                    "comes next; the words must be in order, with no gaps"
                )
    return words
