"""Conversions of a table with columns give, in each column, what that column's own table gives."""

import numpy as np
import pytest
from scipy import interpolate

import pypace
from pypace import Table

POINTS, ORIGINS = [1, 2, 2.5, 4], [1, 2, 3]
X = np.linspace(0, 5, 21)
CONVERSIONS = {
    "derivative": lambda table: table.derivative()(X),
    "high derivative": lambda table: table.derivative(9)(X),
    "antiderivative": lambda table: table.antiderivative()(X),
    "to_pwpa": lambda table: pypace.pwpa(X, *table.to_pwpa()),
    "to_scipy": lambda table: table.to_scipy()(X),
}


@pytest.mark.parametrize("outside", ["extend", "clamp", "nan", "zero"])
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 4), (0,), (2, 0)])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_each_column_is_converted_like_a_scalar_table(conversion, shape, outside, rng):
    coeffs, convert = rng.normal(size=(3, 4, *shape)), CONVERSIONS[conversion]
    values = convert(Table(coeffs, POINTS, origins=ORIGINS, outside=outside))
    assert values.shape == (X.size, *shape)
    for index in np.ndindex(shape):
        column = Table(coeffs[(..., *index)], POINTS, origins=ORIGINS, outside=outside)
        np.testing.assert_allclose(values[(..., *index)], convert(column), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("extrapolate", [True, False, "periodic"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_from_scipy_puts_the_values_axes_last(axis, extrapolate, rng):
    knots = np.array([1, 1.5, 2, 3, 3.5, 4])
    y = np.moveaxis(rng.normal(size=(6, 2, 3)), 0, axis)
    cubic = interpolate.CubicSpline(knots, y, axis, extrapolate=extrapolate)
    bspline = interpolate.make_interp_spline(knots, y, axis=axis)
    bspline.extrapolate = extrapolate
    controls = np.moveaxis(rng.normal(size=(24, 5, 2, 3)), (0, 1), (axis, axis + 1))
    descending = interpolate.BPoly(controls, knots[::-1], extrapolate, axis)
    for spline, x in ((cubic, X), (bspline, X), (descending, X.clip(1, 4))):
        expected = np.moveaxis(spline(x), axis, 0)
        np.testing.assert_allclose(Table.from_scipy(spline)(x), expected, rtol=1e-12, atol=1e-12)


def test_splpreps_curve():
    tck, u = interpolate.splprep([np.cos(X), np.sin(X)], s=0)
    np.testing.assert_allclose(Table.from_scipy(tck)(u).T, interpolate.splev(u, tck), atol=1e-14)


def test_one_column_that_cannot_be_converted_is_enough_for_a_refusal():
    sawtooth = Table([[[2, 2], [-1, 0]]], [0, 1], outside="periodic")
    with pytest.raises(ValueError, match="mean of 1"):
        sawtooth.antiderivative()
    far = Table([[[0, 1]] * 3 + [[1e30, 1]]], [1e6, 1e6 + 1], origins=[1e6])
    with pytest.raises(ValueError, match="even in float64"):
        far.to_pwpa()
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        far.inverse()


@pytest.mark.parametrize(("shape", "drawn"), [((2, 3), 6), ((100,), 32), ((0,), 0)])
def test_repr_and_plot(shape, drawn):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    table = Table(np.ones((3, 2, *shape)), POINTS)
    assert f"value_shape={shape}" in repr(table)
    values, errors = table.plot(table).axes
    assert sum(line.get_label() == "table" for line in values.lines) == len(errors.lines) == drawn
    pyplot.close("all")
