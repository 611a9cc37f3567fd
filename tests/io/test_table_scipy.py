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


def test_local_coefficients_are_not_read_as_global():
    spline = interpolate.CubicSpline([2, 3, 4, 5], [4, 9, 16, 25])
    assert Table.from_scipy(spline)([3.5])[0] == pytest.approx(12.25)


@pytest.mark.parametrize("outside", ["extend", "clamp", "nan"])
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
        (interpolate.CubicSpline(X, np.column_stack([Y, Y])), ValueError, r"shape \(2,\)"),
        (interpolate.make_interp_spline(X, np.column_stack([Y, Y])), ValueError, r"shape \(2,\)"),
        (PPoly(JUMPY * 1j, X), TypeError, "complex"),
        (np.sin, TypeError, "PPoly"),
    ],
)
def test_other_splines_are_refused(spline, error, message):
    with pytest.raises(error, match=message):
        Table.from_scipy(spline)
