"""A Transformer's row operations, with tables for their non-linear steps."""

from __future__ import annotations

import math
import operator
from typing import Any

from pypace._operators import operators_for
from pypace._plans import Plans
from pypace._roles import require_serves
from pypace._table import Table


def plans_for(table: Table, role: str) -> Plans:
    if not isinstance(table, Table):
        raise TypeError(
            f"{role} is a {type(table).__name__}; expected a Table, such as pypace.fit({role!r})"
        )
    table._plans.check(require_serves, role)
    return table._plans


def _normalize(x: Any, weight: Any, bias: Any, eps: float, rsqrt: Table, centred: bool) -> Any:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number >= 0")
    plans = plans_for(rsqrt, "rsqrt")
    return operators_for(x, weight, bias).normalize(plans, x, weight, bias, float(eps), centred)


def softmax(x: Any, axis: int = -1, *, exp: Table, reciprocal: Table) -> Any:
    """`exp(x - max) * reciprocal(sum)` along an axis, in one kernel.

    A difference at which the true exp underflows, or that lies below the exp table's domain, gives
    exactly 0. So masks need no special care: a row of the most negative float is uniform, and a row
    of -inf is NaN. The result has x's type, device, shape and dtype.

    >>> from pypace import fit
    >>> softmax([0.0, 0.0, -1e30], exp=fit("exp"), reciprocal=fit("reciprocal")).round(4)
    array([0.5, 0.5, 0. ])
    """
    tables = plans_for(exp, "exp"), plans_for(reciprocal, "reciprocal")
    return operators_for(x).softmax(*tables, x, operator.index(axis))


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, rsqrt: Table
) -> Any:
    """`(x - mean) * rsqrt(variance + eps) * weight + bias` over the last axis, in one kernel.

    `weight` and `bias` have shape `x.shape[-1:]` and any float dtype, and are on x's device. The
    result has x's type, device, shape and dtype.

    >>> from pypace import fit
    >>> layer_norm([1.0, 3.0], rsqrt=fit("rsqrt")).round(4)
    array([-1.,  1.])
    """
    return _normalize(x, weight, bias, eps, rsqrt, centred=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, rsqrt: Table) -> Any:
    """`x * rsqrt(mean(x**2) + eps) * weight` over the last axis, in one kernel.

    `weight` has shape `x.shape[-1:]` and any float dtype, and is on x's device. The result has x's
    type, device, shape and dtype.

    >>> from pypace import fit
    >>> rms_norm([-2.0, 2.0], rsqrt=fit("rsqrt")).round(4)
    array([-1.,  1.])
    """
    return _normalize(x, weight, None, eps, rsqrt, centred=False)
