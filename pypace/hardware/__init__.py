"""The PACE hardware unit's parameter memory. `fit(..., arithmetic="pace")` makes its tables."""

from pypace.hardware._words import from_words, to_words

__all__ = ["from_words", "to_words"]
