"""`Operation`: one description, from which launches, checks and result types follow."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from pypace._binding import lib
from pypace._spec.arithmetics import WIDE
from pypace._spec.description import Description
from pypace._spec.dtypes import arithmetic_dtype, require_supported
from pypace._spec.shapes import MAX_COEFFS, row_axis

VECTORS = ("weight", "bias")
"""The inputs that have one value for each element of a row. All others are like x."""

OPTIONAL = ("gate", *VECTORS)
"""The inputs that may be None."""


class Options(NamedTuple):
    """A call's arguments that are neither tables nor arrays."""

    order: int = 0
    """Of the derivative."""
    role: str | None = None
    """Evaluate the table as a row operation applies it in this role: see `pace_role`."""
    axis: int = -1
    eps: float = 0.0
    deterministic: bool = False

    @property
    def is_activation(self) -> bool:
        """Whether the call evaluates the table itself: no derivative, and no step of a row."""
        return not self.order and self.role in (None, "activation")


DEFAULTS = Options()


class ArrayType(NamedTuple):
    shape: Any
    dtype: str
    device: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A libpace function, whose parameters are its tables, inputs, scalars, results and context."""

    name: str
    function: str
    """Its name in pace.h, without the prefix."""
    tables: tuple[str, ...]
    inputs: tuple[str, ...]
    """x comes first."""
    results: tuple[str | None, ...] = ("x",)
    """For each result, the input whose shape and dtype it has, "coeffs" or "values".

    A result is left out if this is None, or that input is.
    """
    scalars: tuple[str, ...] = ()
    """The fields of `Options` that the function takes as parameters."""
    on_rows: bool = False
    """Whether it needs whole rows along the options' axis."""
    workspace: str | None = None
    """Its `pace_operation`, if it takes a workspace."""
    column_use: str = "PACE_SCALAR"
    """Its `pace_column_use`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Operations are told apart by identity, also on a Dask worker."""
        return sys.modules["pypace._ops"].operation_named, (self.name,)

    @property
    def has_values(self) -> bool:
        """Whether "values" and `grad_out` have x's shape followed by the table's columns."""
        return self.column_use == "PACE_VALUES"

    @property
    def has_axis(self) -> bool:
        """Whether it needs x whole along the options' axis."""
        return self.on_rows or self.column_use == "PACE_ALONG_AXIS"

    @property
    def options(self) -> tuple[str, ...]:
        """The fields of `Options` that a caller chooses."""
        return self.scalars if self.on_rows else ("order", "axis" if self.has_axis else "role")

    def table_members(self, options: Options) -> dict[str, int]:
        """The members of `pace_table` that belong to the call, and not to the table."""
        return {
            "derivative": options.order,
            "role": getattr(lib, f"PACE_ROLE_{options.role.upper()}") if options.role else 0,
            "column_use": getattr(lib, self.column_use),
            "column_axis": options.axis,
        }

    def backward(self, workspace: str | None = None) -> Operation:
        """The operation that turns the result's gradient into one for each input."""
        return dataclasses.replace(
            self,
            name=f"{self.name}_backward",
            function=f"{self.function}_backward",
            inputs=(*self.inputs, "grad_out"),
            results=self.inputs,
            workspace=workspace,
        )

    def plan_dtype(self, x_dtype: str, tables: Sequence[Any]) -> str:
        """The dtype that the tables must be prepared for."""
        if self.on_rows:
            return arithmetic_dtype(x_dtype, *[table.dtype for table in tables])
        return x_dtype

    def check(self, types: Sequence[Any], options: Options, columns: int | None = None) -> None:
        """Refuses inputs that do not go together. Each is None or has `ArrayType`'s fields."""
        x = types[0]
        if self.has_axis:
            length = x.shape[row_axis(options.axis, len(x.shape))]
            if not self.on_rows and length != columns:
                raise ValueError(
                    f"x has shape {tuple(x.shape)}; expected a length of {columns} along its axis, "
                    "one for each column"
                )
        elif columns is not None and not self.has_values:
            raise ValueError("coeffs has columns, so it needs a `shape` for pypace to see them")
        for name, given in zip(self.inputs, types, strict=True):
            if given is None:
                continue
            require_supported(given.dtype, name)
            require_fits(
                given, name, values_like(x, columns) if self.has_values and name != "x" else x
            )


def batch_becomes_columns(table: Description, coeffs: int, shape: Any, on_gpu: bool) -> bool:
    """Whether `vmap` makes one table of a batch of scalar ones, for members of this shape.

    `coeffs` counts the coefficients of all. A CPU's scalar kernels are quicker on large members.
    """
    is_plain = table.modes.reduction is None and table.modes.arithmetic is WIDE
    return is_plain and 0 < coeffs <= MAX_COEFFS and (on_gpu or math.prod(shape) <= 4096)


def values_like(x: Any, columns: int | None) -> ArrayType:
    return ArrayType((*x.shape, columns), x.dtype, x.device)


def require_fits(given: Any, name: str, x: Any) -> None:
    """Refuses an array that cannot be the operand of this name beside x."""
    if name in VECTORS:
        shape, expected = tuple(given.shape), tuple(x.shape[-1:])
        if shape != expected:
            raise ValueError(f"{name} has shape {shape}; expected {expected}")
        return
    for quality in ArrayType._fields:
        found, expected = getattr(given, quality), getattr(x, quality)
        if found != expected:
            raise ValueError(f"{name} has {quality} {found}; expected x's, {expected}")
