"""Arrays long enough for the CPU to lay a table out anew, against the oracle."""

import pytest

import oracle
import pypace
from helpers import SPACINGS, assert_same_bits, every_value, probes, random_table


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spacing", SPACINGS)
def test_search_trees_of_every_depth(rng, dtype, spacing):
    for pieces in (1, 2, 4, 7, 16, 17, 64, 100, 256, 511):
        coeffs, points = random_table(rng, pieces, 1, dtype, spacing)
        x = probes(rng, points, dtype, count=200 + 8 * pieces)
        assert_same_bits(pypace.pwpa(x, coeffs, points), oracle.evaluate(x, coeffs, points), x)


@pytest.mark.parametrize(("shift", "scale"), [(1e15, 1), (-1e15, 1), (0, 1e300), (0, 1e-300)])
def test_float64_points_that_float32_cannot_tell_apart(rng, shift, scale):
    coeffs, points = random_table(rng, 200, 0, "float64", "clustered")
    points = points * scale + shift
    x = probes(rng, points, "float64", count=3000)
    assert_same_bits(pypace.pwpa(x, coeffs, points), oracle.evaluate(x, coeffs, points), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pwpa_on_a_long_16_bit_array(rng, dtype):
    coeffs, points = random_table(rng, 37, 5)
    expected = oracle.evaluate(every_value(dtype), coeffs, points)
    order = rng.integers(0, 2**16, 600_001)
    assert_same_bits(pypace.pwpa(every_value(dtype)[order], coeffs, points), expected[order])
