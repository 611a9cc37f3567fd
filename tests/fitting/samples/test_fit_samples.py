"""fit_samples beside SciPy's least squares, a linear programme, and functions to recover."""

import pickle
from itertools import combinations

import numpy as np
import pytest
from scipy import interpolate, optimize

import pypace
from pypace import fit_samples

CORNERS = np.array([[0, 1.3, 2, 5.5, 7, 10], [0, 2, -1, 0.5, 3, 2]])


def rms(table, x, y):
    return np.sqrt(np.mean((table(x) - y) ** 2))


def jumps(table, order):
    points, derivative = table.partition_points[1:-1].astype(float), table.derivative(order)
    return np.abs(derivative(points) - derivative(np.nextafter(points, -np.inf))).max()


@pytest.mark.parametrize("error", ["l2", "abs"])
@pytest.mark.parametrize("count", [300, 30_000])
def test_the_corners_of_lines_are_found_among_unsorted_and_repeated_samples(count, error, rng):
    x = rng.choice(np.append(rng.uniform(0, 10, count), [0, 10]), 2 * count)
    y = np.interp(x, *CORNERS)
    table = fit_samples(x, y, pieces=5, degree=1, error=error, dtype="float64")
    np.testing.assert_allclose(table.partition_points[1:-1], CORNERS[0, 1:-1], atol=1e-9)
    assert table.max_error < 1e-9


def test_the_knots_of_a_smooth_spline_are_found(rng):
    spline = interpolate.BSpline([0] * 4 + [1, 3.3, 4] + [6] * 4, [0, 3, -2, 4, -3, 1, 0], 3)
    x = rng.uniform(0, 6, 500)
    table = fit_samples(x, spline(x), pieces=4, smooth=2, dtype="float64")
    np.testing.assert_allclose(table.partition_points[1:-1], [1, 3.3, 4], atol=1e-8)


def test_a_jump_is_found_to_the_sample(rng):
    x = rng.uniform(0, 10, 50_000)
    y = np.where(x < np.pi, x, 5 - x * x)
    assert fit_samples(x, y, pieces=2, degree=2, continuous=False).max_error < 1e-4


def test_independent_pieces_are_the_best_of_all_cuts(rng):
    x, y = np.arange(24.0), np.repeat(rng.normal(size=6), 4) + rng.normal(0, 0.1, 24)
    least = min(
        sum(part.size * part.var() for part in np.split(y, cuts))
        for cuts in combinations(range(1, 24), 3)
    )
    table = fit_samples(x, y, pieces=4, degree=0, continuous=False, dtype="float64")
    assert np.sum((table(x) - y) ** 2) == pytest.approx(least)


@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize(("degree", "smooth"), [(1, 0), (3, 1), (3, 2), (7, 3)])
def test_given_points_give_the_weighted_least_squares_spline(degree, smooth, count, rng):
    x, weight = np.sort(rng.uniform(0, 4, count)), rng.uniform(0, 9, count)
    y, points = np.sin(3 * x) + rng.normal(0, 0.1, count), np.array([0, 0.7, 2, 4])
    knots = np.pad(points.repeat(degree - smooth), smooth + 1, "edge")
    spline = interpolate.make_lsq_spline(x, y, knots, degree, np.sqrt(weight))
    options = {"degree": degree, "smooth": smooth, "dtype": "float64"}
    table = fit_samples(x, y, weight=weight, partition=points, **options)
    np.testing.assert_allclose(table(x), spline(x), atol=1e-8)
    assert table.max_error == np.abs(table(x) - y).max()


@pytest.mark.parametrize("error", ["abs", "rel"])
def test_given_points_give_the_weighted_minimax_spline(error, rng):
    x, weight = np.sort(rng.uniform(0, 4, 3000)), rng.uniform(1, 2, 3000)
    y = np.exp(x) + rng.uniform(-0.1, 0.1, x.size)
    factors = weight / (y if error == "rel" else 1)
    rows = np.column_stack([x**0, x, np.abs(x - 2)]) * factors[:, None]
    bounded = np.column_stack([np.vstack([rows, -rows]), -np.ones(2 * x.size)])
    sides = np.append(y * factors, -y * factors)
    least = optimize.linprog([0, 0, 0, 1], bounded, sides, bounds=(None, None)).fun
    table = fit_samples(x, y, weight=weight, partition=[0, 2, 4], degree=1, error=error)
    assert np.abs((table(x) - y) * factors).max() == pytest.approx(least, rel=0.005)


@pytest.mark.parametrize("continuous", [False, True])
def test_minimax_points_come_near_those_for_the_function_itself(continuous):
    x = np.linspace(0.1, 10, 5000)
    options = {"pieces": 6, "degree": 2, "error": "abs", "continuous": continuous}
    best = pypace.fit(np.log, (0.1, 10), **options).max_error
    assert fit_samples(x, np.log(x), **options).max_error < 1.15 * best


