"""`Call`: all that is static about a call into libpace, and the parameter of our primitives."""

from __future__ import annotations

from typing import Any, NamedTuple

from pypace._ops import Operation, Options
from pypace._ops.operation import VECTORS
from pypace._spec.description import Description

Operands = dict[str, Any]
"""Arrays by name: the operation's inputs, and a plan for each table or else `NUMBERS`.

A result or a tangent goes by the name of the operand that it is like.
"""

NUMBERS = ("coeffs", "points", "origins")
"""Those from the host are plain bytes, because JAX would narrow float64 in silence."""


class Call(NamedTuple):
    operation: Operation
    tables: tuple[Description, ...]
    options: Options
    marks: tuple[bytes, ...] = ()
    """Under a transformation, the digest that ends each plan and tells it from any other."""
    operands: tuple[str, ...] = ()
    """The names of the primitive's operands, in order. x is the first."""
    batch: int = 0
    """How many leading dimensions `vmap` has added to every array but the plans."""
    shares_points: bool = True
    """Whether all members of that batch have the same points and origins."""

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(like for like in self.operation.results if like in (*self.operands, "values"))

    @property
    def sums(self) -> tuple[str, ...]:
        """The results that add up over x's elements or rows."""
        return tuple(like for like in self.results if not self.is_like_x(like))

    def named(self, operands: Any) -> Operands:
        return dict(zip(self.operands, operands, strict=True))

    def next_derivative(self) -> Call:
        return self._replace(options=self.options._replace(order=self.options.order + 1))

    def is_like_x(self, name: str) -> bool:
        """Whether the array of this name has x's dimensions, perhaps followed by the columns."""
        return name in (*self.operation.inputs, "values") and name not in VECTORS

    def shape_of(self, like: str, operands: Any) -> tuple[int, ...]:
        """The shape of a result."""
        if like == "values":
            return (*operands[0].shape, self.tables[0].columns or 0)
        return tuple(self.named(operands)[like].shape)

    def shared_dims(self, name: str, x_ndim: int) -> int:
        """How many of x's leading dimensions the array of this name has too."""
        return (
            x_ndim if self.is_like_x(name) else 0 if name in self.operation.tables else self.batch
        )
