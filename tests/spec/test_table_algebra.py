"""derivative, to_pwpa, repr and plot."""

import pickle

import numpy as np
import pytest

import pypace
from pypace import Table

CUBIC = [[1.0, 0, 0, 0], [0, 3, -3, 1]]  # x^3, then its Taylor quadratic at 1


@pytest.fixture(scope="module")
def unit_abs():
    words = [0xBC00, 0x3C00, 0, 0, 0x70000000, 0x70000000, 0]
    return pypace.hardware.from_words(words, dtype="float16", degree=1, pieces=2)


def test_derivatives_of_every_order():
    table, x = Table(CUBIC, [0, 1, 2]), [0.5, 1.5, 3]
    assert table.derivative(0) is table
    assert table.derivative()(x).tolist() == [0.75, 6, 15]
    assert table.derivative(2)(x).tolist() == [3, 6, 6]
    assert table.derivative(4)(x).tolist() == [0, 0, 0]
    assert [table.derivative(n).degree for n in (1, 3, 999)] == [2, 0, 0]
    with pytest.raises(ValueError, match="n is -1"):
        table.derivative(-1)


@pytest.mark.parametrize(
    ("outside", "expected"),
    [
        ("clamp", [0, 0, 9, 0, 0]),
        ("zero", [0, 0, 9, 0, 0]),
        ("nan", [np.nan, 0, 9, np.nan, np.nan]),
        ("periodic", [6, 0, 0, 0.75, np.nan]),
    ],
)
def test_derivatives_follow_the_outside_mode(outside, expected):
    derivative = Table(CUBIC, [0, 1, 2], outside=outside).derivative()
    np.testing.assert_array_equal(derivative([-0.5, 0, 2, 2.5, np.inf]), expected)
    assert (derivative.pieces, derivative.outside) == (2, outside.replace("clamp", "zero"))


def test_a_clamped_derivative_keeps_its_outer_points_inside(dtype):
    table = Table([[1.0, 1, 0]], [-0.1, 0.1], outside="clamp")
    x = np.array([-0.11, -0.1, 0.1, 0.11]).astype(dtype)
    np.testing.assert_allclose(table.derivative()(x).astype(float), [0, 0.8, 1.2, 0], rtol=1e-2)
    assert table.derivative().derivative()(x).tolist() == [0, 2, 2, 0]


def test_the_largest_clamped_table_has_a_derivative():
    table = Table(np.ones((2**20, 2)), np.arange(2**20 + 1.0), outside="clamp")
    assert table.derivative()([-1, 0.5, 2**21]).tolist() == [0, 1, 0]


def test_a_derivative_widens_rather_than_round_coarsely_or_overflow():
    half = Table(np.float16([[60000, 0, 0, 0]]), [0, 1]).derivative()
    single = Table(np.float32([[2.0**127, 0, 0]]), [0, 1]).derivative()
    assert (half.dtype, half([1])[0]) == ("float32", 180000)
    assert (single.dtype, single([1])[0]) == ("float64", 2.0**128)


def test_a_derivative_whose_terms_cancel_is_float64():
    coeffs = np.float32(np.poly([100.1, 100.2, 100.3]))
    x = np.linspace(100, 101, 9)
    slopes = np.polyval(np.polyder(coeffs.astype(float)), x)
    np.testing.assert_allclose(Table([coeffs], [100, 101]).derivative()(x), slopes, atol=1e-10)
    assert pypace.fit("gelu").derivative().dtype == "float32"


def test_a_derivative_beyond_float64_is_refused():
    with pytest.raises(ValueError, match="beyond float64's range"):
        Table([[1e308, 0, 0]], [0, 1]).derivative()


def test_a_fitted_tables_derivative_keeps_origins_and_claims_no_error():
    derivative = pypace.fit(np.sin, (1000, 1010), tol=1e-12).derivative()
    x = np.linspace(1000, 1010, 101)
    np.testing.assert_allclose(derivative(x), np.cos(x), atol=1e-8)
    assert (derivative.error, derivative.max_error) == (None, None)


def test_the_units_derivative_is_unrounded_and_keeps_its_ties(unit_abs):
    assert unit_abs.derivative()([-1, 0, 1e-300]).tolist() == [-1, -1, 1]


@pytest.mark.parametrize(
    ("f", "domain", "options", "dtype"),
    [
        ("gelu", None, {"pieces": 8, "degree": 2}, np.float32),
        ("gelu", None, {"pieces": 64}, np.float64),
        (np.sin, (100, 110), {"pieces": 32}, np.float64),
        (np.exp, (-9, 9), {"error": "rel", "tol": 1e-6}, np.float64),
        (np.sin, (0, 3), {"tol": 1e-12}, np.float64),
    ],
)
def test_to_pwpa_keeps_the_accuracy(f, domain, options, dtype):
    table = pypace.fit(f, domain, **options)
    coeffs, points = table.to_pwpa()
    x = np.linspace(*(domain or (-9, 9)), 10_001).astype(table.dtype)
    scale = np.abs(table(x)) if table.error == "rel" else 1
    assert coeffs.dtype == dtype
    assert (np.abs(pypace.pwpa(x, coeffs, points) - table(x)) <= 2 * table.max_error * scale).all()


