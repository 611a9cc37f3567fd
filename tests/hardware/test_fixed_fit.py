"""`fit` in fixed point: its promises hold at every code."""

import itertools

import numpy as np
import pytest
from scipy import special

import pypace
from fixed_cases import every_input
from pypace.hardware import Fixed

PLACE = 2.0**-11
SMALL = Fixed((11, 7), (11, 7))
FUNCTIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "exp": np.exp,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def errors(table, f):
    x = every_input(table)
    return np.abs(table(x) - FUNCTIONS.get(f, f)(x))


# Real quadratics, each as long as can be, need these many to round to within a last place.
@pytest.mark.parametrize(
    ("name", "pieces"), [("gelu", 13), ("silu", 16), ("tanh", 14), ("sigmoid", 12), ("exp", 9)]
)
def test_one_last_place_at_every_code(name, pieces):
    table = pypace.fit(name, tol=PLACE, arithmetic=Fixed((16, 11), (16, 11)))
    assert table.partition_points[[0, -1]].tolist() == [-16, 0 if name == "exp" else 16 - PLACE]
    assert errors(table, name).max() == pytest.approx(table.max_error, rel=1e-9)
    assert table.max_error <= PLACE
    assert (table.degree, table.arithmetic, table.dtype) == (2, "fixed", "float32")
    assert table.pieces <= pieces


def test_half_a_last_place_is_correct_rounding():
    table = pypace.fit("silu", tol=2.0**-8, degree=1, arithmetic=SMALL)
    x = every_input(table)
    assert (table(x) == np.rint(FUNCTIONS["silu"](x) * 128) / 128).all()


@pytest.mark.parametrize(
    ("name", "pieces", "degree"), [("tanh", 4, 1), ("gelu", 8, 2), ("exp", 6, 3)]
)
def test_within_a_last_place_of_the_real_optimum(name, pieces, degree):
    options = {"domain": (-6, 0 if name == "exp" else 6), "pieces": pieces, "degree": degree}
    table = pypace.fit(name, arithmetic=Fixed(), **options)
    assert table.pieces <= pieces
    assert table.max_error <= pypace.fit(name, dtype="float64", **options).max_error + PLACE


@pytest.mark.parametrize(
    ("name", "domain", "published"),
    [
        ("gelu", (-4, 4), (7.2e-5, 1.6e-5)),
        ("hardswish", (-4, 4), (3.3e-4, 1.8e-5)),
        ("exp", (-8, 0), (1.9e-5, 2.2e-5)),
    ],
)
def test_lines_of_8_bits_have_half_of_gqa_luts_squared_error(name, domain, published):
    arithmetic = Fixed((10, 6), (16, 12), coeff_bits=8)
    for pieces, theirs in zip((8, 16), published, strict=True):
        table = pypace.fit(name, domain, pieces=pieces, degree=1, error="l2", arithmetic=arithmetic)
        assert np.mean(errors(table, name) ** 2) <= theirs / 2
        for column in np.float64(table.local_coeffs.T):
            scaled = (np.ldexp(column, bits) for bits in range(20))
            words = next(each for each in scaled if (each % 1 == 0).all())
            assert -128 <= words.min() <= words.max() <= 127


def test_a_steep_function_gets_wider_sums():
    options = {"domain": (2.0**-10, 15), "pieces": 8, "degree": 2}
    table = pypace.fit(np.log, arithmetic=Fixed(), **options)
    assert table.max_error <= pypace.fit(np.log, **options).max_error + PLACE
    assert table.dtype == "float64"
    assert errors(table, np.log).max() == pytest.approx(table.max_error, rel=1e-9)


def test_one_line_is_the_best_of_all_that_its_words_allow():
    arithmetic = Fixed((6, 4), (8, 6), coeff_bits=4)
    table = pypace.fit(np.exp, (-2, 0), pieces=1, degree=1, error="l2", arithmetic=arithmetic)
    x = every_input(table)
    words = [np.ldexp(word, -bits) for word in range(-8, 8) for bits in (4, 5, 6)]
    lines = (
        np.floor((a * (x + 2) + b) * 64 + 0.5) / 64 for a, b in itertools.product(words, words)
    )
    least = min(np.sum((line - np.exp(x)) ** 2) for line in lines)
    assert np.sum(errors(table, np.exp) ** 2) <= 1.02 * least


