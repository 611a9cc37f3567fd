"""The oracle against exact fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import oracle
from helpers import assert_same_bits, probes, random_table, random_values


def nearest(exact, dtype):
    """A fraction rounded to `dtype`, as a Python float."""
    info = ml_dtypes.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(exact / unit) * unit
    if abs(rounded) > Fraction(float(info.max)):
        return np.inf if exact > 0 else -np.inf
    return float(rounded)


def exact_fma(a, b, c, dtype):
    return nearest(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)), dtype)


def test_rounding_happens_once(rng, dtype):
    info = ml_dtypes.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant - 2, min(info.maxexp, 1022) + 1, 600)
    ties = np.ldexp(1 + (rng.integers(0, 64, 600) + 0.5) * float(info.eps), exponents)
    values = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    expected = [nearest(Fraction(value), dtype) for value in values]
    assert oracle.wide(oracle.round_to(values, dtype)).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["plain", "cancelling", "ties", "any exponent"])
def test_fma_is_exact(rng, dtype, kind):
    info = np.finfo(dtype)
    a, b, c = random_values(rng, (3, 2000), dtype)
    if kind == "cancelling":
        c = -a * b
    elif kind == "ties":  # the product is a hair from half a unit in c's last place
        steps = rng.integers(0, 4, (2, 2000)) * info.eps
        a, b = (1 + steps[0]).astype(dtype), (1 - steps[1]).astype(dtype) * np.spacing(c) / 2
    elif kind == "any exponent":
        shifts = rng.integers(info.minexp - info.nmant, info.maxexp - 4, (3, 2000))
        a, b, c = np.ldexp([a, b, c], shifts)
    expected = [exact_fma(*terms, dtype) for terms in zip(a, b, c, strict=True)]
    assert oracle.fma(a, b, c).tolist() == expected


@pytest.mark.parametrize("table_dtype", ["float16", "float32", "float64"])
def test_evaluation_follows_the_rules(rng, dtype, table_dtype):
    coeffs, points = random_table(rng, 9, 4, table_dtype, "repeated")
    x = probes(rng, points, dtype, count=40)
    x = x[np.abs(oracle.wide(x)) < 100]
    work = "float64" if "float64" in (dtype, table_dtype) else "float32"
    expected = []
    for value in oracle.wide(x):
        y, *rest = coeffs[sum(float(point) <= value for point in points[1:-1])]
        for coefficient in rest:
            y = exact_fma(y, value, coefficient, work)
        expected.append(nearest(Fraction(y), dtype))
    assert_same_bits(oracle.evaluate(x, coeffs, points), np.array(expected).astype(dtype))


@pytest.mark.parametrize(
    ("row", "limits"),
    [
        ([0, 0, 0], [0, 0]),
        ([0, 0, 7], [7, 7]),
        ([0, -2, 7], [np.inf, -np.inf]),
        ([1, -2, 7], [np.inf, np.inf]),
    ],
)
def test_limits(row, limits):
    y = oracle.evaluate([-np.inf, np.inf, np.nan], np.array([row], float), [0, 1])
    np.testing.assert_array_equal(y, [*limits, np.nan])


def test_gradients_of_a_known_table():
    (for_x, _), (for_coeffs, _) = oracle.gradients(
        [0.5, 2.0, 3.0], [[1.0, 2, 3], [4, 5, 6]], [0, 1, 4], [1, 10, 100], origins=[0, 1]
    )
    assert for_x.tolist() == [3, 130, 2100]
    assert for_coeffs.tolist() == [[0.25, 0.5, 1], [410, 210, 110]]
