"""libpace gives the unit's bits, the sign of zero included, on both back ends."""

import numpy as np
import pytest

import unit_oracle
from helpers import assert_same_bits, every_value, neighbours, special_values
from oracle import round_to, wide
from pypace import hardware

FORMATS = ["float16", "bfloat16", "float32"]


def unit_table(coeffs, bounds, dtype, mode="pwpa", eps=0, eps_const=0):
    words = unit_oracle.pack(coeffs, bounds, eps, eps_const, dtype)
    pieces, terms = np.shape(coeffs)
    return hardware.from_words(words, dtype=dtype, degree=terms - 1, pieces=pieces, mode=mode)


def run(table, x, backend):
    return backend.numpy(table(backend.array(round_to(x, table.dtype))))


def assert_identical(actual, expected, x=None):
    assert_same_bits(actual, expected, x)
    zero = wide(expected) == 0
    if x is not None:
        zero &= np.isfinite(wide(x))
    np.testing.assert_array_equal(np.signbit(wide(actual)[zero]), np.signbit(wide(expected)[zero]))


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_oracles_step_is_exact(dtype, rng):
    a, b, c = wide(
        round_to(rng.normal(size=(3, 300)) * 2.0 ** rng.integers(-16, 5, (3, 300)), dtype)
    )
    exact = [
        unit_oracle.fma_of_fractions(*operands, dtype) for operands in zip(a, b, c, strict=True)
    ]
    assert unit_oracle.fma(a, b, c, dtype).tolist() == exact


@pytest.mark.parametrize(("pieces", "degree"), [(1, 0), (16, 2), (8, 3), (64, 5)])
@pytest.mark.parametrize("mode", ["pwpa", "inv", "sqrt", "rsqrt"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_every_16_bit_input_and_sampled_float32(dtype, mode, pieces, degree, backend, rng):
    coeffs = rng.normal(size=(pieces, degree + 1)) * 2.0 ** rng.integers(
        -9, 2, (pieces, degree + 1)
    )
    coeffs[rng.random(coeffs.shape) < 0.1] *= 0
    span = {"pwpa": (-6, 6), "inv": (1, 2)}.get(mode, (1, 4))
    bounds = np.sort(wide(round_to(rng.uniform(*span, pieces - 1), dtype))) + 0.0
    eps, eps_const = (0, 0) if degree % 2 else (5e-7, 1414)
    x = (
        every_value(dtype)
        if "16" in dtype
        else np.concatenate(
            [
                np.frombuffer(rng.bytes(80_000), dtype),
                rng.uniform(-8, 8, 20_000).astype(dtype),
                neighbours([*bounds, eps], dtype),
                special_values(dtype),
            ]
        )
    )
    table = unit_table(coeffs, bounds, dtype, mode, eps, eps_const)
    expected = unit_oracle.evaluate(x, coeffs, bounds, eps, eps_const, mode)
    assert_identical(backend.numpy(table(backend.array(x))), expected, x)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_long_array_takes_another_path_to_the_same_bits(dtype, backend, rng):
    coeffs, bounds = rng.normal(size=(4, 3)), [-1, 0, 1.5]
    x = round_to(rng.normal(0, 2, 1 << 14), dtype)
    expected = unit_oracle.evaluate(x, coeffs, bounds, 0, 0, "pwpa")
    actual = backend.numpy(unit_table(coeffs, bounds, dtype)(backend.array(np.tile(x, 40))))
    assert_identical(actual, np.tile(expected, 40))


@pytest.mark.parametrize(
    ("dtype", "bits", "scale", "tiny"),
    [
        ("float16", 11, 2.0**10, 2.0**-24),
        ("bfloat16", 8, 1, 2.0**-100),
        ("float32", 24, 1, 2.0**-100),
    ],
)
def test_a_step_rounds_once_and_ties_go_to_even(dtype, bits, scale, tiny, backend):
    """The product lies halfway between two floats, and a wider type would lose the addend."""
    ulp = 2.0 ** (1 - bits)
    for slope, below, even in ((1 + ulp, 1, 2), (1 + 3 * ulp, 4, 4)):
        for addend, ulps in ((tiny, below + 1), (-tiny, below), (0, even)):
            table = unit_table([[slope * scale, addend]], [], dtype)
            assert wide(run(table, [1.5], backend)).tolist() == [(1.5 + ulps * ulp) * scale]


@pytest.mark.parametrize("dtype", FORMATS)
def test_ties_go_left_and_plus_zero_is_above_minus_zero(dtype, backend):
    table = unit_table([[10], [20], [30], [40]], [-1, -0.0, 0.0], dtype)
    assert wide(run(table, [-1, -0.5, -0.0, 0.0, 0.5], backend)).tolist() == [10, 20, 20, 30, 40]


@pytest.mark.parametrize(
    ("mode", "coeffs", "x", "expected"),
    [
        ("pwpa", [5], [np.nan], [np.nan]),
        ("pwpa", [0, 0, 3], [np.inf, -np.inf], [3, 3]),
        ("pwpa", [0, -2, 3], [np.inf, -np.inf], [-np.inf, np.inf]),
        ("pwpa", [60000, 0, -60000], [2], [np.inf]),
        ("pwpa", [-0.0, -0.0], [1, -1], [-0.0, 0.0]),
        ("inv", [1], [0.0, -0.0, np.inf, -np.inf], [np.inf, -np.inf, 0.0, -0.0]),
        ("inv", [0.75], [2.0**15, 2.0**-16, 2.0**-20], [0.75 * 2.0**-15, 49152, np.inf]),
        ("sqrt", [1], [-4, 2.0**-24, -0.0, np.inf], [-2, 2.0**-12, -0.0, np.inf]),
        ("rsqrt", [-1], [4, -4], [-0.5, 0.5]),
    ],
)
def test_what_the_specification_leaves_open(mode, coeffs, x, expected, backend):
    actual = run(unit_table([coeffs], [], "float16", mode), x, backend)
    assert_identical(actual, np.float16(expected))


def test_below_eps_the_result_is_eps_const_with_the_sign_of_x(backend):
    table = unit_table([[1]], [], "float16", "inv", eps=0.25, eps_const=7)
    assert run(table, [0, -0.0, 0.2, -0.2, 0.25], backend).tolist() == [7, -7, 7, -7, 4]


def test_x_of_another_dtype_is_refused(backend):
    with pytest.raises((TypeError, ValueError), match="float16"):
        unit_table([[1]], [], "float16")(backend.array(np.float32([1])))
