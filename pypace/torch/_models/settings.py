"""`Settings`: the kinds of call to replace in a module, and the table for each function."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pypace._functions import plans_for
from pypace._runtime.compilers import not_traced
from pypace._spec.arguments import checked_count, dtype_name, require_choice
from pypace._spec.arithmetics import checked_arithmetic
from pypace._spec.dtypes import require_supported
from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.fitting import fit
from pypace.torch._models.fixed_point import softmax_options

KINDS = ("activation", "softmax", "norm")
ACTIVATIONS = (
    *("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf", "softplus", "mish", "elu"),
    *("relu", "leaky_relu", "hardswish"),
)
ROLES = ("exp", "reciprocal", "rsqrt")
"""The functions inside row operations, which scale their arguments into a table's range."""
FUNCTIONS = {
    **dict.fromkeys(ACTIVATIONS, ("activation",)),
    "exp": ("softmax",),
    "reciprocal": ("softmax", "norm"),
    "rsqrt": ("norm",),
    "sqrt": ("norm",),
}
"""Each function that has a table, and the kinds of call that use it."""


class Size(NamedTuple):
    """The arguments with which tables are fitted."""

    pieces: int
    degree: int
    arithmetic: str | Fixed
    dtype: str | None


@functools.lru_cache(maxsize=1024)
def uncalibrated(function: str, size: Size) -> Table:
    """The table that serves any model. It is minimax, but for a fixed-point exp."""
    options = {}
    if function == "exp" and isinstance(size.arithmetic, Fixed):
        options = softmax_options(size.arithmetic)
    return fit(function, **size._asdict(), **options)


def checked_kinds(kinds: str | Iterable[str]) -> tuple[str, ...]:
    """A choice of kinds as a tuple, in the order of `KINDS`."""
    chosen = (KINDS if kinds == "all" else (kinds,)) if isinstance(kinds, str) else tuple(kinds)
    for kind in chosen:
        if kind not in KINDS:
            raise ValueError(f"kinds has {kind!r}; expected 'activation', 'softmax' or 'norm'")
    return tuple(kind for kind in KINDS if kind in chosen)


def checked_size(pieces: int, degree: int, arithmetic: str | Fixed, dtype: Any) -> Size:
    dtype = None if dtype is None else require_supported(dtype_name(dtype), "the table")
    if isinstance(arithmetic, Fixed):  # A sweep's dtype is for its other tables.
        dtype = None
    return Size(
        checked_count(pieces, "pieces", 1),
        checked_count(degree, "degree", 0),
        checked_arithmetic(arithmetic),
        dtype,
    )


def checked_tables(tables: Mapping[str, Table] | None) -> dict[str, Table]:
    if not isinstance(tables, Mapping | None):
        raise TypeError(f"tables is a {type(tables).__name__}; expected a dict of Tables by name")
    for name, table in (tables or {}).items():
        require_choice(name, FUNCTIONS, "a key of tables")
        if not isinstance(table, Table):
            raise TypeError(f"tables[{name!r}] is a {type(table).__name__}; expected a Table")
        if name in ROLES:
            plans_for(table, name)
        elif table.reduction not in (None, name):
            raise ValueError(f"tables[{name!r}] is a table for {table.reduction}")
    return dict(tables or {})


class Fitted:
    """The minimax tables of one size. Each is fitted when it is first needed.

    They are attributes, which `torch.compile` reads one by one. It would copy a dict once, and
    miss a table that is fitted later in the same trace.
    """

    def __init__(self, size: Size, tables: Mapping[str, Table] | None = None) -> None:
        self.size = size
        vars(self).update(tables or {})

    @not_traced
    def prepare(self, function: str) -> None:
        if function not in vars(self):
            try:
                setattr(self, function, uncalibrated(function, self.size))
            except ValueError as error:
                raise ValueError(f"the model needs a table for {function}: {error}") from None


class Settings:
    """What a recipe says about one module.

    Attributes:
        kinds: The kinds of call to replace.
        own: The tables that were given, by function.
        fitted: The tables for all other functions.
    """

    def __init__(self, kinds: tuple[str, ...], own: dict[str, Table], fitted: Fitted) -> None:
        self.kinds, self.own, self.fitted = kinds, own, fitted

    def covers(self, function: str) -> bool:
        return any(kind in self.kinds for kind in FUNCTIONS[function])

    def table(self, function: str) -> Table:
        if function in self.own:
            return self.own[function]
        self.fitted.prepare(function)
        return getattr(self.fitted, function)  # type: ignore[no-any-return]