def test_spare_pieces_neither_chase_noise_nor_swing_between_clusters(rng):
    x = rng.uniform(0, 3, 2000)
    grid = np.linspace(x.min(), x.max(), 10_000)
    assert np.abs(fit_samples(x, x + rng.normal(0, 0.05, x.size))(grid) - grid).max() < 0.15
    x = np.arange(10).repeat(30) + rng.normal(0, 1e-4, 300)
    grid = np.linspace(0, 9, 1000)[1:-1]
    assert np.abs(fit_samples(x, x + rng.normal(0, 0.05, x.size))(grid) - grid).max() < 15


def test_a_weight_of_zero_leaves_a_sample_out_of_the_fit_but_not_of_max_error():
    x, y, weight = np.arange(20.0), np.arange(20.0), np.ones(20)
    y[[0, 7]], weight[[0, 7]] = 100, 0
    table = fit_samples(x, y, weight=weight, pieces=2, degree=1)
    np.testing.assert_allclose(table(x), x, atol=1e-5)
    assert table.max_error == pytest.approx(100)


@pytest.mark.parametrize("error", ["l2", "abs", "rel"])
def test_tol_bounds_the_residuals_with_few_pieces(error, rng):
    x = rng.uniform(0, 5, 1000)
    y = 2 + np.sin(x)
    table = fit_samples(x, y, tol=1e-3, error=error, smooth=2)
    residuals = (table(x) - y) / (y if error == "rel" else 1)
    assert (rms(table, x, y) if error == "l2" else np.abs(residuals).max()) <= 1e-3
    assert (table.error, table.max_error) == (error, pytest.approx(np.abs(residuals).max()))
    assert table.pieces <= 6


def test_a_tol_below_the_noise_interpolates(rng):
    x, y = np.arange(12.0), rng.normal(size=12)
    for options in ({"degree": 1}, {"smooth": 2}, {"continuous": False}):
        assert rms(fit_samples(x, y, tol=1e-10, **options), x, y) <= 1e-10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("options", [{"continuous": False}, {"smooth": 2}, {"error": "abs"}])
def test_a_monotone_table_never_turns(options, sign, rng):
    x = rng.uniform(-5, 5, 400)
    y = sign * np.tanh(3 * x) + rng.normal(0, 0.05, x.size)
    table = fit_samples(x, y, pieces=8, monotone=True, **options)
    assert np.diff(sign * table(np.linspace(x.min(), x.max(), 100_001))).min() >= 0
    assert rms(table, x, y) < 0.12
    assert abs(table.inverse()([0.0])[0]) < 0.05


def test_smooth_and_periodic_tables_meet(rng):
    x = np.linspace(0, 6, 500)
    y = np.sin(x) + rng.normal(0, 0.01, x.size)
    table = fit_samples(x, y, pieces=6, smooth=1, outside="periodic", dtype="float64")
    for order in (0, 1):
        assert jumps(table, order) < 1e-10
        assert abs(np.diff(table.derivative(order)([-1e-12, 0]))) < 1e-9
    assert jumps(table, 2) > 1e-3


@pytest.mark.parametrize(
    ("x_scale", "x_offset", "y_scale", "y_offset", "dtype"),
    [
        (1, 0, 1, 0, "float32"),
        (1, 1.7e9, 1, 0, "float32"),
        (1, 0, 1, 1e9, "float64"),
        (1e50, 0, 1e200, 0, "float64"),
        (1e-20, 0, 1e-200, 0, "float64"),
    ],
)
def test_any_scale_gives_the_same_fit(x_scale, x_offset, y_scale, y_offset, dtype):
    t = np.linspace(0, 4, 257)
    x, y = t * x_scale + x_offset, np.sin(t) * y_scale + y_offset
    table, plain = fit_samples(x, y, pieces=3), fit_samples(t, np.sin(t), pieces=3)
    assert table.dtype == dtype
    assert table.max_error / y_scale == pytest.approx(plain.max_error, rel=0.3)


def test_few_samples_get_fewer_pieces_and_a_lower_degree():
    table = fit_samples([3, 1, 2], [9, 1, 4])
    assert (table.pieces, table.degree, table.outside) == (1, 2, "nan")
    np.testing.assert_allclose(table([0.5, 2.5]), [np.nan, 6.25], rtol=1e-6)


def test_uniform_points_and_other_libraries_arrays(library):
    x = np.arange(9.0)
    table = fit_samples(library.array(x), library.array(x * x), pieces=2, partition="uniform")
    assert table.partition_points.tolist() == [0, 4, 8]


def test_the_plot_shows_the_samples_and_their_residuals(rng):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    x = rng.uniform(0, 1, 20_000)
    table = fit_samples(x, x + rng.normal(0, 0.1, x.size), pieces=2, degree=1)
    values, residuals = pickle.loads(pickle.dumps(table)).plot().axes
    assert {line.get_label() for line in values.lines} == {"samples", "table", "points"}
    assert np.abs(residuals.lines[0].get_ydata()).max() == pytest.approx(table.max_error)
    pyplot.close("all")


