"""All that is static about a call into libpace: the one parameter of our primitives."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from pypace._binding import lib
from pypace._spec.description import Description
from pypace._spec.dtypes import CODES


class Role(enum.IntEnum):
    """What a buffer is for, numbered as in libpace/xla/handlers.c. Operands come in this order."""

    X = 0
    GATE = 1  # in a gradient, the cotangent
    PLAN = 2
    SECOND_PLAN = 3
    COEFFS = 4
    POINTS = 5
    WEIGHT = 6
    BIAS = 7
    OUT = 8
    SUMS = 9
    WORKSPACE = 10


LIKE_X = (Role.X, Role.GATE, Role.OUT)
PLANS = (Role.PLAN, Role.SECOND_PLAN)

Arrays = dict[Role, Any]


class TableType(NamedTuple):
    """A table but for its arrays, which are a plan, or else coefficients and points.

    Those from the host are plain bytes, because JAX would narrow float64 in silence.
    """

    description: Description
    plan_dtype: str = "float32"
    points_dtype: str = "float32"
    aos: bool = True
    mark: bytes = b""
    """Under a transformation, the digest that ends the plan. It tells the plan from any other."""

    def new_struct(self, **fields: int) -> Any:
        return self.description.new_struct(
            layout=lib.PACE_AOS if self.aos else lib.PACE_SOA,
            points_dtype=CODES[self.points_dtype],
            plan_dtype=CODES[self.plan_dtype],
            **fields,
        )


class Call(NamedTuple):
    tables: tuple[TableType, ...]
    operands: tuple[Role, ...] = ()
    results: tuple[Role, ...] = (Role.OUT,)
    order: int = 0
    """Of the derivative."""
    batch: int = 0
    """How many leading dimensions `vmap` has added to every array but the plans."""
    axis: int | None = None
    """Of a row operation: negative, so that `vmap` leaves it alone."""
    eps: float = 0.0
    flags: int = 0

    def named(self, operands: Any) -> Arrays:
        return dict(zip(self.operands, operands, strict=True))

    def unmarked(self) -> Call:
        """Equal for all tables of the same sizes and modes, which can share a compiled program."""
        return self._replace(tables=tuple(table._replace(mark=b"") for table in self.tables))

    def next_derivative(self) -> Call:
        return self._replace(order=self.order + 1)

    def shared_dims(self, role: Role, x_ndim: int) -> int:
        """How many of x's leading dimensions the array in this role has too."""
        return x_ndim if role in LIKE_X else 0 if role in PLANS else self.batch
