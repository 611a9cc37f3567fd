"""Named functions are right everywhere: by tails, or by libpace's range reduction."""

import functools

import ml_dtypes
import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits, every_value, special_values
from references import ACTIVATIONS, REDUCED, assert_honest, error_at

fitted = functools.cache(pypace.fit)


def any_values(rng, dtype):
    """Every 16-bit value, or random bit patterns and values where exp is finite."""
    if "16" in dtype:
        return every_value(dtype)
    bits = np.frombuffer(rng.bytes(40_000 * np.dtype(dtype).itemsize), dtype)
    reach = 1.2 * np.log(np.finfo(dtype).max)
    moderate = rng.uniform(-reach, reach, 20_000).astype(dtype)
    subnormal = (np.finfo(dtype).tiny * rng.random(500)).astype(dtype)
    return np.concatenate([bits, moderate, subnormal, special_values(dtype)])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_exact_tails(name):
    table, f = fitted(name), ACTIVATIONS[name]
    assert (table.dtype, table.error, table.outside, table.degree) == (
        "float32",
        "abs",
        "extend",
        3,
    )
    assert table.pieces <= 16
    assert table.max_error < 3e-5
    assert_honest(table, f, (-30, 30))
    far = np.float32([-3e38, -1e4, 1e4, 3e38])
    np.testing.assert_allclose(table(far), f(oracle.wide(far)), rtol=1e-7)
    limits = oracle.round_to(f(np.array([-1e50, 1e50])), "float32")
    np.testing.assert_array_equal(table(np.float32([-np.inf, np.inf, np.nan])), [*limits, np.nan])


@pytest.mark.parametrize("name", ["gelu", "tanh", "elu"])
def test_uniform_divides_the_span_between_the_tails(name):
    table = pypace.fit(name, partition="uniform", dtype="float64")
    widths = np.diff(table.partition_points[1:-1])
    assert table.pieces == 16
    np.testing.assert_allclose(widths, widths[0])
    assert fitted(name).max_error < table.max_error < 3e-4
    assert_honest(table, ACTIVATIONS[name], (-30, 30))


def test_given_points_may_end_in_tails():
    table = pypace.fit("tanh", partition=[-np.inf, -4, 0, 4, np.inf], degree=5)
    assert table.partition_points.tolist() == [-np.inf, -4, 0, 4, np.inf]
    assert table([-4.5, 100]).tolist() == [-1, 1]
    assert_honest(table, np.tanh, (-9, 9))


def test_tails_meet_a_tolerance():
    table = pypace.fit("silu", tol=1e-12)
    assert table.max_error <= 1e-12
    assert_honest(table, ACTIVATIONS["silu"], (-60, 60))


@pytest.mark.parametrize("name", REDUCED)
def test_reduced_tables_have_their_relative_error_everywhere(name, dtype, rng):
    table = fitted(name, dtype=dtype)
    assert (table.reduction, table.error) == (name, "rel")
    assert table.max_error < max(2 * float(ml_dtypes.finfo(dtype).eps), 2e-7)
    assert error_at(table, REDUCED[name], any_values(rng, dtype)) <= 1.05 * table.max_error


@pytest.mark.parametrize("name", REDUCED)
@np.errstate(all="ignore")
def test_reductions_follow_ieee_on_every_back_end(name, dtype, backend, rng):
    table = fitted(name, dtype="float64" if dtype == "float64" else None)
    x = any_values(rng, dtype)
    y = backend.numpy(table(backend.array(x)))
    assert_same_bits(y, table(x), x)

    info, true = ml_dtypes.finfo(dtype), REDUCED[name](oracle.wide(x))
    limit = float(info.max)
    clear = ~(np.abs(np.abs(true) / limit - 1) < 1e-2)  # of overflow, which may go either way
    expected = np.where(np.abs(true) > limit, true * np.inf, true)[clear]
    tolerance = table.max_error * 1.05 + float(info.eps)
    np.testing.assert_allclose(
        oracle.wide(y)[clear], expected, tolerance, float(info.smallest_subnormal)
    )
    exact = (oracle.wide(x) == 0) & (name != "exp") | np.isinf(oracle.wide(x)) & ~np.isnan(true)
    np.testing.assert_array_equal(np.signbit(oracle.wide(y)[exact]), np.signbit(true[exact]))
    if name == "exp":
        lowest = np.array([-np.inf, -limit]).astype(dtype)
        assert not oracle.wide(backend.numpy(table(backend.array(lowest)))).any()


@pytest.mark.parametrize(
    ("name", "root", "sign"), [("reciprocal", 1, -1), ("sqrt", 2, 1), ("rsqrt", 2, -1)]
)
def test_reductions_scale_the_pieces_values_exactly(name, root, sign, backend, rng):
    table = fitted(name)
    x = np.exp2(rng.uniform(-126, 125, 5000)).astype(np.float32)
    steps = (np.frexp(x)[1] - 1) // root
    pieces = table.local_coeffs, table.partition_points
    reduced = oracle.evaluate(np.ldexp(x, -root * steps), *pieces, origins=table.origins)
    assert_same_bits(backend.numpy(table(backend.array(x))), np.ldexp(reduced, sign * steps), x)


@pytest.mark.parametrize("name", REDUCED)
def test_reduced_tables_have_gradients(name, torch_library):
    torch = pytest.importorskip("torch")
    x = torch_library.array(np.geomspace(1e-5, 80, 300)).requires_grad_()
    (ours,) = torch.autograd.grad(fitted(name, tol=1e-13)(x).sum(), x)
    (true,) = torch.autograd.grad(getattr(torch, name)(x).sum(), x)
    torch.testing.assert_close(ours, true, rtol=1e-8, atol=0)
