"""The four dtypes, which go by name. NumPy lacks bfloat16, so its values are held as float32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._binding import lib

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

CODES: dict[str, int] = {
    "float16": lib.PACE_FLOAT16,
    "bfloat16": lib.PACE_BFLOAT16,
    "float32": lib.PACE_FLOAT32,
    "float64": lib.PACE_FLOAT64,
}
SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def require_supported(dtype: str, name: str) -> str:
    if dtype not in CODES:
        raise TypeError(f"{name} has dtype {dtype}; expected float16, bfloat16, float32 or float64")
    return dtype


def arithmetic_dtype(*dtypes: str) -> str:
    """The type that Horner's rule runs in, given the dtypes of x and the coefficients."""
    return "float64" if "float64" in dtypes else "float32"


def holder(dtype: str) -> str:
    """The NumPy dtype that holds this dtype's values."""
    return "float32" if dtype == "bfloat16" else dtype


def round_to(values: ArrayLike, dtype: str) -> NDArray[Any]:
    """`values` rounded once to `dtype`, to nearest even, as a new array of its holder."""
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        if dtype == "bfloat16":
            wide = np.asarray(values, np.float64)
            # Eight significant bits, and fewer among the subnormals.
            spacing = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 8, -133))
            values = np.rint(wide / spacing) * spacing
        return np.array(values, holder(dtype))


def to_bits(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Values that are exact in `dtype`, contiguous and as libpace reads them."""
    held = np.require(values, holder(dtype), "C")
    if dtype == "bfloat16":
        return np.asarray(held.view(np.uint32) >> 16, np.uint16)
    return held


def from_bits(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The inverse of `to_bits`, for any array whose items have the dtype's size."""
    if dtype == "bfloat16":
        return np.asarray(bits.view(np.uint16).astype(np.uint32) << 16, np.uint32).view(np.float32)
    return bits.view(dtype)
