"""How often f is called, and what is made of an f that is NaN at an end."""

import math

import numpy as np
import pytest
from scipy import integrate, special

import pypace
from references import Counted, assert_honest


def fermi_dirac(level):
    return integrate.quad(lambda t: math.sqrt(t) * special.expit(level - t), 0, np.inf)[0]


@pytest.mark.parametrize(
    ("f", "domain", "options"),
    [
        (np.sin, (0, 3), {"tol": 1e-8}),
        (math.sin, (0, 3), {}),
        (fermi_dirac, (-10, 20), {"tol": 1e-6}),
        (np.exp, (-5, 5), {"tol": 1e-9, "error": "rel"}),
        (np.abs, (-1, 1), {"tol": 1e-9}),
        (lambda x: np.sin(x) + np.exp(-(((x - 1.234) / 0.01) ** 2)), (0, 3), {"tol": 1e-5}),
        (np.tanh, (-3, 3), {"smooth": 2, "monotone": True, "exact_at": (0,), "pieces": 6}),
    ],
)
def test_max_calls_is_kept_and_no_point_is_repeated(f, domain, options):
    counted = Counted(f)
    table = pypace.fit(counted, domain, max_calls=500, **options)
    assert len(set(counted.seen)) == len(counted.seen) <= 500
    x = np.linspace(*domain, 301)
    true = np.array([f(point) for point in x])
    errors = np.abs(table(x) - true) / (true if table.error == "rel" else 1)
    assert errors.max() <= 1.01 * table.max_error <= 1.01 * options.get("tol", 1e-2)


@pytest.mark.parametrize(
    "options", [{"max_calls": 5}, {"max_calls": 200}, {"max_calls": 200, "tol": 1e-3}]
)
def test_too_few_calls_are_named(options):
    counted = Counted(np.sin)
    with pytest.raises(ValueError, match=r"max_calls=\d+ is too few"):
        pypace.fit(counted, (0, 1000), **options)
    assert len(counted.seen) <= options["max_calls"]


def test_the_search_does_not_call_f():
    counted = Counted(np.sin)
    assert_honest(pypace.fit(counted, (0, 3), tol=1e-8), np.sin, (0, 3))
    assert len(counted.seen) < 200_000


def half_sinc_squared(x):
    return np.sinc(x / (2 * np.pi)) ** 2 / 2


@pytest.mark.parametrize(
    ("f", "true", "domain"),
    [
        (lambda x: np.sin(x) / x, lambda x: np.sinc(x / np.pi), (0, 20)),
        (lambda x: math.sin(x) / float(x), lambda x: np.sinc(x / np.pi), (-2, 0)),
        (lambda x: x * np.log(x), lambda x: special.xlogy(x, x), (0, 1)),
        (lambda x: (1 - x) * np.log(1 - x), lambda x: special.xlogy(1 - x, 1 - x), (0, 1)),
        (lambda x: (1 - np.cos(x)) / x**2, half_sinc_squared, (0, 3)),
        (lambda x: (1 - np.cos(x)) / x, lambda x: x * half_sinc_squared(x), (0, 3)),
        (lambda x: x / (np.exp(x) - 1), lambda x: 1 / special.exprel(x), (0, 50)),
    ],
)
def test_a_nan_at_an_end_takes_the_limit(f, true, domain):
    table = pypace.fit(f, domain, tol=1e-10)
    near = np.append(0, np.geomspace(1e-20, 1, 2000)) * (domain[1] - domain[0])
    x = np.append(domain[0] + near, domain[1] - near)
    np.testing.assert_allclose(table(x), true(x), atol=1e-10, rtol=0)


def test_a_feature_beside_a_noisy_end_is_kept():
    def peak(x):
        return np.exp(-(((x - 0.1) / 1e-3) ** 2))

    table = pypace.fit(lambda x: (1 - np.cos(x)) / x**2 + peak(x), (0, 3), tol=1e-6)
    x = np.linspace(0, 0.2, 999)
    np.testing.assert_allclose(table(x), half_sinc_squared(x) + peak(x), atol=1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sin(x) / x**2,
        lambda x: (1 - np.cos(x)) / x**3,
        lambda x: np.sin(x) / x**1.01,
        lambda x: np.sin(1 / x),
        math.log,
    ],
)
def test_an_end_without_a_limit_is_refused(f):
    with pytest.raises(ValueError, match=r"at x = 0\.0, and has a pole or no limit"):
        pypace.fit(f, (0, 1))
