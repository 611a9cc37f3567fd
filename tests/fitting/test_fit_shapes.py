"""smooth, monotone and exact_at hold in the stored table, alone and together."""

import numpy as np
import pytest
from scipy import interpolate, special

import oracle
import pypace
from references import NAMED, assert_honest, sorted_inputs


def assert_smooth(table, order):
    """The stored polynomials' derivatives agree at each point, to the dtype's rounding."""
    coeffs, origins = oracle.wide(table.local_coeffs), oracle.wide(table.origins)
    points = oracle.wide(table.partition_points[1:-1])
    for _ in range(order + 1):
        left = np.polyval(coeffs[:-1].T, points - origins[:-1])
        right = np.polyval(coeffs[1:].T, points - origins[1:])
        tolerance = 1e-9 if table.dtype == "float64" else 1e-5
        np.testing.assert_allclose(left, right, atol=tolerance * np.abs(left).max())
        coeffs = (coeffs * np.arange(coeffs.shape[1])[::-1])[:, :-1]


def assert_monotone(table, domain, direction=1):
    for dtype in {table.dtype, "float64" if table.arithmetic == "wide" else table.dtype}:
        y = oracle.wide(table(sorted_inputs(table, domain, dtype)))
        assert (direction * np.diff(y)).min() >= 0


def assert_exact(table, f, points):
    x = oracle.round_to(np.array(points, float), table.dtype)
    np.testing.assert_array_equal(table(x), oracle.round_to(f(oracle.wide(x)), table.dtype))


@pytest.mark.parametrize(("smooth", "degree"), [(1, 2), (2, 3), (2, 7)])
@pytest.mark.parametrize("error", ["abs", "rel", "l2"])
def test_smooth_pieces(error, smooth, degree):
    table = pypace.fit(np.log, (2, 50), pieces=8, degree=degree, smooth=smooth, error=error)
    assert_smooth(table, smooth)
    assert_honest(table, np.log, (2, 50))
    assert table.max_error < 4e-3


def test_a_smooth_least_squares_fit_is_scipys():
    points, x = np.linspace(0, 9, 8), np.linspace(0, 9, 40_001)[1::2]
    spline = interpolate.make_lsq_spline(x, np.sin(x), np.pad(points, 3, mode="edge"))
    table = pypace.fit(np.sin, (0, 9), partition=points, smooth=2, error="l2", dtype="float64")
    np.testing.assert_allclose(table(x), spline(x), atol=1e-6)


def test_a_smooth_table_needs_half_an_even_splines_pieces():
    def runge(x):
        return 1 / (1 + 25 * x * x)

    table, x = pypace.fit(runge, (-1, 1), tol=1e-4, degree=3, smooth=2), np.linspace(-1, 1, 9999)
    knots = np.linspace(-1, 1, 2 * table.pieces + 1)
    assert np.abs(interpolate.CubicSpline(knots, runge(knots))(x) - runge(x)).max() > 1e-4
    assert np.abs(table(x) - runge(x)).max() <= 1e-4
    assert_smooth(table, 2)


def test_smoothness_reaches_the_tails_and_across_a_reduction():
    gelu = pypace.fit("gelu", smooth=2)
    assert_smooth(gelu, 2)
    assert gelu.max_error < 6e-5
    x = 4 + np.array([-2e-7, -1e-7, 1e-7, 2e-7])
    y = pypace.fit("rsqrt", pieces=4, degree=2, smooth=1, dtype="float64")(x)
    assert y[1] - y[0] == pytest.approx(y[3] - y[2], rel=1e-5)


