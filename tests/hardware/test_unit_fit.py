"""Fits for the unit: it can hold them, their error is exact, and the search pays."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import pypace
import unit_oracle
from helpers import every_value
from oracle import round_to, wide
from pypace.hardware import from_words, to_words

MODES = {None: "pwpa", "reciprocal": "inv", "sqrt": "sqrt", "rsqrt": "rsqrt"}


def gelu(x):
    return x * special.ndtr(x)


def unit_fit(f, domain=None, dtype="float16", **options):
    return pypace.fit(f, domain, dtype=dtype, arithmetic="pace", **{"degree": 2, **options})


def inputs(dtype, low, high):
    x = every_value(dtype) if "16" in dtype else np.linspace(low, high, 400_001).astype(dtype)
    return x[(low <= wide(x)) & (wide(x) <= high)]


def assert_the_unit_holds(table, pieces):
    assert (table.arithmetic, table.outside, table.pieces) == ("pace", "extend", pieces)
    assert table.partition_points[[0, -1]].tolist() == [-np.inf, np.inf]
    assert not table.origins.any()
    shape = {"dtype": table.dtype, "degree": table.degree, "pieces": pieces}
    copy = from_words(to_words(table), mode=MODES[table.reduction], **shape)
    np.testing.assert_array_equal(copy.local_coeffs, table.local_coeffs)
    np.testing.assert_array_equal(copy.partition_points, table.partition_points)


@pytest.mark.parametrize(
    ("f", "domain", "dtype", "times_rounding"),
    [
        (gelu, (-7, 7), "float16", 1.3),
        (np.exp, (-3.5, 3.5), "float16", 1.3),
        (np.tanh, (-3.5, 3.5), "float16", 2.3),
        (gelu, (-7, 7), "bfloat16", 1.1),
    ],
)
def test_16_bit_fits_come_near_the_formats_own_rounding(f, domain, dtype, times_rounding):
    table, x = unit_fit(f, domain, dtype), inputs(dtype, *domain)
    assert_the_unit_holds(table, 16)
    bounds, true = table.partition_points[1:-1], f(wide(x))
    y = unit_oracle.evaluate(x, table.local_coeffs, bounds, 0, 0, "pwpa")
    assert table.max_error == np.abs(wide(y) - true).max()
    assert table.max_error < times_rounding * np.abs(wide(round_to(true, dtype)) - true).max()


def test_a_float32_fit_is_about_as_good_as_an_ordinary_one():
    table, x = unit_fit(gelu, (-8, 8), "float32", degree=3), inputs("float32", -8, 8)
    assert_the_unit_holds(table, 16)
    assert np.abs(table(x) - gelu(wide(x))).max() < 1.05 * table.max_error
    assert table.max_error < 1.1 * pypace.fit(gelu, (-8, 8)).max_error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "power"), [("reciprocal", -1), ("sqrt", 0.5), ("rsqrt", -0.5)])
def test_the_reducing_modes_hold_for_every_positive_input(name, power, dtype):
    table, info = unit_fit(name, dtype=dtype, pieces=8), ml_dtypes.finfo(dtype)
    assert_the_unit_holds(table, 8)
    assert (table.reduction, table.error) == (name, "rel")
    x = inputs(dtype, float(info.smallest_subnormal), float(info.max))
    true = wide(x) ** power
    normal = (true >= float(info.tiny)) & (true < float(info.max))
    assert np.abs(wide(table(x)) / true - 1)[normal].max() == pytest.approx(table.max_error)
    assert table.max_error < float(info.eps)
    assert wide(table(np.zeros(1, dtype))).tolist() == [0 if name == "sqrt" else np.inf]


def test_exp_covers_x_up_to_zero_and_starts_with_a_zero_piece():
    table, x = unit_fit("exp", pieces=8), inputs("float16", -np.inf, 0)
    assert_the_unit_holds(table, 8)
    assert table.reduction is None
    assert not table.local_coeffs[0].any()
    assert table(x).min() == 0
    assert np.abs(table(x) - np.exp(wide(x))).max() == table.max_error < 5e-3


def test_activations_have_two_tails():
    table, x = unit_fit("gelu", pieces=8), inputs("float16", -65504, 65504)
    assert_the_unit_holds(table, 8)
    assert table.local_coeffs[[0, -1]].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert np.abs(table(x) - gelu(wide(x))).max() == table.max_error < 2.5e-3


@pytest.mark.parametrize(("f", "domain"), [("relu", None), (np.floor, (0, 3)), (np.sign, (-1, 1))])
def test_an_exact_function_is_padded_to_the_piece_count(f, domain):
    table = unit_fit(f, domain, pieces=8)
    assert_the_unit_holds(table, 8)
    assert table.max_error == 0
    assert (np.diff(table.partition_points) > 0).all()


def test_given_points_are_rounded_to_the_format():
    table = unit_fit(np.sin, (0, 3), partition=[0, 1, 1.7, 2, 3])
    assert table.partition_points[1:-1].tolist() == [1, float(np.float16(1.7)), 2]


def test_a_tolerance_picks_a_power_of_two():
    table = unit_fit("tanh", dtype="float32", tol=1e-3)
    assert_the_unit_holds(table, 16)
    assert table.max_error <= 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pieces": 12}, "power of two"),
        ({"partition": [0, 1, 2, 3]}, "power of two"),
        ({"dtype": "float64"}, "float64"),
        ({"outside": "clamp"}, "always extends"),
        ({"tol": 1e-5}, "rounding to float16"),
    ],
)
def test_what_the_unit_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        unit_fit(np.sin, (0, 3), **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_exp_keeps_the_small_values_that_a_long_row_adds_up(dtype):
    table, x = unit_fit("exp", dtype=dtype), inputs(dtype, -10, 0)
    np.testing.assert_allclose(wide(table(x)), np.exp(wide(x)), rtol=0.9)
    for row in (x[wide(x) < -6], x[wide(x) < -8]):
        assert wide(table(row)).sum() == pytest.approx(np.exp(wide(row)).sum(), rel=0.1)


def test_a_table_remembers_its_domain():
    tables = (
        unit_fit(np.sin, (0, 3), pieces=1),
        unit_fit("exp", pieces=2),
        unit_fit("relu", pieces=2),
    )
    assert [table.definition.modes.domain for table in tables] == [(0, 3), (-np.inf, 0), None]
