"""Bad functions and options are refused with the cause; waiting is shown and can be cut short."""

import io
import math
import sys
import time

import numpy as np
import pytest

import pypace


@pytest.mark.parametrize(
    ("f", "domain", "options", "message"),
    [
        (np.log, (0, 1), {}, "-inf at x = 0.0"),
        (np.sqrt, (-1, 1), {}, "nan at x = -"),
        (math.sqrt, (-1, 1), {}, "undefined at x = -"),
        (lambda x: np.where(abs(x - 0.61) < 1e-4, np.nan, x), (0, 1), {}, "nan at x = 0.6"),
        (lambda x: np.ma.log(x), (-1, 1), {}, "nan at x = -"),
        (np.tan, (0, 3), {}, "pole near x = 1.570796"),
        (lambda x: (x * x - 2) ** -2, (0, 3), {"tol": 1e-3}, "pole near x = 1.414213"),
        ("reciprocal", (-1, 2), {}, "inf at x = 0"),
        (np.emath.sqrt, (-1, 1), {}, "must be real"),
        (lambda x: [x, x], (0, 1), {}, "one number for each x"),
        (lambda x: np.random.default_rng().random(x.shape), (0, 1), {}, "not repeatable"),
        (lambda x: x - np.mean(x), (0, 1), {}, "each x alone"),
        (np.sin, (1, 4), {"error": "rel"}, "changes sign near x = 3.141592"),
        (lambda x: (x * x - 2) ** 2, (0, 3), {"error": "rel"}, "zero .* near x = 1.414213"),
        (np.sin, (1, 1), {}, "empty"),
        (np.sin, (2, 1), {}, "reversed"),
        (np.sin, (0, np.inf), {}, "finite"),
        (np.sin, (0, np.nan), {}, "finite"),
        (np.sin, (0, 1, 2), {}, "two numbers"),
        (np.sin, None, {}, "needs a domain"),
        (np.exp, (0, 20), {"dtype": "float16"}, "beyond float16's range"),
        (np.sin, (0, 1e5), {"dtype": "float16"}, "beyond float16's range"),
        (np.sin, (1.001, 1.002), {"dtype": "bfloat16"}, "no bfloat16 number"),
        ("GeLU", None, {}, "did you mean 'gelu'"),
        ("gelu", None, {"pieces": 1}, "no room for the tails"),
        ("gelu", None, {"degree": 0}, "no room for a sloping tail"),
        ("gelu", None, {"partition": [-8, 0, 8]}, "room for the tails"),
        ("gelu", None, {"error": "rel"}, "needs a domain"),
        ("gelu", None, {"outside": "periodic"}, "needs a domain"),
        ("exp", None, {"error": "abs"}, "needs a domain"),
        (np.sin, (0, 1), {"pieces": 0}, "pieces is 0"),
        (np.sin, (0, 1), {"pieces": 2**20 + 1}, "1048576"),
        (np.sin, (0, 1), {"degree": 256}, "255"),
        (np.sin, (0, 1), {"pieces": 2**20, "degree": 16}, "16777216"),
        (np.sin, (0, 1), {"degree": 0, "continuous": True}, "degree of 1 or more"),
        (np.sin, (0, 1), {"tol": 0}, "tol is 0"),
        (np.sin, (0, 1), {"tol": np.nan}, "tol is nan"),
        (np.sin, (0, 1), {"error": "max"}, "error is 'max'"),
        (np.sin, (0, 1), {"outside": "wrap"}, "outside is 'wrap'"),
        (np.sin, (0, 1), {"arithmetic": "fast"}, "arithmetic is 'fast'"),
        (np.sin, (0, 1), {"partition": "even"}, "partition is 'even'"),
        (np.sin, (0, 1), {"partition": [0, 0.7, 0.2, 1]}, "point 2"),
        (np.sin, (0, 1), {"partition": [0, 2]}, "domain's ends"),
        (np.sin, (0, 1), {"partition": [0, 1], "pieces": 4}, "make 1"),
    ],
)
def test_value_errors(f, domain, options, message):
    with pytest.raises(ValueError, match=message):
        pypace.fit(f, domain, **options)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (3, {}, "callable"),
        ("gelu", {"pieces": 2.5}, "integer"),
        ("gelu", {"dtype": "int8"}, "int8"),
    ],
)
def test_type_errors(f, options, message):
    with pytest.raises(TypeError, match=message):
        pypace.fit(f, (0, 1), **options)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, KeyError])
def test_an_interrupt_or_fault_gets_through_and_the_next_fit_is_right(fault):
    calls, settings = iter(range(15)), np.geterr()

    def f(x):
        if next(calls, None) is None:
            raise fault
        return np.sin(x)

    with pytest.raises(fault):
        pypace.fit(f, (0, 3))
    assert np.geterr() == settings
    assert pypace.fit(np.sin, (0, 3)).max_error < 3e-7


@pytest.mark.parametrize(
    ("terminal", "seconds_a_call", "shown"), [(True, 1, True), (True, 0, False), (False, 1, False)]
)
def test_only_a_slow_fit_in_a_terminal_shows_progress(terminal, seconds_a_call, shown, monkeypatch):
    stderr, calls = io.StringIO(), []
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(time, "monotonic", lambda: len(calls) * seconds_a_call)
    pypace.fit(lambda x: calls.append(1) or np.sin(x), (0, 3))
    assert ("placing 16 pieces" in stderr.getvalue()) == shown
    assert stderr.getvalue().endswith(" \r") == shown  # the line is wiped


def test_what_is_no_number_is_named():
    with pytest.raises(TypeError, match=r"f must give numbers, but at x = .* it gave None"):
        pypace.fit(lambda x: None, (0, 1))
    with pytest.raises(TypeError, match="tol is '1e-6'; expected a number"):
        pypace.fit("gelu", tol="1e-6")
