"""Errors and times of fits for the PACE unit, on one CPU core: `python -m bench.hardware_fit`."""

from collections.abc import Iterable
from functools import partial

import numpy as np

import pypace
from bench.fitting import FUNCTIONS, Function, print_table, timed

# The float16 configurations that the unit's authors publish: name, domain, pieces and degree.
CASES: list[tuple[str, Function, tuple[float, float], int, int]] = [
    ("gelu", FUNCTIONS["gelu"][0], (-7, 7), 16, 2),
    ("exp", np.exp, (-3.5, 3.5), 16, 2),
    ("tanh", np.tanh, (-3.5, 3.5), 16, 2),
    ("reciprocal", np.reciprocal, (1, 2), 16, 2),
    ("sqrt", np.sqrt, (1, 4), 16, 2),
    ("rsqrt", lambda x: x**-0.5, (1, 4), 16, 2),
    ("rsqrt", lambda x: x**-0.5, (1, 4), 8, 3),
]


def rows() -> Iterable[list[object]]:
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for name, f, (low, high), pieces, degree in CASES:
        # The unit reduces the range of the cases that start at 1.
        domain = None if low == 1 else (low, high)
        fit = partial(pypace.fit, name, domain, pieces=pieces, degree=degree, dtype="float16")
        table, seconds = timed(partial(fit, arithmetic="pace"), repeats=1)
        x = every[(low <= every) & (every <= high)]
        true = f(x.astype(np.float64))
        errors = (f"{np.abs(y - true).max():.2e}" for y in (table(x), true.astype(np.float16)))
        yield [name, [low, high], f"{pieces}, {degree}", *errors, f"{seconds:.1f} s"]


if __name__ == "__main__":
    print_table("Function | Inputs | P, D | Error | float16's own rounding | Fit time", rows())
