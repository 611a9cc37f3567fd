"""What evaluation must give, to the bit, written from the rules alone. It imports nothing of ours.

Arguments are NumPy arrays, whose dtypes matter; coefficients are (pieces, degree + 1).
"""

from fractions import Fraction

import ml_dtypes
import numpy as np


def wide(values):
    """As float64, which holds every supported dtype exactly."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(values).astype(np.float64)


@np.errstate(all="ignore")
def round_to(values, dtype):
    """Rounds once, to nearest and ties to even. A cast to bfloat16 would round twice."""
    values, info = wide(values), ml_dtypes.finfo(dtype)
    last_place = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)).astype(dtype)


def _two_sum(a, b):
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _add_rounding_to_odd(a, b):
    """The sum with a sticky last bit, so that rounding it again is like rounding once."""
    total, rest = _two_sum(a, b)
    nudge = np.isfinite(total) & (rest != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, rest)), total)


def _two_product(a, b):
    def split(value):
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a_high, a_low), (b_high, b_low), product = split(a), split(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _fma_of_fractions(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def _fma_float64(a, b, c):
    """Boldo and Melquiond's emulation, and fractions where its terms would leave the range."""
    product, product_rest = _two_product(a, b)
    total, total_rest = _two_sum(c, product)
    result = total + _add_rounding_to_odd(total_rest, product_rest)
    factors_finite = np.isfinite(a) & np.isfinite(b)
    result = np.where(factors_finite, np.where(np.isfinite(c), result, c), product + c)
    extreme = np.any([np.abs(np.frexp(term)[1]) > 400 for term in (a, b, c)], axis=0)
    for i in np.flatnonzero(extreme & factors_finite & np.isfinite(c)):
        result[i] = _fma_of_fractions(a[i], b[i], c[i])
    return result


@np.errstate(all="ignore")
def fma(a, b, c):
    """a * b + c rounded once, for 1-d arrays that are all float32 or all float64."""
    if a.dtype == np.float64:
        return _fma_float64(a, b, c)
    return _add_rounding_to_odd(wide(a) * wide(b), wide(c)).astype(np.float32)


def arithmetic_dtype(x, coeffs):
    return np.dtype("float64" if "float64" in (x.dtype.name, coeffs.dtype.name) else "float32")


def piece_of(x, points):
    """The count of interior points that are <= x."""
    return np.searchsorted(wide(points)[1:-1], wide(x), side="right")


def _limit(rows, t):
    """Each row's polynomial at an infinite t."""
    leading = np.argmax(rows != 0, axis=1)
    power = np.where(rows.any(axis=1), rows.shape[1] - 1 - leading, 0)
    return rows[np.arange(len(rows)), leading] * t**power


def _bring_inside(x, points, outside):
    """Where to evaluate, as float64, and whether x lay beyond the outer points."""
    first, last = wide(points)[[0, -1]]
    at = wide(x).reshape(-1)
    if outside == "periodic":  # exact only where this sum is: tests use short binary fractions
        return first + np.mod(at - first, last - first), np.zeros(at.shape, bool)
    rounded = wide(round_to([first, last], x.dtype))
    rounded = np.where(np.isfinite(rounded), rounded, [first, last])
    beyond = (at < min(first, rounded[0])) | (at > max(last, rounded[1]))
    if outside == "extend":
        return at, np.zeros(at.shape, bool)
    return np.where(beyond, np.nan if outside == "nan" else np.clip(at, first, last), at), beyond


@np.errstate(all="ignore")
def _locate(x, coeffs, points, origins, outside):
    """For each element: its piece, the polynomial's argument, and whether it lay beyond."""
    work = arithmetic_dtype(x, coeffs)
    at, beyond = _bring_inside(x, points, outside)
    piece = piece_of(at, points)
    t = at.astype(work)
    if origins is not None:
        t = t - np.asarray(origins).astype(work)[piece]
    return piece, t, beyond


@np.errstate(all="ignore")
def evaluate(x, coeffs, points, *, origins=None, outside="extend", gate=None):
    """The table at x, with x's shape and dtype."""
    x, coeffs = np.asarray(x), np.asarray(coeffs)
    piece, t, beyond = _locate(x, coeffs, points, origins, outside)
    coeffs = coeffs.astype(t.dtype)
    y = coeffs[piece, 0]
    for column in coeffs.T[1:]:
        y = fma(y, t, column[piece])
    infinite = np.isinf(t)
    y[infinite] = _limit(coeffs[piece[infinite]], t[infinite])
    y[np.isnan(t)] = np.nan
    if outside == "zero":
        y[beyond] = 0
    y = round_to(y, x.dtype).reshape(x.shape)
    return y if gate is None else round_to(wide(y) * wide(gate), x.dtype)


@np.errstate(all="ignore")
def gradients(x, coeffs, points, grad_out, *, origins=None, outside="extend"):
    """The gradients of sum(grad_out * table(x)) for finite x, in float64 and not to the bit.

    Returns those for x and for the coefficients, each paired with the sum of its terms'
    magnitudes, to which rounding errors are proportional.
    """
    x, coeffs = np.asarray(x), np.asarray(coeffs)
    piece, t, beyond = _locate(x, coeffs, points, origins, outside)
    exponents = np.arange(coeffs.shape[1])[::-1]
    terms = wide(grad_out).reshape(-1, 1) * wide(t)[:, None] ** exponents
    if outside == "zero":
        terms[beyond] = 0
    slopes = terms[:, 1:] * (wide(coeffs) * exponents)[piece, :-1]
    if outside == "clamp":
        slopes[beyond] = 0

    def by_piece(values):
        return np.stack([np.bincount(piece, column, len(coeffs)) for column in values.T], axis=1)

    for_x = slopes.sum(axis=1).reshape(x.shape), np.abs(slopes).sum(axis=1).reshape(x.shape)
    return for_x, (by_piece(terms), by_piece(np.abs(terms)))
