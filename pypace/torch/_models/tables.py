"""The tables that stand in for a model's functions."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch

from pypace._functions import in_role, plans_for
from pypace._spec.arguments import checked_count, dtype_name, require_choice
from pypace._spec.arithmetics import ARITHMETICS
from pypace._spec.dtypes import require_supported
from pypace._table import Table
from pypace.fitting import fit

_ROLES = ("exp", "reciprocal", "rsqrt")
ACTIVATIONS = (
    *("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf", "softplus", "mish", "elu"),
    *("relu", "leaky_relu", "hardswish"),
)
_NAMES = (*ACTIVATIONS, *_ROLES, "sqrt")

_fitted = functools.lru_cache(maxsize=1024)(fit)


class Tables:
    """The user's own, and for the other names a fit that is made when it is first needed."""

    def __init__(
        self, own: Mapping[str, Table], pieces: int, degree: int, arithmetic: str, dtype: Any
    ) -> None:
        for name, table in own.items():
            if name not in _NAMES:
                raise ValueError(f"tables has the key {name!r}; expected {', '.join(_NAMES)}")
            if not isinstance(table, Table):
                raise TypeError(f"tables[{name!r}] is a {type(table).__name__}; expected a Table")
            if name in _ROLES:
                plans_for(table, name)
            elif table.reduction not in (None, name):
                raise ValueError(f"tables[{name!r}] is a table for {table.reduction}")
        pieces, degree = checked_count(pieces, "pieces", 1), checked_count(degree, "degree", 0)
        require_choice(arithmetic, ARITHMETICS, "arithmetic")
        if dtype is not None:
            dtype = require_supported(dtype_name(dtype), "the table")
        self._tables, self.unused = dict(own), set(own)
        self._fit = functools.partial(
            _fitted, pieces=pieces, degree=degree, arithmetic=arithmetic, dtype=dtype
        )

    def __getitem__(self, name: str) -> Table:
        self.unused.discard(name)
        if name not in self._tables:
            try:
                self._tables[name] = self._fit(name)
            except ValueError as error:
                raise ValueError(f"the model needs a table for {name}: {error}") from None
        return self._tables[name]

    def apply(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """The table at x. A hardware table's input is rounded, and its result widened."""
        table = self[name]
        unit = getattr(torch, table.dtype)
        if table.arithmetic != "pace" or x.dtype == unit:
            return cast(torch.Tensor, table(x))
        return cast(torch.Tensor, in_role(table, "activation", x.float()).to(x.dtype))
