"""Awkward functions and callables get good tables whose max_error is true."""

import math

import numpy as np
import pytest
from scipy import special

import pypace
from helpers import run_python
from references import NAMED, assert_honest, dense_error

# f, domain, and an error that 16 cubic pieces can beat
HARD = {
    "kink": (lambda x: np.abs(np.sin(x - 0.3)), (-1, 2), 3e-7),
    "jump": (lambda x: np.sin(x) + (x > 1.3), (0, 7), 6.1e-6),
    "narrow peak": (lambda x: np.exp(-(((x - 0.3217) / 1e-5) ** 2)), (0, 1), 2e-5),
    "steep start": (np.sqrt, (0, 1), 1.4e-5),
    "steep end": (lambda x: np.sqrt(1 - x), (0, 1), 1.4e-5),
    "steep middle": (np.cbrt, (-1, 1), 6.1e-4),
    "wide": (np.tanh, (-1e6, 1e6), 2.2e-5),
    "many decades": (np.log, (1, 1e30), 0.36),
    "far from zero": (np.sin, (1e6, 1e6 + 10), 2.1e-5),
    "closer than float32": (np.sin, (1e9, 1e9 + 1), 1e-8),
    "beyond float32": (np.exp, (0, 200), 1.1e81),
    "unresolved": (lambda x: np.sin(1 / x), (1e-3, 1), 1.05),
    "float32 inside": (lambda x: np.sin(x.astype(np.float32)), (0, 3), 5e-7),
    "rounding noise": (lambda x: (1 + x) - 1 - x, (0, 1), 3e-16),
    "down to 1e-300": (np.log, (1e-300, 1), 100),
}


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("case", HARD)
def test_hard_functions(case, dtype):
    f, domain, bound = HARD[case]
    table = pypace.fit(f, domain, dtype=dtype)
    assert table.max_error < bound
    assert_honest(table, f, domain)


@pytest.mark.parametrize(
    ("f", "domain", "pieces"),
    [
        (np.zeros_like, (0, 1), 1),
        (np.abs, (-3, 5), 2),
        (np.sign, (-1, 1), 3),
        (np.floor, (0, 5), 6),
        (np.ceil, (0, 3), 4),
        (lambda x: np.heaviside(x - 0.3, 0.5), (0, 1), 3),
    ],
)
def test_piecewise_polynomials_are_found_exactly(f, domain, pieces):
    table = pypace.fit(f, domain)
    points = table.partition_points.astype(np.float64)
    x = np.concatenate([points, np.nextafter(points, 9), np.nextafter(points, -9)]).clip(*domain)
    assert (table.pieces, table.degree, table.max_error) == (pieces, 3, 0)
    np.testing.assert_array_equal(table(x), f(x))


def test_max_error_includes_the_dtypes_rounding(dtype):
    table = pypace.fit("gelu", (-8, 8), pieces=128, degree=5, dtype=dtype)
    assert table.dtype == dtype
    assert dense_error(table, NAMED["gelu"], (-8, 8)) == pytest.approx(table.max_error, rel=0.15)
    assert_honest(table, NAMED["gelu"], (-8, 8))


def test_coefficients_that_would_overflow_are_done_without():
    table = pypace.fit(np.sqrt, (0, 1), pieces=256, degree=7, dtype="float32")
    assert table.max_error < 1e-7
    assert_honest(table, np.sqrt, (0, 1))


@pytest.mark.parametrize("degree", [20, 255])
def test_a_needlessly_high_degree_does_no_harm(degree):
    table = pypace.fit(np.sin, (0, 20), pieces=4, degree=degree)
    assert table.degree == degree
    assert table.max_error < 2e-6
    assert_honest(table, np.sin, (0, 20))


def test_f_is_called_only_inside_and_the_table_is_nan_outside():
    seen = []

    def f(x):
        seen.extend([x.min(), x.max()])
        return np.exp(x)

    table = pypace.fit(f, (-0.3, 0.1))
    assert (min(seen), max(seen)) == (-0.3, 0.1)
    first, last = table.partition_points[[0, -1]].tolist()
    assert first <= -0.3
    assert last >= 0.1
    np.testing.assert_allclose(table(np.float32([-0.3, 0.1])), np.exp([-0.3, 0.1]), rtol=1e-6)
    assert np.isnan(table([-0.31, 0.11])).all()


def test_outside_modes():
    def at(x, outside):
        return pypace.fit(np.sin, (0, 2 * np.pi), outside=outside)([x])[0]

    assert at(9, "clamp") == pytest.approx(0, abs=1e-5)
    assert at(6.3, "extend") == pytest.approx(np.sin(6.3), abs=1e-4)
    assert at(1e6, "periodic") == pytest.approx(np.sin(1e6), abs=1e-5)


def _overwrites(x):
    return special.erf(x, out=x)


@pytest.mark.parametrize(
    "f", [math.erf, _overwrites, lambda x: math.erf(x) if x > 0 else -math.erf(-x)]
)
def test_callables_of_every_kind_give_the_same_table(f):
    assert pypace.fit(f, (-3, 3)).max_error == pytest.approx(
        pypace.fit(special.erf, (-3, 3)).max_error, rel=0.02
    )


def test_a_constant_callable():
    assert pypace.fit(lambda x: 2, (0, 1))([0.5]).tolist() == [2]


def test_pytorch_callables():
    torch = pytest.importorskip("torch")
    for f in (torch.nn.functional.silu, torch.nn.SiLU(inplace=True), lambda x: x * x.sigmoid()):
        assert_honest(pypace.fit(f, (-5, 5), tol=1e-11), NAMED["silu"], (-5, 5))
    with_weights = pypace.fit(torch.nn.PReLU(init=0.25), (-4, 4))
    np.testing.assert_allclose(with_weights([-2, 3]), [-0.5, 3], atol=1e-6)


def test_fits_are_repeatable():
    first, second = (pypace.fit(special.j0, (0, 30)) for _ in range(2))
    np.testing.assert_array_equal(first.local_coeffs, second.local_coeffs)
    assert first.max_error == second.max_error


def test_flush_to_zero_changes_nothing_and_stays_on(tmp_path):
    pytest.importorskip("torch")
    script = """if True:
        import sys, numpy, torch
        tiny = numpy.float32([1e-45])
        if torch.set_flush_denormal(True):
            import pypace
            assert pypace.fit(numpy.sign, (-1, 1)).max_error == 0
            pypace.fit("sqrt", pieces=2, arithmetic="pace").save(sys.argv[1])
            assert pypace.hardware.to_words(pypace.load(sys.argv[1]))[-2] == 1  # eps
            assert not (tiny * 2).view("u4").any()
    """
    run_python("-c", script, tmp_path / "table.json")
