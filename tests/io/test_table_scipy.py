"""Tables and SciPy's splines agree everywhere: at ties, at the ends and beyond them."""

import numpy as np
import pytest
from scipy import interpolate
from scipy.interpolate import BSpline, PPoly

import pypace
from pypace import Table

X, Y = np.array([2.0, 3, 4.5, 5, 7, 8]), np.array([1.0, -2, 0.5, 4, 3, 1])
JUMPY = np.arange(15.0).reshape(3, 5) - 6
PROBES = np.concatenate([X, X - 6, X + 6, np.linspace(-3, 12, 61)])

SPLINES = {
    "cubic": lambda mode: interpolate.CubicSpline(X, Y, extrapolate=mode),
    "pchip": lambda mode: interpolate.PchipInterpolator(X, Y, extrapolate=mode),
    "jumps": lambda mode: PPoly(JUMPY, X, mode),
    "descending": lambda mode: PPoly(JUMPY, X[::-1], mode),
    "repeated": lambda mode: PPoly(JUMPY, [2, 2, 5, 5, 8, 8], mode),
    "descending repeated": lambda mode: PPoly(JUMPY, [8, 8, 5, 5, 2, 2], mode),
    "from_spline": lambda mode: PPoly.from_spline(interpolate.splrep(X, Y), mode),
    "bernstein": lambda mode: interpolate.BPoly(JUMPY, X, mode),
    "b-spline": lambda mode: BSpline(*interpolate.splrep(X, Y), mode),
    "unclamped b-spline": lambda mode: BSpline([0, 1, 2, 3, 5, 5, 5, 8, 9, 10], [*Y, 2], 2, mode),
    "constant b-spline": lambda mode: BSpline(X, Y[:5], 0, mode),
    "steps": lambda mode: BSpline([*X, X[-1]], Y, 0, mode),
    "descending bernstein": lambda mode: interpolate.BPoly(JUMPY, X[::-1], mode),
    "b-spline of degree 7": lambda mode: BSpline(
        [2] * 8 + [5] + [8] * 8, JUMPY.ravel()[:9], 7, mode
    ),
}


@pytest.mark.parametrize(
    ("mode", "outside"), [(True, "extend"), (False, "nan"), ("periodic", "periodic")]
)
@pytest.mark.parametrize("kind", SPLINES)
def test_from_scipy_and_back(kind, mode, outside):
    spline = SPLINES[kind](mode)
    table = Table.from_scipy(spline)
    assert (table.outside, table.dtype) == (outside, "float64")
    for copy in (table, table.to_scipy()):
        np.testing.assert_allclose(copy(PROBES), spline(PROBES), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(("ext", "outside"), [(0, "extend"), (1, "zero"), (3, "clamp")])
@pytest.mark.parametrize("degree", [1, 3, 5])
def test_fitpacks_splines(degree, ext, outside):
    for spline in (
        interpolate.UnivariateSpline(X, Y, k=degree, s=2, ext=ext),
        interpolate.InterpolatedUnivariateSpline(X, Y, k=degree, ext=ext),
        interpolate.LSQUnivariateSpline(X, Y, [4.7][: degree < 5], k=degree, ext=ext),
    ):
        assert Table.from_scipy(spline).outside == outside
        for each in (spline, spline.derivative(), spline.antiderivative()):
            np.testing.assert_allclose(Table.from_scipy(each)(PROBES), each(PROBES), 1e-11, 1e-11)


def test_a_spline_that_raises_beyond_its_ends_gives_nan_there():
    table = Table.from_scipy(interpolate.UnivariateSpline(X, Y, s=0, ext="raise"))
    np.testing.assert_allclose(table([1, 2, 8, 9]), [np.nan, 1, 1, np.nan])


def test_splreps_tuple():
    tck = interpolate.splrep(X, Y)
    np.testing.assert_allclose(Table.from_scipy(tck)(PROBES), interpolate.splev(PROBES, tck), 1e-11)


@pytest.mark.parametrize("degree", [5, 23, 60])
def test_high_degrees_are_split_rather_than_rounded(degree, rng):
    controls, x = rng.uniform(-1, 1, degree + 2), np.linspace(2, 8, 301)
    knots = [2] * (degree + 1) + [3] + [8] * (degree + 1)
    for spline in (interpolate.BPoly(controls[1:, None], [2, 8]), BSpline(knots, controls, degree)):
        table = Table.from_scipy(spline)
        np.testing.assert_allclose(table(x), spline(x), rtol=0, atol=1e-13)
        assert table.pieces <= (2 if degree == 5 else degree)


@pytest.mark.parametrize(
    ("table", "x"),
    [
        (pypace.fit(np.sin, (0, 100), pieces=4, degree=30, dtype="float64"), np.arange(100.0)),
        (Table([[1.0, 0, 0]], [-1e10, 1]), [-1e10, -1e3, -1, 0.5]),
        (Table([[1.0, 0, 0, 1]], [-np.inf, np.inf], origins=[1e6]), [1e6 - 1, 1e6 + 0.1]),
        (Table([[0.0] * 254 + [1, 1]], [0, 100]), [0, 99]),
        (Table([[1.0, 1], [2, 2]], [0, 0, 1], outside="clamp"), [-1, 0, 2]),
    ],
)
def test_to_scipy_keeps_its_digits(table, x):
    np.testing.assert_allclose(
        table.to_scipy()(x), table(x), rtol=1e-13, atol=1e-10 * (table.degree == 30)
    )


def test_local_coefficients_are_not_read_as_global():
    spline = interpolate.CubicSpline([2, 3, 4, 5], [4, 9, 16, 25])
    assert Table.from_scipy(spline)([3.5])[0] == pytest.approx(12.25)


@pytest.mark.parametrize("outside", ["extend", "clamp", "nan", "zero"])
@pytest.mark.parametrize("ends", [(2, 8), (-np.inf, 8), (2, np.inf), (-np.inf, np.inf)])
def test_to_scipy_keeps_what_scipy_has_no_mode_for(ends, outside):
    table = Table(JUMPY.T, [ends[0], *X[1:-1], ends[1]], origins=X[1:], outside=outside)
    np.testing.assert_allclose(table.to_scipy()(PROBES), table(PROBES), atol=1e-12)


def test_integrals_and_roots_of_a_fit():
    spline = pypace.fit(np.sin, (1, 7), tol=1e-12).to_scipy()
    assert spline.integrate(1, 7) == pytest.approx(np.cos(1) - np.cos(7), abs=1e-11)
    np.testing.assert_allclose(spline.roots(), [np.pi, 2 * np.pi], atol=1e-11)


@pytest.mark.parametrize(
    ("spline", "error", "message"),
    [
        (PPoly(JUMPY * 1j, X), TypeError, "complex"),
        (interpolate.BPoly(JUMPY**2, X * 1e-200), ValueError, "beyond float64's range"),
        (interpolate.BPoly(JUMPY**2, X * 1e200), ValueError, "beyond float64's range"),
        (np.sin, TypeError, "PPoly"),
    ],
)
def test_other_splines_are_refused(spline, error, message):
    with pytest.raises(error, match=message):
        Table.from_scipy(spline)
