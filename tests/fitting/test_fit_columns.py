"""A function with several columns gets one table, whose points they share."""

import math

import numpy as np
import pytest
from scipy import special

import pypace
from references import Counted

X = np.linspace(0, 6, 6001)


def circle(x):
    return np.stack([np.cos(x), np.sin(x)], axis=-1)


def bessels(x):
    return np.stack([special.j0(x), special.j1(x), np.abs(x - 1.3), x * x], axis=-1).reshape(
        -1, 2, 2
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tol": 1e-9},
        {"error": "l2", "weight": np.exp},
        {"continuous": True},
        {"dtype": "float16"},
    ],
)
def test_max_error_is_the_largest_over_the_columns(options):
    table = pypace.fit(bessels, (0, 6), **options)
    assert table.value_shape == (2, 2)
    assert np.abs(table(X) - bessels(X)).max() <= 1.01 * table.max_error
    assert table.max_error <= options.get("tol", 0.03)


def test_the_points_suit_all_columns_at_once():
    table = pypace.fit(circle, (0, 6), pieces=8, dtype="float64")
    errors = np.abs(table(X) - circle(X)).max(axis=1)
    peaks = np.maximum.reduceat(errors, np.searchsorted(X, table.partition_points[:-1]))
    assert peaks.max() == pytest.approx(table.max_error, rel=0.01)
    assert peaks.max() < 1.03 * peaks.min()


def test_each_column_keeps_the_shape_in_its_own_direction():
    def f(x):
        return np.column_stack([np.tanh(x), np.exp(-x)])

    table = pypace.fit(f, (0, 6), pieces=6, smooth=1, monotone=True, exact_at=[0])
    assert table([0.0]).tolist() == [[0, 1]]
    assert (np.diff(table(X), axis=0) * [1, -1]).min() >= 0
    assert table.max_error < 1e-3


def test_the_columns_share_the_calls():
    counted = Counted(lambda x: [math.cos(x), math.sin(x), math.sin(x) / x])
    table = pypace.fit(counted, (0, 6), tol=1e-6, max_calls=500)
    assert len(set(counted.seen)) == len(counted.seen) <= 500
    np.testing.assert_allclose(
        table(X), np.column_stack([circle(X), np.sinc(X / np.pi)]), atol=1e-6
    )


@pytest.mark.parametrize("shape", [(1,), (7,), (0,), (2, 0)])
def test_any_value_shape_is_kept(shape):
    table = pypace.fit(lambda x: np.multiply.outer(x, np.ones(shape)), (0, 1))
    np.testing.assert_array_equal(table([0.5]), np.full((1, *shape), 0.5))


def test_what_cannot_have_columns_says_so():
    with pytest.raises(ValueError, match="hardware unit is scalar"):
        pypace.fit(circle, (0, 6), arithmetic="pace")
    with pytest.raises(ValueError, match="stack columns with axis=-1"):
        pypace.fit(lambda x: circle(x).T, (0, 6))
