"""max_error, tol and a function's range hold for every x that a table takes."""

import numpy as np
import pytest
from scipy import special

import oracle
import pypace
from references import NAMED, sorted_inputs

RANGES = {
    "sigmoid": (0, 1),
    "tanh": (-1, 1),
    "erf": (-1, 1),
    "softplus": (0, np.inf),
    "elu": (-1, np.inf),
}


@pytest.mark.parametrize(
    ("f", "domain", "options"),
    [
        (special.erfc, (0, 25), {"tol": 1e-4}),
        (np.exp, (-110, 0), {"tol": 1e-3}),
        (np.exp, (-100, 0), {"pieces": 256}),
    ],
)
def test_a_relative_error_holds_below_float32s_range(f, domain, options):
    table, x = pypace.fit(f, domain, error="rel", **options), np.linspace(*domain, 10_001)
    assert table.max_error <= options.get("tol", 1e-5)
    np.testing.assert_allclose(table(x), f(x), rtol=1.01 * table.max_error)


@pytest.mark.parametrize("options", [{"tol": 1e-4}, {}, {"dtype": "float16"}])
def test_max_error_holds_for_float64_x_between_the_tables_own(options):
    table, x = pypace.fit(np.arctanh, (0, 1 - 1e-9), **options), 1 - np.logspace(-9, 0, 5000)
    assert np.abs(table(x) - np.arctanh(x)).max() <= 1.01 * table.max_error
    assert table.max_error <= options.get("tol", np.inf)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RANGES),
        ("sigmoid", {"dtype": "float16"}),
        ("sigmoid", {"degree": 2, "continuous": True}),
        ("sigmoid", {"partition": "uniform"}),
        ("tanh", {"error": "l2", "pieces": 6}),
        ("tanh", {"tol": 1e-13}),
        ("tanh", {"partition": [-np.inf, -20, 20, np.inf], "degree": 5}),
        ("erf", {"arithmetic": "pace", "dtype": "bfloat16", "pieces": 8, "degree": 2}),
        ("elu", {"degree": 6}),
    ],
)
def test_named_functions_stay_in_their_range(name, options):
    table, (least, most) = pypace.fit(name, **options), RANGES[name]
    for dtype in {table.dtype, "float64" if table.arithmetic == "wide" else table.dtype}:
        x = sorted_inputs(table, (-40, 40), dtype)
        y = oracle.wide(table(x))
        assert least <= y.min()
        assert y.max() <= most
        assert np.abs(y - NAMED[name](oracle.wide(x))).max() <= 1.05 * table.max_error


@pytest.mark.parametrize(
    "options", [{"continuous": True}, {"continuous": True, "error": "l2"}, {"smooth": 2}]
)
def test_a_periodic_table_meets_itself(options):
    def f(x):
        return np.exp(np.sin(x + 1))

    table = pypace.fit(f, (0, 2 * np.pi), pieces=6, outside="periodic", dtype="float64", **options)
    for order in range(options.get("smooth", 0) + 1):
        np.testing.assert_allclose(*table.derivative(order)([-1e-12, 1e-12]), atol=1e-9)
    assert table.max_error < 0.02


@pytest.mark.parametrize("f", [lambda x: x, lambda x: x % 1])
def test_a_sawtooth_jumps_at_the_seam_for_free(f):
    table = pypace.fit(f, (0, 1), outside="periodic", tol=1e-5)
    assert (table.pieces, table([1.25, 1.0]).tolist()) == (1, [0.25, 0])
    with pytest.raises(ValueError, match="too rough"):
        pypace.fit(f, (0, 1), outside="periodic", tol=1e-5, continuous=True)


def test_zero_outside():
    table = pypace.fit(np.cos, (0, 1), outside="zero")
    np.testing.assert_allclose(table([-0.1, 0, 1, 1.1]), [0, 1, np.cos(1), 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("centres", "width", "domain"),
    [
        ([300], 0.3, (1, 1e7)),
        ([-40], 0.02, (-1e8, 1e8)),
        ([2e-7], 1e-9, (0, 1e3)),
        ([0.3, 0.3004, 0.3011], 1e-5, (0, 1)),
    ],
)
def test_narrow_peaks_are_found_on_every_scale(centres, width, domain):
    def f(x):
        return 1 + sum(np.exp(-(((x - centre) / width) ** 2)) for centre in centres)

    np.testing.assert_allclose(pypace.fit(f, domain, tol=1e-4)(centres), 2, atol=1e-4)


def test_a_feature_that_only_the_final_check_finds_is_fitted():
    spot = float(np.float16(0.3335))

    def f(x):
        return np.where(np.abs(x - spot) < 1e-9, 3, np.sin(x))

    table, x = pypace.fit(f, (0, 1), tol=1e-3, dtype="float16"), spot + np.linspace(-3e-9, 3e-9, 50)
    np.testing.assert_allclose(table(x), f(x), atol=1e-3)


@pytest.mark.parametrize("options", [{"degree": 1}, {"continuous": True}])
def test_many_kinks_take_a_piece_each_at_most(options, rng):
    knots, values = np.linspace(0, 10, 400), np.cumsum(rng.normal(size=400)) / 100
    table = pypace.fit(lambda x: np.interp(x, knots, values), (0, 10), tol=1e-4, **options)
    assert (table.pieces < 400, table.degree) == (True, 1)
    np.testing.assert_allclose(table(knots), values, atol=1e-4)
