"""A tolerance that is returned is met, and one that cannot be is refused with the reason."""

import numpy as np
import pytest
from scipy import special

import pypace
from references import NAMED, dense_error


@pytest.mark.parametrize(
    ("f", "domain", "tol", "options", "dtype"),
    [
        (special.j0, (0, 100), 1e-10, {}, "float64"),
        (special.j0, (0, 100), 1e-5, {}, "float32"),
        (NAMED["gelu"], (-8, 8), 1e-6, {}, "float32"),
        (NAMED["gelu"], (-8, 8), 1e-7, {}, "float64"),
        (NAMED["gelu"], (-8, 8), 3e-3, {"dtype": "float16"}, "float16"),
        (np.sqrt, (0, 1), 1e-9, {}, "float64"),
        (np.sqrt, (1e-10, 1e10), 1e-6, {"error": "rel"}, "float32"),
        (np.sin, (0, 10), 1e-6, {"degree": 1}, "float32"),
        (np.sin, (0, 10), 1e-9, {"pieces": 2}, "float64"),
        (np.sin, (0, 10), 1e-4, {"error": "l2"}, "float32"),
        (np.sin, (0, 10), 1e-4, {"continuous": True}, "float32"),
        (np.sin, (0, 10), 1e-4, {"partition": "uniform"}, "float32"),
        (np.sin, (0, 10), 1e-4, {"partition": [0, 4, 10]}, "float32"),
        (np.floor, (0, 5), 1e-12, {}, "float32"),
    ],
)
def test_the_tolerance_is_met(f, domain, tol, options, dtype):
    table = pypace.fit(f, domain, tol=tol, **options)
    assert table.dtype == dtype
    assert table.max_error <= tol
    assert dense_error(table, f, domain) <= tol
    assert table.pieces <= options.get("pieces", 2048)
    assert table.degree == options.get("degree", table.degree)


@pytest.mark.parametrize("options", [{}, {"partition": "uniform"}, {"continuous": True}])
@pytest.mark.parametrize(("tol", "degree"), [(1e-3, 1), (1e-6, 3)])
def test_with_a_degree_one_piece_fewer_would_not_do(tol, degree, options):
    options = {"degree": degree, "dtype": "float64", **options}
    pieces = pypace.fit("tanh", (-4, 5), tol=tol, **options).pieces
    assert pypace.fit("tanh", (-4, 5), pieces=pieces - 1, **options).max_error > 0.99 * tol


def test_without_a_degree_the_table_is_a_quick_one():
    for tol in (1e-2, 1e-4, 1e-6):
        table = pypace.fit("gelu", tol=tol)
        assert table.pieces <= 20
        assert table.degree <= 7


@pytest.mark.parametrize(
    ("f", "options", "reason"),
    [
        (np.sin, {"tol": 1e-20}, "rounding to float64"),
        (np.sin, {"tol": 1e-9, "dtype": "float32"}, "rounding to float32"),
        (np.sin, {"tol": 1e-9, "pieces": 4, "degree": 2}, "more pieces than"),
        (np.sin, {"tol": 1e-13, "degree": 0}, "more pieces than"),
        (lambda x: np.sin(x.astype(np.float32)), {"tol": 1e-10}, "noisy"),
        (lambda x: np.sin(1e17 * x), {"tol": 1e-3}, "noisy"),
        (lambda x: x > 1, {"tol": 1e-3, "continuous": True}, "too rough"),
        (np.sqrt, {"tol": 1e-6, "partition": "uniform"}, "too rough"),
    ],
)
def test_an_impossible_tolerance_says_why_and_where(f, options, reason):
    with pytest.raises(ValueError, match=rf"{reason}.*best error reached is \d.* at x = "):
        pypace.fit(f, (0, 3), **options)
