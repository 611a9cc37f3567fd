"""`Operation`: one description, from which launches, checks and result types follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from pypace._spec.dtypes import arithmetic_dtype, require_supported
from pypace._spec.shapes import row_axis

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
    """For each result, the input whose shape and dtype it has, or "coeffs".

    A result is left out if this is None, or that input is.
    """
    scalars: tuple[str, ...] = ()
    """The fields of `Options` that the function takes as parameters."""
    on_rows: bool = False
    """Whether it needs whole rows along the options' axis."""
    workspace: str | None = None
    """Its `pace_operation`, if it takes a workspace."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Operations are told apart by identity, also on a Dask worker."""
        import pkgutil  # It would slow `import pypace`.

        return pkgutil.resolve_name, (f"pypace._ops:{self.name.upper()}",)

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

    def check(self, types: Sequence[Any], options: Options) -> None:
        """Refuses inputs that do not go together. Each is None or has `ArrayType`'s fields."""
        x = types[0]
        if self.on_rows:
            row_axis(options.axis, len(x.shape))
        for name, given in zip(self.inputs, types, strict=True):
            if given is None:
                continue
            require_supported(given.dtype, name)
            require_fits(given, name, x)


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
