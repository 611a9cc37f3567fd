"""antiderivative and inverse."""

import numpy as np
import pytest
from scipy import integrate, interpolate, special

import pypace
from pypace import Table

JUMPY = np.arange(9.0).reshape(3, 3) - 4


@pytest.mark.parametrize("outside", ["extend", "clamp", "zero", "nan"])
@pytest.mark.parametrize("points", [[1, 2, 2, 4], [-np.inf, 1, 2, 4], [1, 1, 2, np.inf]])
def test_an_antiderivative_is_the_integral_from_the_first_finite_point(points, outside):
    table = Table(np.float32(JUMPY), points, origins=[0, 2, 3], outside=outside)
    x = np.array([-2, 1, 1.5, 2, 3, 4, 7])
    integral = table.antiderivative()
    inside = ~np.isnan(table(x))
    expected = [integrate.quad(table, 1, end, points=[1, 2, 4])[0] for end in x[inside]]
    np.testing.assert_allclose(integral(x[inside]), expected, rtol=1e-13, atol=1e-13)
    assert np.isnan(integral(x[~inside])).all()
    assert integral([1.0]) == 0


def test_an_antiderivative_keeps_its_digits_far_from_zero_and_at_high_degree():
    step = Table([[1.0]], [1e15, 1e15 + 1]).antiderivative()
    assert step([1e15 + 0.125]) == 0.125
    x = np.linspace(0, 100, 99)
    cosine = pypace.fit(np.cos, (0, 100), pieces=4, degree=30, dtype="float64")
    np.testing.assert_allclose(cosine.antiderivative()(x), np.sin(x), atol=10 * cosine.max_error)


def test_a_table_with_no_finite_point_is_integrated_from_zero():
    line = Table([[2.0, 0]], [-np.inf, np.inf], origins=[3])
    assert line.antiderivative()([0, 1]).tolist() == [0, -5]


def test_a_periodic_antiderivative_needs_a_mean_of_zero():
    def wave(x):
        return np.cos(x + 1) * np.exp(np.sin(x + 1))

    integral = pypace.fit(wave, (0, 2 * np.pi), tol=1e-5, outside="periodic").antiderivative()
    x = np.linspace(-1000, 1000, 99)
    np.testing.assert_allclose(integral(x), np.exp(np.sin(x + 1)) - np.exp(np.sin(1)), atol=1e-5)
    assert abs(integral([-1e-15])[0]) < 1e-13
    with pytest.raises(ValueError, match=r"mean of 0\.5"):
        Table([[1.0, 0]], [0, 1], outside="periodic").antiderivative()
    with pytest.raises(ValueError, match="range-reduced"):
        pypace.fit("exp").antiderivative()


@pytest.mark.parametrize(
    ("f", "slope", "domain", "options"),
    [
        (np.exp, np.exp, (0, 2), {}),
        (np.exp, np.exp, (-30, 30), {"error": "rel", "tol": 1e-9}),
        (np.cos, np.sin, (0.1, 3), {"tol": 1e-12}),
        (np.log, np.reciprocal, (1e-3, 10), {"degree": 1}),
        (np.tanh, lambda x: np.cosh(x) ** -2, (-3, 3), {"dtype": "float16"}),
    ],
)
def test_an_inverse_has_the_tables_error_carried_to_x(f, slope, domain, options):
    table = pypace.fit(lambda x: f(x), domain, **options)
    x = np.linspace(*domain, 2001)
    error = table.max_error * (f(x) if table.error == "rel" else 1)
    assert (np.abs(table.inverse()(f(x)) - x) <= 1.5 * error / slope(x)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_an_inverse_meets_its_tolerance_or_else_rounding(sign):
    knots = np.linspace(1, 5, 40)
    table = Table.from_scipy(interpolate.PchipInterpolator(knots, sign * special.erf(knots / 3)))
    x, pieces = np.linspace(1, 5, 5001), []
    for tol in (1e-3, 1e-8, None):
        inverse = table.inverse(tol)
        assert np.abs(inverse(table(x)) - x).max() <= inverse.max_error + 1e-14 <= (tol or 1e-13)
        pieces.append(inverse.pieces)
    assert pieces[0] < 10 < pieces[1] < pieces[2]


def test_a_slope_of_zero_at_one_point_is_no_turn():
    x = np.linspace(-1, 1, 201)
    np.testing.assert_allclose(Table([[1.0, 0, 0, 0]], [-1, 1]).inverse()(x**3), x, atol=1e-12)
    np.testing.assert_allclose(Table([[1.0, 0, 0, 1]], [-1, 1]).inverse()(x**3 + 1), x, atol=2e-5)
    with pytest.raises(ValueError, match="tol=1e-09 is below"):
        Table([[1.0, 0, 0, 1]], [-1, 1]).inverse(1e-9)


@pytest.mark.parametrize(
    ("outside", "beyond"), [("extend", [-1, 3]), ("clamp", [0, 2]), ("zero", [np.nan, np.nan])]
)
def test_an_inverse_at_jumps_and_beyond_the_ends(outside, beyond):
    inverse = Table([[1.0, 0], [2, 1]], [0, 1, 2], outside=outside).inverse()
    np.testing.assert_allclose(inverse([0, 0.5, 1, 2, 3, 5]), [0, 0.5, 1, 1, 1, 2], atol=1e-15)
    np.testing.assert_allclose(inverse([-1, 7]), beyond)


def test_the_inverse_of_a_table_with_tails():
    softplus, x = pypace.fit("softplus").inverse(), np.array([-2, 0, 5, 1e6])
    np.testing.assert_allclose(softplus(np.logaddexp(x, 0)), x, atol=1e-3)
    logit = pypace.fit("sigmoid").inverse()
    np.testing.assert_allclose(
        logit([-0.1, 0.5, 0.9, 1.1]), [np.nan, 0, np.log(9), np.nan], atol=1e-3
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (lambda: pypace.fit(np.sin, (0, 3)), r"turns at x = 1\.57"),
        (lambda: Table([[1.0, 0, -1e-6, 0]], [-1, 1]), r"turns at x = -0\.000577"),
        (lambda: Table([[1.0, 0], [1, -0.5]], [0, 1, 2]), "turns at x = 1,"),
        (lambda: pypace.fit("gelu"), "turns"),
        (lambda: pypace.fit("relu", (-1, 1)), "flat from x = -1 to 0"),
        (lambda: Table([[1.0]], [0, 1]), "flat"),
        (lambda: Table([[1.0, 0]], [0, 1], outside="periodic"), "periodic"),
        (lambda: Table([[np.nan, 0]], [0, 1]), "piece 0 is not finite"),
        (lambda: Table([[1.0, 0, 0, 0]], [-np.inf, np.inf]), "no finite interval"),
        (lambda: pypace.fit("sqrt"), "range-reduced"),
    ],
)
def test_what_has_no_inverse_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        table().inverse()
