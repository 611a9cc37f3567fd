"""A weighted fit spends its pieces where the weight is, and stays safe elsewhere."""

import numpy as np
import pytest

import oracle
import pypace
from references import NAMED, assert_honest

GELU = NAMED["gelu"]
X = np.linspace(-8, 8, 48_001)[1::2]  # the middles of an even grid


def bell(x):
    return np.exp(-((x + 1) ** 2))


def histogram(x, rng=np.random.default_rng):
    """Spiky, in 400 bins on [-8, 8], and a faint floor everywhere."""
    heights = rng(0).lognormal(0, 2, 400) * bell(np.linspace(-8, 8, 400))
    return heights[np.floor((x + 8) * 25).astype(int).clip(0, 399)] + 1e-7


def squares(table, weight, f=GELU, x=X):
    x = oracle.round_to(x, table.dtype)
    return np.sum(weight(oracle.wide(x)) * (oracle.wide(table(x)) - f(oracle.wide(x))) ** 2)


def least_squares_on_a_grid(weight, pieces, degree, cells=400):
    """Dynamic programming over sums of powers, which do not cancel too much at a low degree."""
    terms = np.column_stack([np.vander(X, degree + 1), GELU(X)])
    products = weight(X)[:, None, None] * terms[:, :, None] * terms[:, None, :]
    by_cell = products.reshape(cells, -1, degree + 2, degree + 2).sum(axis=1)
    costs = np.full((cells + 1, cells + 1), np.inf)
    for first in range(cells):
        sums = by_cell[first:].cumsum(axis=0)
        fitted = np.linalg.solve(sums[:, :-1, :-1], sums[:, :-1, -1:])[..., 0]
        costs[first, first + 1 :] = sums[:, -1, -1] - np.sum(fitted * sums[:, -1, :-1], axis=1)
    best = costs[0]
    for _ in range(pieces - 1):
        best = (best[:, None] + costs.clip(0)).min(axis=0)
    return best[-1]


@pytest.mark.parametrize(("pieces", "degree"), [(4, 1), (8, 1), (4, 2)])
@pytest.mark.parametrize("weight", [bell, histogram])
def test_least_squares_matches_dynamic_programming(weight, pieces, degree):
    options = {"pieces": pieces, "degree": degree, "dtype": "float64"}
    table = pypace.fit(GELU, (-8, 8), weight=weight, error="l2", **options)
    assert squares(table, weight) < 1.005 * least_squares_on_a_grid(weight, pieces, degree)
    assert_honest(table, GELU, (-8, 8))


@pytest.mark.parametrize("error", ["abs", "rel"])
def test_weighted_minimax_errors_are_equal_in_every_piece(error):
    def weight(x):
        return 1 / (1 + x * x)

    table = pypace.fit(np.cosh, (-8, 8), pieces=8, weight=weight, error=error, dtype="float64")
    errors = weight(X) * np.abs(table(X) - np.cosh(X)) / (np.cosh(X) if error == "rel" else 1)
    peaks = np.maximum.reduceat(errors, np.searchsorted(X, table.partition_points[:-1]))
    assert peaks.max() < 1.02 * peaks.min()
    assert_honest(table, np.cosh, (-8, 8))


@pytest.mark.parametrize("error", ["abs", "l2"])
def test_tails_keep_their_slopes_and_may_shift(error):
    table = pypace.fit("gelu", pieces=4, degree=2, weight=histogram, error=error)
    assert table.local_coeffs[[0, -1], :2].tolist() == [[0, 0], [0, 1]]
    assert table.local_coeffs[0, 2] < 0
    assert (
        squares(table, histogram) < squares(pypace.fit("gelu", pieces=4, degree=2), histogram) / 4
    )
    assert_honest(table, GELU, (-1000, 1000))


def test_the_tails_take_over_where_the_weight_is_zero():
    table = pypace.fit("gelu", weight=lambda x: np.abs(x - 1) < 2, error="l2")
    assert table.max_error < 0.2
    assert np.abs(table(X) - GELU(X))[np.abs(X - 1) < 2].max() < 1e-3


@pytest.mark.parametrize("error", [None, "l2"])
def test_a_reduced_table_is_weighted_on_its_reduced_range(error):
    def weight(x):
        return np.exp(-8 * x)

    options, x = {"pieces": 4, "degree": 1}, np.linspace(1, 4, 3000)
    table, plain = (
        pypace.fit(
            "rsqrt", weight=lambda x: weight(x) ** (1 if error else 0.5), error=error, **options
        ),
        pypace.fit("rsqrt", **options),
    )
    assert (
        squares(table, weight, NAMED["rsqrt"], x) < squares(plain, weight, NAMED["rsqrt"], x) / 10
    )
    assert np.abs(table(x * 4**9) * np.sqrt(x * 4**9) - 1).max() <= 1.01 * table.max_error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_hardwares_search_follows_the_weight(dtype):
    options = {"pieces": 4, "degree": 1, "dtype": dtype, "arithmetic": "pace"}
    table = pypace.fit("gelu", weight=histogram, error="l2", **options)
    assert squares(table, histogram) < squares(pypace.fit("gelu", **options), histogram) / 4


def test_the_plot_shows_the_weight():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = pypace.fit("gelu", pieces=4, weight=bell).plot()
    assert figure.axes[-1].get_ylabel() == "weight"
    pyplot.close(figure)


def test_a_tolerance_stays_unweighted():
    table = pypace.fit(GELU, (-8, 8), weight=lambda x: x > 0, tol=1e-4, degree=2)
    errors = np.abs(table(X) - GELU(X))
    assert 10 * errors[X > 0].max() < errors.max() <= 1e-4


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (lambda x: x - 0.5, ValueError, r"weight is -0.5 at x = 0.0; it must not be negative"),
        (lambda x: np.sqrt(0.5 - x), ValueError, "weight is nan at x = 0.5"),
        (lambda x: 1 / x, ValueError, "weight is inf at x = 0"),
        (np.zeros_like, ValueError, "weight is zero everywhere"),
        (lambda x: np.column_stack([x, x]), ValueError, "one number for each x"),
        (np.ones(9), TypeError, "weight must be a callable"),
    ],
)
def test_bad_weights_are_refused(weight, error, message):
    with pytest.raises(error, match=message):
        pypace.fit(np.sin, (0, 1), weight=weight)
