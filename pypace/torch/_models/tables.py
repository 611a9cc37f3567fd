"""`Tables`: the operations that the rules are made of, computed from a module's tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pypace import _functions
from pypace._table import Table
from pypace.torch._attention import attention
from pypace.torch._models.settings import ROLES, Settings
from pypace.torch._module import PwPA

EXACT: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(functional, name) for name in ("gelu", "silu", "softplus", "mish", "elu")},
    **{name: getattr(functional, name) for name in ("relu", "leaky_relu", "hardswish")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "erf", "exp", "reciprocal")},
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt")},
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
"""The function that each table stands for."""


class Tables:
    """The operations of one module. Subclasses train, watch or calibrate the tables."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def table(self, function: str) -> Table:
        return self.settings.table(function)

    def trained_tables(self) -> dict[str, Table]:
        return {}

    def wants_bounds(self, query: Tensor) -> bool:
        """Whether attention should note the bounds of its scores as it computes them."""
        return False

    def apply(self, function: str, x: Tensor) -> Tensor:
        """A function at each element of x. A hardware table's input is rounded to its format."""
        table = self.table(function)
        if table.arithmetic != "pace" and (table.reduction is not None or function not in ROLES):
            return table(x)  # type: ignore[no-any-return]
        wide = widened(x)
        if function == "exp":
            y = self._exp_from_below_zero(table, wide)
        elif function in ROLES:
            y = _functions.in_role(table, function, wide)
        elif table.reduction == "sqrt":
            y = _scaled_root(table, wide)
        elif x.dtype == getattr(torch, table.dtype):
            y = table(x)
        else:
            y = _functions.in_role(table, "activation", wide)
        return y.to(x.dtype)

    def _exp_from_below_zero(self, table: Table, x: Tensor) -> Tensor:
        """exp from a table that covers only x <= 0, as the hardware's does and the user's may."""
        small = _functions.in_role(table, "exp", torch.where(x > 0, -x, x))
        large = self.apply("reciprocal", torch.where((x > 0) & (small > 0), small, 1))
        return torch.where(x > 0, torch.where(small > 0, large, torch.inf), small)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        exp, reciprocal = self.table("exp"), self.table("reciprocal")
        return _functions.softmax(x, dim, exp=exp, reciprocal=reciprocal)  # type: ignore[no-any-return]

    def attention(self, *args: Any) -> Tensor:
        """Takes all the arguments of `scaled_dot_product_attention`, by position."""
        return attention(*args, exp=self.table("exp"), reciprocal=self.table("reciprocal"))

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, centred: bool) -> Tensor:
        """`layer_norm` over the last axis if `centred`, else `rms_norm`."""
        rsqrt = self.table("rsqrt")
        if centred:
            return _functions.layer_norm(x, weight, bias, eps, rsqrt=rsqrt)  # type: ignore[no-any-return]
        return _functions.rms_norm(x, weight, eps, rsqrt=rsqrt)  # type: ignore[no-any-return]


class TrainedTables(Tables):
    """Takes some activations from trainable `PwPA`s, which are children of the module."""

    def __init__(self, settings: Settings, children: dict[str, PwPA]) -> None:
        super().__init__(settings)
        self.children = children

    def trained_tables(self) -> dict[str, Table]:
        return {function: child.to_table() for function, child in self.children.items()}

    def apply(self, function: str, x: Tensor) -> Tensor:
        if function not in self.children:
            return super().apply(function, x)
        child, table = self.children[function], self.table(function)
        if table.arithmetic != "pace":
            return child(x)  # type: ignore[no-any-return]
        with torch.no_grad():
            y: Tensor = child(x.to(getattr(torch, table.dtype))).to(x.dtype)
        if not torch.is_grad_enabled():
            return y
        # Small gradients would be lost on a way back through 16 bits.
        smooth = _functions.pwpa(widened(x), child.coeffs, child.partition_points)
        return y + torch.where(smooth.isfinite(), smooth - smooth.detach(), 0).to(x.dtype)


def widened(x: Tensor) -> Tensor:
    """x in the dtype that PyTorch computes in, for operations that take several steps."""
    return x if x.dtype == torch.float64 else x.float()


def _scaled_root(table: Table, x: Tensor) -> Tensor:
    """The square root, of an x that is scaled exactly into the range of the table's format."""
    size = torch.where(x.isfinite() & (x > 0), x.detach(), 1)
    scale = (size.log2() / 2).floor().exp2()
    return _functions.in_role(table, "activation", x / scale / scale) * scale  # type: ignore[no-any-return]
