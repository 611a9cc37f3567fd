"""Names for the code that pypace writes. Each language has a pattern of those that are taken."""

import re
from typing import Any


def identifier_near(text: str, taken: re.Pattern[str], longest: int | None = None) -> str:
    """A free identifier that keeps as much of the text, or of its first characters, as may be."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text)[:longest].strip("_")
    return name if name[:1].isalpha() and not taken.fullmatch(name) else f"my_{name}".strip("_")


def is_free_identifier(name: Any, taken: re.Pattern[str]) -> bool:
    """Whether a name can be used as it is. Raises TypeError unless it is a str."""
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; expected a str")
    return name.isascii() and name.isidentifier() and not taken.fullmatch(name)
