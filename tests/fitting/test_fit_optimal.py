"""Fits are the best possible, judged by bounds that owe nothing to the fitter."""

import numpy as np
import pytest
from scipy import interpolate, optimize, special

import pypace
from references import NAMED, assert_honest, piece_errors

GELU = NAMED["gelu"]


def fit64(*args, **options):
    return pypace.fit(*args, dtype="float64", **options)


def least_error(design, y):
    """The discrete minimax error, by linear programming."""
    y = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    unit, ones = np.abs(y).max(), np.ones((y.size, 1))
    cost = np.append(np.zeros(design.shape[1]), 1)
    limits = np.block([[design, -ones], [-design, -ones]]), np.concatenate([y, -y]) / unit
    return optimize.linprog(cost, *limits, bounds=(None, None)).fun * unit


def least_piece_error(f, low, high, degree):
    t = np.cos(np.linspace(0, np.pi, 200))
    return least_error(np.vander(t, degree + 1), f(low + (high - low) * (t + 1) / 2))


def jumps(table):
    points = table.partition_points[1:-1].astype(np.float64)
    return np.abs(table(points) - table(np.nextafter(points, -np.inf)))


@pytest.mark.parametrize(("pieces", "degree"), [(8, 1), (16, 2), (16, 3), (64, 3)])
@pytest.mark.parametrize(
    ("name", "domain"),
    [("gelu", (-8, 8)), ("tanh", (-8, 8)), ("exp", (-16, 0)), ("sqrt", (0, 1))],
)
def test_no_partition_is_a_percent_better(name, domain, pieces, degree):
    """The least minimax error among any partition's pieces bounds every other partition."""
    table = fit64(name, domain, pieces=pieces, degree=degree)
    errors = np.abs(piece_errors(table, NAMED[name])).max(axis=0)
    assert (table.pieces, table.degree) == (pieces, degree)
    assert table.max_error == pytest.approx(errors.max(), rel=2e-3)
    assert errors.max() < 1.008 * errors.min()
    for piece in (0, pieces // 3, pieces - 1):
        least = least_piece_error(NAMED[name], *table.partition_points[piece : piece + 2], degree)
        assert errors[piece] < 1.003 * least


@pytest.mark.parametrize(
    ("f", "domain", "pieces", "degree"),
    [(special.j0, (0, 40), 8, 2), (NAMED["elu"], (-8, 8), 5, 1), (np.sin, (-10, 6), 6, 3)],
)
def test_the_longest_pieces_at_a_lower_error_fall_short(f, domain, pieces, degree):
    level = fit64(f, domain, pieces=pieces, degree=degree).max_error / 1.01
    start = domain[0]
    for _ in range(pieces):

        def excess(stop, start=start):
            return least_piece_error(f, start, stop, degree) - level

        assert excess(domain[1]) > 0
        start = optimize.brentq(excess, start + 0.01, domain[1], xtol=1e-3)


@pytest.mark.parametrize(
    ("f", "domain", "degree"),
    [
        (special.j0, (0, 100), 2),
        (np.sinc, (-20, 20), 3),
        (lambda x: np.maximum(1 - x * x, 0) ** 4, (-2, 3), 2),
    ],
)
def test_a_large_table_cannot_be_a_percent_better(f, domain, degree):
    """`tol` takes the longest pieces one by one, which is slow but gives the fewest."""
    level = fit64(f, domain, pieces=256, degree=degree).max_error / 1.006
    assert fit64(f, domain, tol=level, degree=degree).pieces > 256


@pytest.mark.parametrize("degree", [0, 1, 2, 5])
def test_a_power_has_chebyshevs_error(degree):
    table = fit64(lambda x: x ** (degree + 1), (-1, 1), pieces=1, degree=degree)
    assert table.max_error == pytest.approx(2.0**-degree, rel=1e-4)


def test_relative_errors_equioscillate():
    table = fit64(np.exp, (-20, 20), pieces=32, error="rel")
    errors = piece_errors(table, np.exp) / np.exp(
        np.linspace(table.partition_points[:-1], table.partition_points[1:], 2001)
    )
    assert table.error == "rel"
    np.testing.assert_allclose(errors.max(axis=0), table.max_error, rtol=5e-3)
    np.testing.assert_allclose(errors.min(axis=0), -table.max_error, rtol=5e-3)


def test_least_squares_is_the_legendre_projection():
    table = fit64(np.exp, (-1, 1), pieces=1, degree=1, error="l2")
    np.testing.assert_allclose(table.to_pwpa()[0], [[3 / np.e, np.sinh(1)]], rtol=1e-10)
    assert table.error == "l2"
    assert table.max_error == pytest.approx(np.e - 3 / np.e - np.sinh(1))


def test_least_squares_moves_its_points_to_the_least_total():
    x = np.linspace(-8, 8, 100_001)

    def total(**options):
        return np.mean((fit64(GELU, (-8, 8), pieces=8, degree=2, **options)(x) - GELU(x)) ** 2)

    best = total(error="l2")
    minimax_points = fit64(GELU, (-8, 8), pieces=8, degree=2).partition_points
    assert best < total(error="l2", partition=minimax_points) < total()
    assert best < total(error="l2", partition="uniform") / 10


def test_uniform_and_given_points_are_kept():
    uniform = fit64(np.sin, (0, 8), pieces=8, partition="uniform")
    assert uniform.partition_points.tolist() == list(range(9))
    given = pypace.fit(np.sin, (0, 3), partition=[0, 0.1, 0.1, 2, 3], degree=2)
    assert given.partition_points.tolist() == [0, 0.1, 0.1, 2, 3]
    assert given.max_error == pytest.approx(least_piece_error(np.sin, 0.1, 2, 2), rel=1e-3)


@pytest.mark.parametrize("error", ["abs", "rel", "l2"])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_continuous_pieces_meet_at_a_modest_cost(degree, error):
    def f(x):
        return 2 + np.tanh(x)

    table = fit64(f, (-4, 4), degree=degree, error=error, continuous=True)
    assert jumps(table).max() < 1e-12
    assert table.max_error < 1.7 * fit64(f, (-4, 4), degree=degree, error=error).max_error
    assert_honest(table, f, (-4, 4))


def test_continuous_fits_on_given_points_are_the_best_splines():
    points, x = np.linspace(-4, 4, 7), np.linspace(-4, 4, 1201)
    knots = np.concatenate([[-4], points.repeat(2), [4]])
    design = interpolate.BSpline.design_matrix(x, knots, 2).toarray()
    options = {"partition": points, "degree": 2, "continuous": True}
    assert fit64(GELU, (-4, 4), **options).max_error < 1.01 * least_error(design, GELU(x))
    spline = interpolate.make_lsq_spline(x, GELU(x), knots, 2)
    np.testing.assert_allclose(fit64(GELU, (-4, 4), error="l2", **options)(x), spline(x), atol=5e-5)


def test_continuity_reaches_the_tails_and_across_a_reduction():
    assert jumps(fit64("gelu", degree=2, continuous=True)).max() < 1e-12
    rsqrt = fit64("rsqrt", pieces=4, degree=2, continuous=True)
    np.testing.assert_allclose(rsqrt([np.nextafter(4, 0), 4]), 0.5, rtol=1e-13)
