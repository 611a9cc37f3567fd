"""The arithmetics: the ways in which a table picks its piece and rounds its steps."""

from __future__ import annotations

import dataclasses
from typing import Any

from pypace._spec.arguments import require_choice
from pypace._spec.dtypes import arithmetic_dtype
from pypace._spec.fixed import Fixed


@dataclasses.dataclass(frozen=True, eq=False)
class Arithmetic:
    """What the rest of pypace needs to know of an arithmetic. pace.h defines each to the bit."""

    name: str
    is_hardware: bool = False
    """Whether it is the PACE unit's: x and each step have the table's dtype, with no origins."""
    ties_go_left: bool = False
    """Whether an x that equals a partition point belongs to the piece on its left."""

    def __reduce__(self) -> tuple[Any, ...]:
        return arithmetic_named, (self.name,)

    def step_dtype(self, table_dtype: str) -> str:
        """The narrowest dtype that Horner's rule runs in, for a table of this dtype."""
        return table_dtype if self.is_hardware else arithmetic_dtype(table_dtype)


WIDE = Arithmetic("wide")
PACE = Arithmetic("pace", is_hardware=True, ties_go_left=True)
FIXED = Arithmetic("fixed")
ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (WIDE, PACE, FIXED)}


def arithmetic_named(name: str) -> Arithmetic:
    require_choice(name, ARITHMETICS, "arithmetic")
    return ARITHMETICS[name]


def checked_arithmetic(arithmetic: str | Fixed) -> str | Fixed:
    """The argument of `fit` and the model tools. Fixed point needs its formats, not a name."""
    is_name = isinstance(arithmetic, str) and arithmetic in (WIDE.name, PACE.name)
    if not (is_name or isinstance(arithmetic, Fixed)):
        raise ValueError(
            f"arithmetic is {arithmetic!r:.60}; expected one of 'wide', 'pace' or a "
            "pypace.hardware.Fixed"
        )
    return arithmetic
