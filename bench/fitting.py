"""How good and how quick `fit` is, on one CPU core: `python -m bench.fitting`."""

import ctypes
import importlib.util
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

import pypace

Function = Callable[[Any], Any]

FUNCTIONS: dict[str, tuple[Function, tuple[float, float]]] = {
    "gelu": (lambda x: x * special.ndtr(x), (-8, 8)),
    "tanh": (np.tanh, (-8, 8)),
    "exp": (np.exp, (-16, 0)),
    "silu": (lambda x: x * special.expit(x), (-10, 10)),
    "log": (np.log, (1e-3, 10)),
    "runge": (lambda x: 1 / (1 + 25 * x * x), (-1, 1)),
    "j0": (special.j0, (0, 100)),
}


def print_table(header: str, rows: Iterable[Iterable[object]]) -> None:
    """As Markdown. `header` separates its columns with " | "."""
    print(f"\n| {header} |\n|{'---|' * (header.count(' | ') + 1)}")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def timed(make: Callable[[], pypace.Table], repeats: int = 3) -> tuple[pypace.Table, float]:
    """The table, and the least CPU time that it took, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        table = make()
        times.append(time.process_time() - start)
    return table, min(times)


def optimality() -> Iterable[list[object]]:
    """No partition beats the least error among an optimal fit's pieces, so that is the bound."""
    for name in list(FUNCTIONS)[:-1]:
        f, domain = FUNCTIONS[name]
        gaps, gains = [], []
        for pieces, degree in itertools.product((8, 16, 64), (1, 2, 3)):
            fit = partial(pypace.fit, f, domain, pieces=pieces, degree=degree, dtype="float64")
            table, even = fit(), fit(partition="uniform", error="l2")
            points = table.partition_points
            x = np.linspace(points[:-1], np.nextafter(points[1:], -np.inf), 2001)
            errors = np.abs(table(x) - f(x)).max(axis=0)
            gaps.append(errors.max() / errors.min() - 1)
            gains.append(even.max_error / errors.max())
        yield [name, list(domain), f"{max(gaps):.2%}", f"{min(gains):.0f} to {max(gains):.0f}"]


def times() -> Iterable[list[object]]:
    for name in ("gelu", "j0"):
        f, domain = FUNCTIONS[name]
        fits = [
            partial(pypace.fit, f, domain, pieces=pieces, degree=3, dtype="float64")
            for pieces in (16, 256, 1024, 4096)
        ]
        fits.append(partial(pypace.fit, f, domain, tol=1e-10))
        yield [name, list(domain), *(f"{timed(fit)[1] * 1e3:.0f} ms" for fit in fits)]


def count_leaves(tree: Any) -> int:
    """treeweave tells it only by printing from C++."""
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as capture:
        os.dup2(capture.fileno(), 1)
        tree.print_stats()
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
        capture.seek(0)
        return int(re.findall(r"(\d+) are leaves", capture.read())[0])


def beside_treeweave() -> Iterable[list[object]]:
    """treeweave's degree is fixed at 6. Our tolerance is the error that it really reaches."""
    import treeweave

    for name, (f, (low, high)) in FUNCTIONS.items():
        theirs = treeweave.fit(
            lambda x, f=f: float(f(x[0])), low, high, 1e-10, tol_kind="absolute_max"
        )
        x = np.linspace(low, high, 200_001)[:-1]
        reached = float(np.abs(theirs(x) - f(x)).max())
        ours = pypace.fit(f, (low, high), tol=reached, degree=6)
        count = count_leaves(theirs)
        yield [name, f"{reached:.1e}", count, ours.pieces, f"{ours.pieces / count:.2f}"]


def main() -> None:
    header = "Function | Domain | Above the optimum, at most | Times better than even least squares"
    print_table(header, optimality())
    print_table("Function | Domain | 16 cubics | 256 | 1024 | 4096 | tol=1e-10", times())
    if importlib.util.find_spec("treeweave"):
        print_table("Function | Error | treeweave's pieces | Ours | Ratio", beside_treeweave())


if __name__ == "__main__":
    main()
