"""The public functions: `pwpa`, the transposes and the row operations."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from pypace._frameworks import evaluate, on_stream, route_for
from pypace._frameworks.columns import attribute, evaluate_columns, flat_columns
from pypace._ops import DEFAULTS, EVALUATE, LAYER_NORM, RMS_NORM, SOFTMAX, Operation, Options
from pypace._runtime.plans import Plans
from pypace._runtime.sources import Arrays
from pypace._spec.description import Description
from pypace._table import Table

if TYPE_CHECKING:
    pass


_AOS, _SOA, _SCANNED_AOS, _SCANNED_SOA = (
    Description(soa=soa, linear_scan=scan).to_text()
    for scan in (False, True)
    for soa in (False, True)
)


def pwpa(
    x: Any,
    coeffs: Any,
    partition_points: Any,
    AoS: bool = True,
    *,
    origins: Any = None,
    axis: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Evaluates a piecewise polynomial at each element of x.

    The piece is the count of interior points that are <= x, so a tie goes right and the end
    pieces extend outward. The table is read afresh on every call; a `Table` is quicker.

    Args:
        x: An array of any shape and strides, in float16, bfloat16, float32 or float64.
        coeffs: (P, D+1), highest power first, in powers of x itself; (D+1, P) with `AoS=False`;
            or either of them flat. Further axes V are columns. On the host or on x's device.
        partition_points: (P+1,), non-decreasing. Only the outer two may be infinite. Bad points
            raise `ValueError`, or give NaN throughout if they are on a GPU or traced.
        AoS: The layout of `coeffs`.
        origins: (P,). Piece i is then in powers of `x - origins[i]`, which keeps a table far from
            zero accurate. In float64 they make the arithmetic float64, as coefficients do.
        axis: With V == (x.shape[axis],), index c along this axis uses column c.
        out: Where to write the result. It may be strided, and may be x itself.
        stream: The CUDA stream to run on, in place of the array library's current one.

    Returns:
        An array of x's type, device and dtype. Its shape is x's, followed by V unless `axis` is
        given.

    >>> pwpa([-2.0, 3.0], [[0, 0], [1, 0]], [-9, 0, 9])  # ReLU
    array([0., 3.])
    """
    settings = _AOS if AoS else _SOA
    # Each Python call shows in a small call's time.
    if stream is origins is axis is None and attribute(coeffs, "ndim", 3) < 3:
        source = Arrays((coeffs, partition_points, None), settings)
        return route_for(x, coeffs, partition_points).run(
            EVALUATE, (source,), (x, None), DEFAULTS, out
        )
    return _evaluate_arrays(x, (coeffs, partition_points, origins), settings, axis, out, stream)


def _evaluate_arrays(x: Any, table: Any, settings: str, axis: Any, out: Any, stream: Any) -> Any:
    coeffs, points, origins = table
    with on_stream(stream, x):
        coeffs, value_shape = flat_columns(coeffs)
        if origins is not None:  # libpace takes them in the coefficients' arithmetic dtype.
            if _arithmetic_of(origins) == "float64" != _arithmetic_of(coeffs):
                coeffs = route_for(coeffs).cast(coeffs, "float64")
            origins = route_for(origins).cast(origins, _arithmetic_of(coeffs))
        source = Arrays((coeffs, points, origins), settings)
        if value_shape or axis is not None:
            return evaluate_columns(source, value_shape, x, axis, None, out, None)
        return evaluate(source, x, None, out, None)


def _arithmetic_of(array: Any) -> str:
    """Lists and integers count as float64."""
    name = str(attribute(array, "dtype", ""))
    return "float32" if name.endswith(("float16", "float32")) else "float64"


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
    settings = _SCANNED_AOS if AoS else _SCANNED_SOA
    return _evaluate_arrays(x, (coeffs, partition_points, None), settings, None, out, stream)


def aos2soa(coeffs: Any, degree: int | None = None) -> Any:
    """(P, D+1) coefficients as a contiguous (D+1, P) array of the same type and device.

    `degree` is needed only for flat input.

    >>> aos2soa([[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    return route_for(coeffs).transpose(coeffs, degree, True)


def soa2aos(coeffs: Any, degree: int | None = None) -> Any:
    """(D+1, P) coefficients as a contiguous (P, D+1) array: the inverse of `aos2soa`.

    >>> soa2aos([1.0, 3.0, 2.0, 4.0], degree=1).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    return route_for(coeffs).transpose(coeffs, degree, False)


def plans_for(table: Table, role: str) -> Plans:
    """The plans of a table that has been checked to stand for the function of this name."""
    if not isinstance(table, Table):
        raise TypeError(
            f"{role} is a {type(table).__name__}; expected a Table, such as pypace.fit({role!r})"
        )
    table._plans.require_serves(role)
    return table._plans


def in_role(table: Table, role: str, x: Any, gate: Any = None) -> Any:
    """The table at x as a model applies it: see `pace_role`. It has the gradients of any table."""
    plans = table._plans if role == "activation" else plans_for(table, role)
    return route_for(x, gate).run(EVALUATE, (plans,), (x, gate), Options(0, role))


def _normalize(operation: Operation, arrays: tuple[Any, ...], eps: float, rsqrt: Table) -> Any:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number >= 0")
    tables = (plans_for(rsqrt, "rsqrt"),)
    return route_for(*arrays).run(operation, tables, arrays, Options(eps=float(eps)))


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
    return route_for(x).run(SOFTMAX, tables, (x,), Options(axis=operator.index(axis)))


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
    return _normalize(LAYER_NORM, (x, weight, bias), eps, rsqrt)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, rsqrt: Table) -> Any:
    """`x * rsqrt(mean(x**2) + eps) * weight` over the last axis, in one kernel.

    `weight` has shape `x.shape[-1:]` and any float dtype, and is on x's device. The result has x's
    type, device, shape and dtype.

    >>> from pypace import fit
    >>> rms_norm([-2.0, 2.0], rsqrt=fit("rsqrt")).round(4)
    array([-1.,  1.])
    """
    return _normalize(RMS_NORM, (x, weight), eps, rsqrt)
