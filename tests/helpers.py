"""Test data, comparison to the bit, and child processes."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import oracle

ROOT = Path(__file__).resolve().parents[1]


def _with_outer(points, first, last):
    return np.concatenate([[first], points[1:-1], [last]])


def _uneven(rng, count):
    return np.sort(rng.uniform(-4, 4, count))


def _signed_decades(rng, count):
    return np.sort(rng.choice([-1, 1], count) * 10 ** rng.uniform(-9, 0.6, count))


# Ways to place `count` partition points, each hard for some kind of lookup.
SPACINGS = {
    "even": lambda rng, count: np.linspace(-5, 5, count),
    "uneven": _uneven,
    "clustered": lambda rng, count: np.sort(
        np.where(rng.random(count) < 0.9, rng.normal(1, 1e-5, count), rng.uniform(-4, 4, count))
    ),
    "repeated": lambda rng, count: np.sort(rng.choice(_uneven(rng, count // 3 + 1), count)),
    "log": lambda rng, count: np.geomspace(1e-12, 4, count),
    "signed-log": _signed_decades,
    "far-outer": lambda rng, count: _with_outer(_uneven(rng, count), -3e4, 6e4),
    "far-interior": lambda rng, count: np.sort(
        np.concatenate([_uneven(rng, count)[4:], [-6e4, -3e4, 3e4, 6e4][:count]])
    ),
    "infinite": lambda rng, count: _with_outer(_uneven(rng, count), -np.inf, np.inf),
}


def random_table(rng, pieces, degree, dtype="float32", spacing="uneven", points_dtype=None):
    """(coeffs, points). Neighbouring pieces are unrelated, so a wrong piece shows."""
    scale = 0.5 ** np.minimum(np.arange(degree + 1)[::-1], 12)
    coeffs = oracle.round_to(rng.normal(size=(pieces, degree + 1)) * scale, dtype)
    return coeffs, oracle.round_to(SPACINGS[spacing](rng, pieces + 1), points_dtype or dtype)


def random_values(rng, shape, dtype="float32"):
    return oracle.round_to(rng.normal(0, 2, shape), dtype)


def neighbours(values, dtype):
    """The values rounded to `dtype`, and the floats on either side of each."""
    bits = oracle.round_to(values, dtype).view(f"u{np.dtype(dtype).itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype)


def special_values(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 1, info.max, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)


def probes(rng, points, dtype="float32", count=500):
    """Inputs at and next to the points (2,500 of them at most), special values and random ones."""
    if len(points) > 2500:
        points = np.concatenate([points[:4], rng.choice(points, 2492), points[-4:]])
    parts = neighbours(points, dtype), special_values(dtype), random_values(rng, count, dtype)
    return np.concatenate(parts)[rng.permutation(sum(map(len, parts)))]


def every_value(dtype):
    """All 65,536 values of a 16-bit dtype."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def assert_same_bits(actual, expected, x=None):
    """Equal in dtype, shape and value, NaN payloads and the sign of zero aside."""
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    unsigned = f"u{actual.dtype.itemsize}"
    suspects = np.flatnonzero(actual.view(unsigned) != expected.view(unsigned))
    got, wanted = (oracle.wide(array.reshape(-1)[suspects]) for array in (actual, expected))
    wrong = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    if wrong.any():
        where = suspects[wrong][:5]
        inputs = "" if x is None else f" for x = {oracle.wide(np.ravel(x)[where]).tolist()}"
        raise AssertionError(
            f"{wrong.sum()} of {actual.size} differ, first at {where.tolist()}{inputs}: "
            f"got {got[wrong][:5].tolist()}, expected {wanted[wrong][:5].tolist()}"
        )


def run(command, *, env=None, cwd=None, timeout=300):
    """Runs a program, which must succeed, and returns what it printed."""
    result = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def run_python(*arguments, env=None, **options):
    """Runs Python on the pypace under test, be it the checkout's or an installed one."""
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if Path(importlib.util.find_spec("pypace").origin).parents[1] == ROOT:
        path.insert(0, str(ROOT))
    env = {"PYTHONPATH": os.pathsep.join(filter(None, path)), **(env or {})}
    return run([sys.executable, *arguments], env=env, **options)


def compile_against_libpace(source, folder, language="c99", extra=()):
    """Builds a program in `folder`, with no warning allowed, and returns its path."""
    import pypace

    compiler = ["c++", "-x", "c++"] if "++" in language else ["cc"]
    warnings = ["-pedantic-errors", "-Wall", "-Wextra", "-Werror"]
    program, library_dir = folder / source.stem, pypace.get_library_dir()
    paths = [f"-I{pypace.get_include()}", f"-L{library_dir}", f"-Wl,-rpath,{library_dir}"]
    run([*compiler, f"-std={language}", *warnings, source, "-o", program, *paths, "-lpace", *extra])
    return program
