"""The public functions: `pwpa`, the transposes and the row operations."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from pypace._frameworks import call, operators_for
from pypace._runtime.plans import Plans
from pypace._runtime.roles import require_serves
from pypace._runtime.sources import Arrays
from pypace._table import Table

if TYPE_CHECKING:
    pass


def pwpa(
    x: Any,
    coeffs: Any,
    partition_points: Any,
    AoS: bool = True,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Evaluates a piecewise polynomial at each element of x.

    The piece is the count of interior points that are <= x, so a tie goes right and the end
    pieces extend outward. The table is read afresh on every call; a `Table` is quicker.

    Args:
        x: An array of any shape and strides, in float16, bfloat16, float32 or float64.
        coeffs: (P, D+1), highest power first, in powers of x itself; (D+1, P) with `AoS=False`;
            or either of them flat. On the host or on x's device.
        partition_points: (P+1,), non-decreasing. Only the outer two may be infinite. Bad points
            raise `ValueError`, or give NaN throughout if they are on a GPU or traced.
        AoS: The layout of `coeffs`.
        out: Where to write the result. It may be strided, and may be x itself.
        stream: The CUDA stream to run on, in place of the array library's current one.

    Returns:
        An array of x's type, device, shape and dtype.

    >>> pwpa([-2.0, 3.0], [[0, 0], [1, 0]], [-9, 0, 9])  # ReLU
    array([0., 3.])
    """
    source = Arrays(coeffs, partition_points, bool(AoS))
    if stream is None:  # each Python call shows in a small one's time
        return operators_for(x, coeffs, partition_points).evaluate(source, x, None, out, False)
    return call(source, x, None, out, stream, False)


def pwpa_base(
    x: Any,
    coeffs: Any,
    partition_points: Any,
    AoS: bool = True,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`pwpa` through the plain linear-scan kernel: the same arguments and bits, as a baseline.

    >>> pwpa_base([-2.0, 3.0], [[0, 0], [1, 0]], [-9, 0, 9])
    array([0., 3.])
    """
    return call(Arrays(coeffs, partition_points, bool(AoS)), x, None, out, stream, True)


def aos2soa(coeffs: Any, degree: int | None = None) -> Any:
    """(P, D+1) coefficients as a contiguous (D+1, P) array of the same type and device.

    `degree` is needed only for flat input.

    >>> aos2soa([[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    return operators_for(coeffs).transpose(coeffs, degree, True)


def soa2aos(coeffs: Any, degree: int | None = None) -> Any:
    """(D+1, P) coefficients as a contiguous (P, D+1) array: the inverse of `aos2soa`.

    >>> soa2aos([1.0, 3.0, 2.0, 4.0], degree=1).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    return operators_for(coeffs).transpose(coeffs, degree, False)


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
