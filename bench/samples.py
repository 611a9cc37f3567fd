"""`fit_samples` beside pwlf and SciPy, on one CPU core: `python -m bench.samples`.

pwlf takes over half a minute for each of its rows, which are left out where it is not installed.
"""

import importlib.util
import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy import interpolate

import pypace
from bench.fitting import FUNCTIONS, print_table, timed

NOISY: dict[str, Callable[[Any], Any]] = {
    "sine": np.sin,
    "8 lines": partial(
        np.interp, xp=[0, 1, 2.5, 3, 5, 6.2, 8, 8.5, 10], fp=[0, 2, 1, 3, 0, 1, 0, 2, 1]
    ),
    "step and peak": lambda x: (x > 3) + np.exp(-20 * (x - 7) ** 2),
}


def samples(
    f: Callable[[Any], Any], domain: tuple[float, float], count: int, noise: float
) -> tuple[Any, Any]:
    rng = np.random.default_rng(count)
    x = rng.uniform(*domain, count)
    return x, f(x) + noise * rng.normal(size=count)


def beside_pwlf() -> Iterable[list[object]]:
    import pwlf

    for name, f in NOISY.items():
        x, y = samples(f, (0, 10), 5000, 0.1)
        table, seconds = timed(partial(pypace.fit_samples, x, y, pieces=8, degree=1))
        start = time.process_time()
        (theirs := pwlf.PiecewiseLinFit(x, y, seed=0)).fit(8)
        their_seconds = time.process_time() - start
        squares = (f"{each:.5f}" for each in (theirs.ssr, np.sum((table(x) - y) ** 2)))
        times = f"{their_seconds:.0f} s", f"{seconds:.2f} s", f"{their_seconds / seconds:.0f}"
        yield [name, *squares, *times]


def many_samples() -> Iterable[list[object]]:
    for power in (5, 6, 7):
        x, y = samples(lambda x: np.sin(x * x / 4), (0, 10), 10**power, 0.1)
        fit = partial(pypace.fit_samples, x, y, pieces=32)
        seconds = timed(fit, repeats=1)[1]
        tracemalloc.start()
        fit()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield [f"10^{power}", f"{seconds:.1f} s", f"{peak / 2**20:.0f} MiB"]


def beside_make_splrep() -> Iterable[list[object]]:
    """Both fit cubics with two continuous derivatives. The residual is the one SciPy reaches."""
    for name in ("gelu", "log", "runge", "j0"):
        for noise, residual in ((0, 1e-6), (0.01, 0.0102)):
            x, y = samples(*FUNCTIONS[name], 3000, noise)
            x, y = np.sort(x), y[np.argsort(x)]
            theirs = interpolate.make_splrep(x, y, s=residual**2 * x.size)
            reached = np.sqrt(np.mean((theirs(x) - y) ** 2))
            ours, seconds = timed(partial(pypace.fit_samples, x, y, tol=reached, smooth=2), 1)
            count = np.unique(theirs.t).size - 1
            yield [name, noise, f"{reached:.3g}", count, ours.pieces, f"{seconds:.1f} s"]


def main() -> None:
    header = "Function | Noise | Residual | make_splrep's pieces | Ours | Our time"
    print_table(header, beside_make_splrep())
    print_table("Samples | Time | Peak memory", many_samples())
    if importlib.util.find_spec("pwlf"):
        header = "Samples of | pwlf's sum of squares | Ours | pwlf's time | Ours | Times quicker"
        print_table(header, beside_pwlf())


if __name__ == "__main__":
    main()