def test_each_metric_and_a_weight_win_on_their_own_measure():
    def weight(x):
        return np.exp(-x)

    options = {"domain": (0.5, 7), "pieces": 3, "degree": 1, "arithmetic": Fixed((11, 7), (16, 12))}
    tables = [
        pypace.fit(np.sqrt, error=error, weight=w, **options)
        for error, w in [
            ("abs", None),
            ("rel", None),
            ("l2", None),
            ("abs", weight),
            ("l2", weight),
        ]
    ]
    x = every_input(tables[0])
    misses = np.array([errors(table, np.sqrt) for table in tables])
    measures = [
        *((misses * factor).max(axis=1) for factor in (1, x**-0.5)),
        (misses**2).sum(axis=1),
        (misses * weight(x)).max(axis=1),
        (misses**2 * weight(x)).sum(axis=1),
    ]
    assert [measure.argmin() for measure in measures] == [0, 1, 2, 3, 4]
    unweighted = [measures[index == 1][index] for index in range(5)]
    assert [table.max_error for table in tables] == pytest.approx(unweighted, rel=1e-9)


def test_a_tolerance_takes_the_fewest_pieces_and_keeps_to_the_caps():
    options = {"tol": 0.02, "arithmetic": SMALL}
    table = pypace.fit("gelu", degree=1, **options)
    fewer = pypace.fit("gelu", pieces=table.pieces - 1, degree=1, arithmetic=SMALL)
    assert table.max_error <= 0.02 < fewer.max_error
    assert max(table.cost.coeff_bits) <= 10
    few = pypace.fit("gelu", pieces=3, **options)
    assert (few.pieces <= 3, few.degree > 2, few.max_error <= 0.02) == (True, True, True)
    narrow = pypace.fit("gelu", degree=1, tol=0.02, arithmetic=Fixed((11, 7), (11, 7), 7))
    assert (max(narrow.cost.coeff_bits) <= 7, narrow.max_error <= 0.02) == (True, True)


@pytest.mark.parametrize("error", ["abs", "l2"])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_what_the_datapath_can_hold_is_exact_in_a_few_bits(error, degree):
    for f in np.ones_like, np.abs, lambda x: np.maximum(x, 0):
        table = pypace.fit(f, (-7, 7), pieces=2, degree=degree, error=error, arithmetic=SMALL)
        assert table.max_error == 0
        assert table.cost.stored_bits <= 40


@pytest.mark.parametrize(
    ("name", "options", "pieces"),
    [
        ("gelu", {"pieces": 16}, 16),
        ("exp", {"pieces": 8}, 8),
        ("tanh", {"pieces": 8, "domain": (-3, 3)}, 6),
        ("rsqrt", {"pieces": 4}, 3),
        ("silu", {"tol": 2.0**-7}, 16),
    ],
)
def test_a_power_of_two_of_uniform_pieces_needs_no_comparators(name, options, pieces):
    table = pypace.fit(name, partition="uniform", degree=2, arithmetic=SMALL, **options)
    assert (table.pieces, table.cost.comparators) == (pieces, 0)
    assert table.cost.stored_bits == pieces * sum(table.cost.coeff_bits)


def test_the_cost_of_given_points():
    points = [-np.inf, -2.001, 0, 1, np.inf]
    table = pypace.fit("gelu", partition=points, degree=2, arithmetic=SMALL)
    cost = table.cost
    assert table.partition_points.tolist() == [-8, -2, 0, 1, 8 - 2**-7]
    assert (cost.comparators, cost.stored_bits) == (3, 4 * sum(cost.coeff_bits) + 3 * 11)
    assert [bits for _, bits in cost.multipliers] == [10, 10]
    assert cost.multipliers[0][0] == cost.coeff_bits[0]
    assert (pypace.fit("gelu").cost, pypace.fit("gelu").fixed) == (None, None)


def test_open_fraction_bits_hold_the_domain_and_the_results():
    table = pypace.fit("exp", (-4, 0), pieces=4, arithmetic=Fixed(10, 12))
    assert (table.fixed.x, table.fixed.y) == ((10, 7), (12, 11))
    assert table([0.0, 5.0]).tolist() == [1 - 2**-11] * 2
    table = pypace.fit(lambda x: 1000 * x, (-4, 4), pieces=1, arithmetic=Fixed(8, 8))
    assert (table.fixed.x, table.fixed.y) == ((8, 4), (8, -5))
    assert pypace.fit("rsqrt", pieces=2, arithmetic=Fixed(10, 10)).fixed.x == (10, 7)


