"""The arithmetics: the ways in which a table picks its piece and rounds its steps."""

from __future__ import annotations

import dataclasses
from typing import Any

from pypace._spec.arguments import require_choice
from pypace._spec.dtypes import arithmetic_dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Arithmetic:
    """What the rest of pypace needs to know of an arithmetic. pace.h defines each to the bit."""

    name: str
    is_hardware: bool = False
    """Whether x has the table's dtype, every step is rounded to it, and there are no origins."""
    ties_go_left: bool = False
    """Whether an x that equals a partition point belongs to the piece on its left."""

    def __reduce__(self) -> tuple[Any, ...]:
        return arithmetic_named, (self.name,)

    def step_dtype(self, table_dtype: str) -> str:
        """The narrowest dtype that Horner's rule runs in, for a table of this dtype."""
        return table_dtype if self.is_hardware else arithmetic_dtype(table_dtype)


WIDE = Arithmetic("wide")
PACE = Arithmetic("pace", is_hardware=True, ties_go_left=True)
ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (WIDE, PACE)}


def arithmetic_named(name: str) -> Arithmetic:
    require_choice(name, ARITHMETICS, "arithmetic")
    return ARITHMETICS[name]