@pytest.mark.parametrize("outside", ["extend", "clamp", "zero"])
@pytest.mark.parametrize("points", [[0.1, 0.2, 0.3], [0, 0, 2], [-np.inf, 0, 2], [0, 2, np.inf]])
def test_to_pwpa_is_the_table_beyond_its_ends_too(points, outside, dtype):
    table = Table([[1.0, 2, 3], [4, 5, 6]], points, origins=[0.5, 1], outside=outside)
    x = np.array([-3, 0, 0.1, 0.25, 0.3, 2, 5, np.nan]).astype(dtype)
    ours, expected = (y.astype(float) for y in (pypace.pwpa(x, *table.to_pwpa()), table(x)))
    np.testing.assert_allclose(ours, expected, rtol=1e-14)


def test_to_pwpa_of_a_fit_on_a_domain_has_the_tables_own_pieces():
    table = pypace.fit(np.sin, (0, 3), pieces=4)
    coeffs, points = table.to_pwpa()
    assert (coeffs.shape, points.tolist()) == ((4, 4), table.partition_points.tolist())


def test_to_pwpa_widens_16_bit_coefficients_that_would_round():
    table = Table(np.float16([[1.001, 0.333]]), [0, 1], origins=[0.375])
    clamped = Table(table.local_coeffs, [0.1, 0.9], outside="clamp")
    x = np.linspace(0, 1, 9)
    for each in (table, clamped):
        np.testing.assert_allclose(pypace.pwpa(x, *each.to_pwpa()), each(x), atol=1e-15)


def test_to_pwpa_loses_no_digits_behind_a_wide_or_large_piece():
    wide = Table([np.ones(8)], [-1e9, 1001], origins=[1000])
    large = Table([[0, 0, 0, 1e15], np.ones(4)], [0, 1e4, 1e4 + 1], origins=[0, 1e4])
    for table in (wide, large):
        with pytest.raises(ValueError, match="even in float64"):
            table.to_pwpa()


def test_to_pwpa_gives_copies():
    table = Table(CUBIC, [0, 1, 2])
    table.to_pwpa()[0][:] = 0
    assert table.to_pwpa()[0].tolist() == CUBIC


def test_what_has_no_plain_form_is_refused(unit_abs):
    reduced, far = pypace.fit("exp"), pypace.fit(np.sin, (1e6, 1e6 + 10))
    for method in (reduced.derivative, reduced.to_scipy, reduced.to_pwpa):
        with pytest.raises(ValueError, match=r"range.reduc"):
            method()
    with pytest.raises(ValueError, match="hardware"):
        unit_abs.to_pwpa()
    with pytest.raises(ValueError, match="even in float64"):
        far.to_pwpa()
    with pytest.raises(ValueError, match="periodic"):
        Table(CUBIC, [0, 1, 2], outside="periodic").to_pwpa()


def test_repr(unit_abs):
    assert repr(Table(CUBIC, [0, 1, 2.5])) == (
        "Table(pieces=2, degree=3, dtype='float64', domain=(0, 2.5), outside='extend')"
    )
    assert "arithmetic='pace'" in repr(unit_abs)
    exp = pypace.fit("exp")
    assert f"reduction='exp', error='rel', max_error={exp.max_error:.3g}" in repr(exp)


@pytest.fixture
def pyplot():
    module = pytest.importorskip("matplotlib.pyplot")
    yield module
    module.close("all")


@pytest.mark.parametrize("arguments", [("gelu",), ("rsqrt",), (lambda x: np.sqrt(x), (0, 1))])
def test_a_fitted_table_plots_its_points_and_error_also_once_pickled(arguments, pyplot):
    table = pickle.loads(pickle.dumps(pypace.fit(*arguments, pieces=8, degree=2)))
    values, errors = table.plot().axes
    curves = {line.get_label(): line for line in values.lines}
    assert set(curves) == {"function", "table", "points"}
    assert set(table.partition_points[1:-1]) <= set(curves["points"].get_xdata())
    assert np.abs(errors.lines[0].get_ydata()).max() == pytest.approx(table.max_error, rel=0.05)


def test_any_table_plots_and_shows_its_error_against_a_function(unit_abs, pyplot):
    assert len(Table([[1.0]], [-np.inf, np.inf]).plot().axes) == 1
    assert not unit_abs.plot(np.abs).axes[1].lines[0].get_ydata().any()


def test_a_clamped_derivative_ends_at_its_points_however_coarse_float32_is_there():
    first, last = 1.7e9 + 50, 1.7e9 + 200  # float32 rounds both outward, by 50 and 56
    slope = pypace.Table([[2.0, 0]], [first, last], outside="clamp").derivative()
    assert slope([first - 1, first, last, last + 1, np.inf]).tolist() == [0, 2, 2, 0, 0]
    assert slope(np.float32([first - 128, first, last, last + 128])).tolist() == [0, 2, 2, 0]
