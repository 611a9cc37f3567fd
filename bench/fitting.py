"""How good and how quick `fit` is, on one CPU core: `python -m bench.fitting`."""

import ctypes
import importlib.util
import itertools
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy import integrate, interpolate, special

import pypace
from pypace.fitting.partition.dynamic import cell_factors, cheapest_cuts, run_costs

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


def fermi_dirac(level: float) -> float:
    return float(integrate.quad(lambda t: math.sqrt(t) * special.expit(level - t), 0, np.inf)[0])


def counting(f: Function) -> tuple[Function, list[int]]:
    """f, and a list that gets the number of points in each call to it."""
    sizes: list[int] = []

    def counted(x: Any) -> Any:
        sizes.append(np.size(x))
        return f(x)

    return counted, sizes


def calls() -> Iterable[list[object]]:
    """The error is that against f at 2,001 even points."""
    cases: list[tuple[str, Function, tuple[float, float], float, int | None]] = [
        ("sin", np.sin, (0, 3), 1e-8, None),
        ("sin", np.sin, (0, 3), 1e-8, 500),
        ("Fermi-Dirac integral", fermi_dirac, (-10, 20), 1e-6, 500),
    ]
    for name, f, domain, tol, max_calls in cases:
        counted, ours = counting(f)
        table, seconds = timed(
            partial(pypace.fit, counted, domain, tol=tol, max_calls=max_calls), 1
        )
        x = np.linspace(*domain, 2001)
        error = np.abs(table(x) - [f(point) for point in x]).max()
        counted, theirs = counting(lambda x, f=f: float(f(x[0])))  # type: ignore[misc]
        if importlib.util.find_spec("treeweave"):
            import treeweave

            treeweave.fit(counted, *domain, tol, tol_kind="absolute_max")
        row = [name, list(domain), tol, max_calls or "", f"{sum(ours):,}", f"{error:.1e}"]
        yield [*row, f"{seconds * 1e3:.0f} ms", sum(theirs) or ""]


def even_spline_pieces(f: Function, domain: tuple[float, float], tol: float) -> int:
    """The fewest pieces with which an even `CubicSpline` meets the tolerance, by bisection."""
    failed, met = 2, 1 << 19
    while met - failed > 1 + met // 500:
        knots = np.linspace(*domain, (failed + met) // 2 + 1)
        x = np.linspace(knots[:-1], knots[1:], 11).ravel()
        if np.abs(interpolate.CubicSpline(knots, f(knots))(x) - f(x)).max() <= tol:
            met = knots.size - 1
        else:
            failed = knots.size - 1
    return met


def smooth_tables() -> Iterable[list[object]]:
    for name, tol in itertools.product(("gelu", "log", "runge"), (1e-4, 1e-6)):
        f, domain = FUNCTIONS[name]
        table, seconds = timed(partial(pypace.fit, f, domain, tol=tol, degree=3, smooth=2), 1)
        even = even_spline_pieces(f, domain, tol)
        yield [name, tol, even, table.pieces, f"{table.pieces / even:.2g}", f"{seconds:.1f} s"]


def weighted_tables() -> Iterable[list[object]]:
    """A spiky histogram as the weight, beside dynamic programming over 1,000 cells."""
    rng, (f, domain) = np.random.default_rng(0), FUNCTIONS["gelu"]
    inputs, sizes = rng.standard_t(3, 20_000) - 0.5, rng.lognormal(0, 2, 20_000)
    heights, edges = np.histogram(inputs, 2000, domain, weights=sizes)

    def weight(x: Any) -> Any:
        return heights[np.searchsorted(edges[1:-1], x)] + 1e-5 * heights.mean()

    x, starts = np.linspace(*domain, 400_001)[1::2], np.arange(1001) * 200
    for pieces, degree in ((4, 1), (8, 1), (8, 2), (16, 3)):
        fit = partial(
            pypace.fit, f, domain, pieces=pieces, degree=degree, error="l2", dtype="float64"
        )
        table, seconds = timed(partial(fit, weight=weight))
        ours, plain = (np.sum(weight(x) * (t(x) - f(x)) ** 2) for t in (table, fit()))
        costs = run_costs(cell_factors(x, f(x), weight(x), starts, degree), x[starts[:-1]], 600)
        cuts = cheapest_cuts(costs, pieces)
        ratio = ours / costs[cuts[:-1], np.diff(cuts) - 1].sum()
        yield [pieces, degree, f"{ratio:.3f}", f"{plain / ours:.0f}", f"{seconds:.2f} s"]


def kinks() -> Iterable[list[object]]:
    """Lines through a random walk, to 1e-4."""
    for count in (1000, 3000, 10_000):
        walk = np.cumsum(np.random.default_rng(0).normal(size=count)) / 100
        f = partial(np.interp, xp=np.linspace(0, 10, count), fp=walk)
        table, seconds = timed(partial(pypace.fit, f, (0, 10), tol=1e-4, degree=1), 1)
        yield [count, table.pieces, f"{seconds:.1f} s"]


def main() -> None:
    header = "Function | Domain | Above the optimum, at most | Times better than even least squares"
    print_table(header, optimality())
    print_table("Function | Domain | 16 cubics | 256 | 1024 | 4096 | tol=1e-10", times())
    print_table("Kinks | Pieces | Time", kinks())
    header = (
        "Pieces | Degree | Squared error over the programme's | Times better than unweighted | Time"
    )
    print_table(header, weighted_tables())
    print_table("Function | tol | Even CubicSpline's pieces | Ours | Ratio | Time", smooth_tables())
    print_table(
        "Function | Domain | tol | max_calls | Calls | Error | Time | treeweave's calls", calls()
    )
    if importlib.util.find_spec("treeweave"):
        print_table("Function | Error | treeweave's pieces | Ours | Ratio", beside_treeweave())


if __name__ == "__main__":
    main()
