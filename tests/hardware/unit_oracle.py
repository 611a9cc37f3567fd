"""The PACE unit, worked out from its parameter memory with nothing of pypace's."""

from fractions import Fraction

import ml_dtypes
import numpy as np

from oracle import _add_rounding_to_odd, round_to, wide


def bits_of(values):
    return values.view(f"u{values.dtype.itemsize}").astype(np.uint32)


def pack(coeffs, bounds, eps, eps_const, dtype):
    """Words for coeffs (P, D+1) and sorted bounds (P-1,)."""
    tree, ranges = [], [(0, len(bounds))]
    for first, stop in ranges:
        if first < stop:
            middle = (first + stop) // 2
            tree.append(bounds[middle])
            ranges += [(first, middle), (middle + 1, stop)]
    compared = bits_of(round_to([*tree, eps], dtype))
    if dtype == "float16":
        compared = compared >> 15 << 31 | 0x70000000 | (compared >> 10 & 31) << 23 | compared & 1023
    if dtype == "bfloat16":
        compared = compared >> 15 << 31 | (compared >> 7 & 255) << 23 | compared & 127
    plain = [bits_of(round_to(values, dtype)) for values in (np.ravel(coeffs, "F"), [eps_const])]
    return np.concatenate([plain[0], compared, plain[1]])


def fma(a, b, c, dtype):
    """The product is exact in float64, and a sum rounded to odd can be rounded again."""
    return wide(round_to(_add_rounding_to_odd(a * b, c), dtype))


def fma_of_fractions(a, b, c, dtype):
    """The same for one finite result, straight from the definition."""
    exact, info = Fraction(a) * Fraction(b) + Fraction(c), ml_dtypes.finfo(dtype)
    spacing = Fraction(float(info.smallest_subnormal))
    while abs(exact) >= spacing * 2 ** (info.nmant + 1):
        spacing *= 2
    return float(round(exact / spacing) * spacing)


def _polynomial(t, coeffs, bounds, dtype):
    column = t[:, None]
    above = (column > bounds) | (column == bounds) & np.signbit(bounds) & ~np.signbit(column)
    rows = coeffs[above.sum(axis=1)]
    value = rows[:, 0]
    for coefficient in rows.T[1:]:
        value = fma(value, t, coefficient, dtype)
    leading = (rows != 0).argmax(axis=1)
    power = np.where(rows.any(axis=1), rows.shape[1] - 1 - leading, 0)
    limit = rows[np.arange(t.size), leading] * t**power
    return np.where(np.isnan(t), np.nan, np.where(np.isinf(t), limit, value))


@np.errstate(all="ignore")
def evaluate(x, coeffs, bounds, eps, eps_const, mode):
    dtype, x = x.dtype.name, wide(x)
    coeffs, bounds, eps, eps_const = (
        wide(round_to(v, dtype)) for v in (coeffs, bounds, eps, eps_const)
    )
    if mode == "pwpa":
        return round_to(_polynomial(x, coeffs, bounds, dtype), dtype)
    size, root = np.abs(x), 1 if mode == "inv" else 2
    steps = (np.frexp(size)[1] - 1) // root
    t = np.ldexp(size, -root * steps)
    extreme = (size == 0) | np.isinf(size)  # these count as powers of two beyond any range
    t, steps = np.where(extreme, 1, t), np.where(extreme, np.where(size == 0, -2000, 2000), steps)
    y = np.ldexp(_polynomial(t, coeffs, bounds, dtype), steps if mode == "sqrt" else -steps)
    y = np.where(size < eps, np.abs(eps_const), y)
    return round_to(np.where(np.signbit(x), -y, y), dtype)