@pytest.mark.parametrize(
    ("f", "domain", "options"),
    [
        (special.ndtr, (-10, 10), {"degree": 5}),
        (special.ndtr, (-10, 10), {"degree": 2, "dtype": "float16"}),
        (special.ndtr, (-10, 10), {"error": "l2", "dtype": "float64"}),
        (lambda x: np.exp(-x * x), (0, 9), {"degree": 2}),
        (lambda x: x + np.sin(x), (0, 20), {}),
        (lambda x: np.floor(x) + x * x / 10, (0, 5), {"degree": 5, "dtype": "float64"}),
        (np.sqrt, (0, 1), {"degree": 0}),
        (np.tanh, (-5, 5), {"arithmetic": "pace", "dtype": "bfloat16"}),
    ],
)
def test_monotone_tables_never_turn(f, domain, options):
    table = pypace.fit(f, domain, pieces=8, monotone=True, **options)
    assert_monotone(table, domain, np.sign(f(domain[1]) - f(domain[0])))
    assert_honest(table, f, domain)
    if "arithmetic" not in options:
        assert table.max_error < 3 * pypace.fit(f, domain, pieces=8, **options).max_error + 1e-14


def test_a_reduced_table_is_monotone_from_one_range_to_the_next():
    table = pypace.fit("exp", pieces=2, degree=2, monotone=True)
    seams = np.log(2) * (np.arange(-3, 3) + 0.5)
    assert np.diff(table((seams[:, None] + np.linspace(-1e-6, 1e-6, 9)).ravel())).min() > 0


@pytest.mark.parametrize(
    ("f", "domain", "points", "options"),
    [
        ("tanh", None, (0, 100), {}),
        ("gelu", None, (0, 1, -6), {"dtype": "float16"}),
        ("rsqrt", None, (1, 9), {}),
        ("exp", None, (0, 1), {"pieces": 4}),
        ("tanh", None, (0, 1), {"arithmetic": "pace", "dtype": "float16", "pieces": 8}),
        ("exp", (0, 3), (0, 1, 2, 3), {"pieces": 2}),
        ("erf", (0, 1), (0, 0.1, 1), {"pieces": 1}),
    ],
)
def test_exact_points(f, domain, points, options):
    table = pypace.fit(f, domain, exact_at=points, **options)
    assert_exact(table, NAMED[f], points)
    assert table.max_error < 0.02


@pytest.mark.parametrize(
    ("f", "domain", "zeros"),
    [
        (np.sin, (-1, 1), [0]),
        (np.sin, (0, 4), [0, np.pi]),
        (lambda x: np.sin(x) ** 2, (-1, 2), [0]),
    ],
)
def test_a_relative_fit_passes_through_exact_zeros(f, domain, zeros):
    table = pypace.fit(f, domain, error="rel", exact_at=zeros, tol=1e-6)
    steps = np.geomspace(1e-14, 0.5, 200)
    x = np.add.outer(zeros, np.append(steps, -steps)).ravel().clip(*domain)
    np.testing.assert_allclose(table(x), f(x), rtol=1e-6)
    assert_exact(table, f, zeros)


def test_all_constraints_together():
    table = pypace.fit("sigmoid", smooth=2, monotone=True, exact_at=(0,))
    assert_smooth(table, 2)
    assert_monotone(table, (-30, 30))
    assert table([-40.0, 0, 40]).tolist() == [0, 0.5, 1]
    assert table.max_error < 2e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continuous": 2}, "use smooth"),
        ({"monotone": "up"}, "True or False"),
        ({"smooth": -1}, "smooth is -1"),
        ({"smooth": 3, "degree": 3}, "degree of 4 or more"),
        ({"monotone": True}, r"falls by 0.859 from x = 1.57"),
        ({"monotone": True, "outside": "periodic"}, "periodic table cannot be monotone"),
        ({"exact_at": [4]}, "exact_at holds 4"),
        ({"exact_at": [np.nan]}, "exact_at holds nan"),
        ({"exact_at": [0, 1, 2], "pieces": 1, "degree": 1}, "cannot hold together between x = 0"),
    ],
)
def test_impossible_shapes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pypace.fit(np.sin, (0, 3), **options)