@pytest.mark.parametrize("shape", [(1,), (2,), (4, 5)])
@pytest.mark.parametrize("error", ["l2", "abs", "rel"])
def test_columns_share_the_corners_of_them_all(error, shape, rng):
    x = np.linspace(0, 10, 3001)
    corners = np.abs(x[:, None] - [2.345, 7.001])
    y = (30 + corners @ rng.uniform(-1, 1, (2, np.prod(shape)))).reshape(-1, *shape)
    table = fit_samples(x, y, pieces=3, degree=1, error=error, dtype="float64")
    np.testing.assert_allclose(table.partition_points, [0, 2.345, 7.001, 10], atol=1e-8)
    np.testing.assert_allclose(table(x), y, atol=1e-8)


def test_each_column_meets_tol_and_has_its_own_direction(rng):
    x = np.linspace(0, 3, 500)
    y = np.column_stack([np.tanh(4 * x), np.exp(-x * x)]) + rng.normal(0, 1e-3, (x.size, 2))
    table = fit_samples(x, y, tol=2e-3, smooth=2, monotone=True)
    assert (np.std(table(x) - y, axis=0) <= 2e-3).all()
    assert (np.diff(table(np.linspace(0, 3, 10_001)), axis=0) * [1, -1]).min() >= 0
    assert table.max_error == np.abs(table(x) - y).max()


LINE = np.arange(8.0)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (LINE, np.where(LINE == 3, np.nan, 0), {}, r"y\[3\] is nan"),
        (np.where(LINE == 5, np.inf, LINE), LINE, {}, r"x\[5\] is inf"),
        (LINE, np.ma.masked_equal(LINE, 2), {}, r"y\[2\] is masked"),
        (LINE, LINE[1:], {}, "x has length 8, but y has length 7"),
        (np.ones((8, 2)), LINE, {}, r"shape \(8, 2\)"),
        (LINE, LINE, {"weight": LINE[:2]}, "weight has length 2"),
        (LINE, LINE, {"weight": 6 - LINE}, r"weight\[7\] is -1"),
        (LINE, LINE, {"weight": 0 * LINE}, "every weight is zero"),
        (LINE, LINE, {"weight": LINE == 1}, "too few distinct x"),
        ([], [], {}, "empty"),
        ([1, 1, 1], [1, 2, 3], {}, "2 distinct x"),
        (LINE // 3, LINE, {"degree": 3}, "too few distinct x between 0 and 2"),
        (LINE, LINE, {"partition": [0, 2.1, 2.2, 2.3, 7], "degree": 1}, r"between 2\.1 and 2\.3"),
        (LINE, LINE, {"partition": [1, 7]}, "cover the samples"),
        (LINE, LINE, {"error": "rel"}, r"y\[0\] is zero"),
        (LINE // 2, LINE, {"tol": 0.1}, r"cannot meet tol=0\.1: the residual is 0\.5"),
        (LINE, LINE**2, {"tol": 0.1, "degree": 1, "pieces": 2}, "cannot meet .* 2 pieces"),
        (np.arange(999), np.arange(999) % 500, {"tol": 1, "monotone": True}, "cannot meet"),
        (LINE, np.where(np.eye(8, 2, -5), np.inf, 0), {}, r"y\[5, 0\] is inf"),
        (LINE, LINE, {"continuous": 2}, "smooth"),
        (LINE, LINE, {"smooth": 3, "degree": 3}, "degree of 4"),
        (LINE, LINE, {"monotone": True, "outside": "periodic"}, "periodic"),
        (LINE, 1e5 * LINE, {"dtype": "float16"}, "float16's range"),
    ],
)
def test_bad_input_is_named(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        fit_samples(x, y, **options)


def test_no_more_pieces_than_fitpack_where_samples_are_sparse_at_a_singularity():
    x = np.sort(np.random.default_rng(3000).uniform(1e-3, 10, 3000))
    theirs = interpolate.UnivariateSpline(x, np.log(x), s=1e-8 * x.size)
    assert fit_samples(x, np.log(x), tol=1e-4, smooth=2).pieces < theirs.get_knots().size


@pytest.mark.parametrize("error", ["l2", "abs", "rel"])
def test_a_tolerance_far_below_the_scatter_is_refused_with_a_true_bound(error, rng):
    x = np.sort(rng.uniform(0, 5, 600))
    y = 1000 * (2 + np.tanh(x - 2) + 0.01 * rng.normal(size=x.size))
    options = {"pieces": 20, "degree": 2, "error": error, "continuous": False}
    with pytest.raises(ValueError, match="or more with 20 pieces") as caught:
        pypace.fit_samples(x, y, tol=1e-4, **options)
    bound = float(str(caught.value).partition("residual is ")[2].split()[0])
    table = pypace.fit_samples(x, y, **options)
    reached = np.sqrt(np.mean((table(x) - y) ** 2)) if error == "l2" else table.max_error
    assert reached / 6 < bound < reached
