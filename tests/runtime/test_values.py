"""The rules for pieces, arithmetic, NaN, infinity and dtypes."""

import numpy as np
import pytest

import oracle
import pypace
from calls import LARGE, MEDIUM, STEPS, WAYS, check, each_way, values
from helpers import assert_same_bits, every_value, probes, random_table, random_values

INF, NAN = np.inf, np.nan


def test_every_library_gives_the_oracles_bits(library, rng, dtype):
    coeffs, points = random_table(rng, 13, 3, dtype)
    check(library, probes(rng, points, dtype), coeffs, points)


@each_way
def test_ties_go_right_and_the_ends_extend(backend, way, dtype):
    x = np.array([-INF, -1, 0, 0.5, 1, 2, 3, 4, INF, NAN]).astype(dtype)
    expected = np.array([10, 10, 10, 10, 20, 30, 30, 30, 30, NAN]).astype(dtype)
    assert_same_bits(values(way, backend, x, *STEPS), expected)


@each_way
def test_both_zeros_tie_with_either_zero(backend, way):
    for zero in (0.0, -0.0):
        x, points = np.float32([-1e-45, -0.0, 0.0]), np.float32([-1, zero, 1, 2])
        assert values(way, backend, x, STEPS[0], points).tolist() == [10, 20, 20]


@each_way
def test_padded_relu_has_its_limits(backend, way, dtype):
    relu = np.float32([[0, 0, 0, 0], [0, 0, 1, 0]]), np.float32([-1, 0, 1])
    x = np.array([-INF, INF, -2, 2]).astype(dtype)
    assert values(way, backend, x, *relu).tolist() == [0, INF, 0, 2]


@pytest.mark.parametrize("degree", [0, 1, 2, 3, 4, 8])
def test_limits_whichever_coefficient_leads(backend, rng, dtype, degree):
    x = np.array([-INF, INF, NAN, 1.5]).astype(dtype)
    for zeros in range(degree + 2):
        coeffs, points = random_table(rng, 2, degree, "float32", "infinite")
        coeffs[:, :zeros] = 0
        check(backend, x, coeffs, points, ["aos", "table"], [None, MEDIUM])


@each_way
def test_even_pieces_are_not_found_by_multiplying(backend, way):
    index, points = np.arange(256, dtype="float32")[:, None], np.linspace(-5, 5, 257, dtype="f4")
    x = np.float32([-1e-8, np.nextafter(np.float32(5), np.float32(0))])
    assert values(way, backend, x, index, points).tolist() == [127, 255]


@each_way
def test_points_are_compared_as_real_numbers(backend, way):
    tenth = float(np.float32(0.1))
    points = np.array([-1, tenth + 1e-12, 1e300, INF])
    x = np.float32([tenth, np.nextafter(np.float32(tenth), np.float32(1)), 3e38, INF])
    assert values(way, backend, x, STEPS[0], points).tolist() == [10, 20, 20, 30]
    points = np.array([-INF, -1e300, 1e-300, 1])
    x = np.float32([-INF, -3e38, 0, 1e-45])
    assert values(way, backend, x, STEPS[0], points).tolist() == [10, 20, 20, 30]


@each_way
def test_a_step_is_fused(backend, way):
    x = np.float32([1 + 2**-12])
    line = np.float32([[1 + 2**-12, -(1 + 2**-11)]]), np.float32([0, 1])
    assert values(way, backend, x, *line).tolist() == [2**-24]