def test_named_functions_keep_their_range_and_exact_points_are_met():
    values = pypace.fit("sigmoid", pieces=3, degree=1, arithmetic=SMALL)(np.linspace(-9, 9, 999))
    assert 0 <= values.min() < values.max() <= 1
    for error in "abs", "l2":
        table = pypace.fit(
            "gelu", pieces=4, degree=1, error=error, exact_at=[0, 1], arithmetic=SMALL
        )
        assert table([0.0, 1.0]).tolist() == [0, round(0.8413 * 128) / 128]


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"x": (17, 11)}, ValueError, "x's width is 17; expected 2 to 16"),
        ({"y": 32}, ValueError, "y's width is 32; expected 2 to 16"),
        ({"x": (16, 99)}, ValueError, "x's fraction width is 99"),
        ({"x": (16, 11, 1)}, ValueError, r"expected \(bits, fraction bits\)"),
        ({"x": 16.0}, TypeError, "expected an integer"),
        ({"coeff_bits": 1}, ValueError, "coeff_bits is 1"),
    ],
)
def test_bad_formats(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        Fixed(**arguments)


@pytest.mark.parametrize(
    ("f", "options", "cause"),
    [
        (
            "gelu",
            {"tol": 2.0**-9},
            "below half a last place.*tol=0.00390625 would do, or 8 fraction",
        ),
        (
            "exp",
            {"domain": (0, 4)},
            r"f is 54.598\d* at x = 4, beyond y=\(11, 7\).*y=\(11, 4\) would",
        ),
        (lambda x: x - 2.0**-6, {}, r"at x = -8, beyond y"),
        ("gelu", {"domain": (-9, 9)}, r"beyond x=\(11, 7\).*x=\(11, 6\) would do"),
        ("gelu", {"domain": (0, 1e-3)}, "under two codes"),
        ("gelu", {"arithmetic": Fixed(16, 16)}, "without a domain"),
        ("exp", {"arithmetic": Fixed((8, 4), (8, 7)), "tol": 2.0**-8}, "tol=0.0078125 would do"),
        ("gelu", {"tol": 2.0**-7, "pieces": 2, "degree": 1}, "with 2 pieces of degree 1"),
        ("gelu", {"tol": 2.0**-7, "arithmetic": Fixed((11, 7), (11, 7), 3)}, r"=3; \d+ would do"),
        ("gelu", {"error": "rel"}, "rounds to zero at x = -8"),
        ("gelu", {"exact_at": [0.3]}, "0.296875 would do"),
        ("gelu", {"exact_at": [0, 1, 2], "pieces": 1, "degree": 1}, "cannot be exact"),
        ("gelu", {"monotone": True}, "cannot be continuous, smooth or monotone"),
        ("gelu", {"outside": "nan"}, "saturates x"),
        ("gelu", {"dtype": "float16"}, "has its formats"),
        ("gelu", {"degree": 8}, "expected 0 to 7"),
        ("gelu", {"weight": np.zeros_like}, "weight is zero at every code"),
        ("gelu", {"arithmetic": "fixed"}, "pypace.hardware.Fixed"),
        (np.log, {}, "must be finite"),
        (np.sin, {"max_calls": 100}, "each of its 2048 codes"),
        (lambda x: np.stack([x, x], -1), {}, "fixed point is scalar"),
    ],
)
def test_refusals_say_what_would_do(f, options, cause):
    with pytest.raises(ValueError, match=cause):
        pypace.fit(f, **{"arithmetic": SMALL, **options})


def test_results_within_a_last_place_beyond_the_format_saturate():
    table = pypace.fit(lambda x: x - 2.0**-7, pieces=1, degree=1, arithmetic=SMALL)
    assert (table([-8.0, 0.0]).tolist(), table.max_error) == ([-8, -(2.0**-7)], 2.0**-7)


def test_f_is_called_only_within_the_domain_and_the_budget():
    seen = []
    pypace.fit(
        lambda x: seen.extend(x) or np.sin(x), (-1.001, 1.001), max_calls=264, arithmetic=SMALL
    )
    assert (min(seen), max(seen), len(seen) <= 264) == (-1, 1, True)
