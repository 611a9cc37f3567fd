"""The public functions on a table in the caller's arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._arrays import library_of, stream_of
from pypace._binding import check, ffi, lib
from pypace._dtypes import CODES, from_bits, to_bits
from pypace._operators import operators_for
from pypace._sources import Arrays, Source

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pypace._definition import Definition


def call(source: Source, x: Any, gate: Any, out: Any, stream: Any, linear_scan: bool) -> Any:
    """Evaluates on x's current stream, which `stream` becomes meanwhile if it is given."""
    operators = operators_for(x, gate, *source.arrays)
    if stream is None:
        return operators.evaluate(source, x, gate, out, linear_scan)
    with library_of(x).use_stream(stream_of(stream), x):
        return operators.evaluate(source, x, gate, out, linear_scan)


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


def evaluate_in_dtype(definition: Definition, values: NDArray[Any]) -> NDArray[Any]:
    """The table at values that are exact in its dtype, in that dtype (bfloat16 as float32)."""
    x = to_bits(values, definition.dtype)
    y = np.empty_like(x)
    table, _arrays = definition.new_struct()
    dtype = CODES[definition.dtype]
    check(
        lib.pace_evaluate_contiguous(table, dtype, x.size, x.ctypes.data, y.ctypes.data, ffi.NULL)
    )
    return from_bits(y, definition.dtype)