@each_way
@pytest.mark.parametrize(("dtype", "half_step"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_a_float64_result_is_rounded_once(backend, way, dtype, half_step):
    above_a_tie = np.array([[1 + half_step + 2**-40]]), np.array([0.0, 1])
    y = values(way, backend, np.zeros(1, dtype), *above_a_tie)
    assert y.tolist() == [1 + 2 * half_step]


@pytest.mark.parametrize("coeffs_dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("points_dtype", ["float16", "bfloat16", "float32", "float64"])
def test_any_mix_of_dtypes(backend, rng, dtype, coeffs_dtype, points_dtype):
    coeffs, points = random_table(rng, 21, 4, coeffs_dtype, points_dtype=points_dtype)
    check(backend, probes(rng, points, dtype), coeffs, points, counts=[None, MEDIUM])


def test_subnormal_inputs_coefficients_points_and_results(backend, rng, dtype):
    tiny = float(np.arange(2, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)[1])
    points = (np.array([-100, -7, 0, 3, 100]) * tiny).astype(dtype)
    coeffs = np.stack([rng.uniform(0.3, 2, 4), rng.integers(1, 9, 4) * tiny], 1).astype(dtype)
    x = (np.arange(-50, 50) * tiny).astype(dtype)
    assert np.count_nonzero(oracle.wide(oracle.evaluate(x, coeffs, points))) > 90
    check(backend, x, coeffs, points, counts=[None, MEDIUM])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("pieces", "degree", "table_dtype"),
    [(1, 0, "float32"), (16, 3, None), (300, 7, "float32"), (37, 2, "float64")],
)
def test_every_16_bit_input(backend, rng, dtype, pieces, degree, table_dtype):
    table = random_table(rng, pieces, degree, table_dtype or dtype)
    check(backend, every_value(dtype), *table)
    check(backend, every_value(dtype), *table, ["soa", "table"], [LARGE])


@pytest.mark.parametrize("degree", [*range(18), 31, 40, 255])
def test_every_degree(backend, rng, degree):
    for dtype in ("float32", "float64"):
        coeffs, points = random_table(rng, 7, degree, dtype)
        x = random_values(rng, 100, dtype) / 4
        check(backend, x, coeffs, points, counts=[None, MEDIUM])


def test_coefficients_that_are_not_finite_stay_in_their_piece(backend):
    coeffs = np.float32([[1, 2], [NAN, 0], [0, INF], [3, 4]])
    check(backend, np.float32([0, 1, 2, 3]), coeffs, np.float32([0, 1, 2, 3, 4]))


@pytest.mark.parametrize("x", [[1, 3], (1.0, 3.0), np.array([1, 3]), np.uint8([1, 3])], ids=repr)
def test_lists_and_integers_count_as_float64(x):
    quarter = [[0.25, 0]], [0, 4]
    for y in (pypace.pwpa(x, *quarter), pypace.Table(*quarter)(x)):
        assert_same_bits(y, np.array([0.25, 0.75]))


@pytest.mark.parametrize("x", [3, 3.0, np.float64(3), np.int32(3)], ids=repr)
def test_a_number_counts_as_float64(x):
    for y in (pypace.pwpa(x, [[0.1, 0]], [0, 4]), pypace.Table([[0.1, 0]], [0, 4])(x)):
        assert_same_bits(np.asarray(y), np.array(3 * 0.1))


def test_a_numpy_scalar_keeps_its_dtype(dtype):
    y = pypace.pwpa(np.dtype(dtype).type(1.5), *STEPS)
    assert_same_bits(np.asarray(y), np.array(20).astype(dtype))


def test_tables_of_lists_and_integers_count_as_float64(library, rng):
    x = random_values(rng, 200)
    coeffs, points = np.array([[3, -7, 2**24 + 1], [5, 1, 9]]), np.array([-1, 0, 1])
    expected = oracle.evaluate(x, coeffs.astype(float), points)
    for table in [(coeffs, points), (coeffs.tolist(), points.tolist())]:
        assert_same_bits(library.numpy(pypace.pwpa(library.array(x), *table)), expected)
        assert_same_bits(library.numpy(pypace.Table(*table)(library.array(x))), expected)


@pytest.mark.parametrize("aos", [True, False])
def test_flat_coefficients(library, rng, aos):
    coeffs, points = random_table(rng, 5, 2)
    x = random_values(rng, 100)
    flat = (coeffs if aos else coeffs.T).ravel()
    y = pypace.pwpa(library.array(x), library.array(flat), library.array(points), aos)
    assert_same_bits(library.numpy(y), oracle.evaluate(x, coeffs, points))


def test_pwpa_reads_its_table_afresh(library, rng):
    x = random_values(rng, MEDIUM)
    first, second = random_table(rng, 9, 1), random_table(rng, 9, 1)
    for place in (library.array, np.array):
        coeffs, points = map(place, first)
        pypace.pwpa(library.array(x), coeffs, points)
        coeffs[...], points[...] = map(place, second)
        y = pypace.pwpa(library.array(x), coeffs, points)
        assert_same_bits(library.numpy(y), oracle.evaluate(x, *second))


def test_the_torchpace_name_of_the_plain_kernel():
    assert pypace._pwpa([0.5, 2.5], *STEPS, True).tolist() == [10, 30]


def test_one_evaluation_leaves_nothing_for_the_next(backend, rng):
    """Scratch memory is reused, so tables of one size in turn would show stale contents."""
    for dtype in ("float16", "bfloat16", "float16"):
        check(backend, every_value(dtype), *random_table(rng, 8, 1), WAYS[:1], [LARGE])
