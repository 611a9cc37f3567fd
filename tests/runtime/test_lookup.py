"""The piece is exact however the points lie, and however large the table."""

import numpy as np
import pytest

from calls import LARGE, MEDIUM, check
from helpers import SPACINGS, probes, random_table


def numbered(points):
    """Pieces that give their own number, modulo what bfloat16 can tell apart."""
    return (np.arange(len(points) - 1, dtype="float32") % 251)[:, None]


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("pieces", [1, 2, 3, 16, 17, 33, 255, 2048])
def test_at_and_beside_every_point(backend, rng, dtype, spacing, pieces):
    _, points = random_table(rng, pieces, 0, "float64", spacing)
    if pieces % 2 == 0:  # ties, as well as points that fall between x's values
        points = points.astype("float64" if dtype == "float64" else "float32")
    x = probes(rng, points, dtype)
    check(backend, x, numbered(points), points, ["aos", "table"], [None, MEDIUM])


@pytest.mark.parametrize(
    "points",
    [
        [0, 0],
        [1, 1, 1, 1, 1],
        [-np.inf, np.inf],
        [-np.inf, 0, 0, np.inf],
        [-3.4e38, -3.3e38, 0, 3.3e38, 3.4e38],
        [-1.7e308, -1.6e308, -1, 1, 1.6e308, 1.7e308],
        [0, 1e-45, 3e-45, 4e-45, 1],
        [-1, -5e-324, 0, 5e-324, 1e-323, 1],
        [1 + k * 2.0**-23 for k in range(40)],
        [1 + k * 2.0**-52 for k in range(40)],
        [1e6 + k / 8 for k in range(100)],
        [-(2.0**k) for k in range(120, -140, -1)],
        [10.0**k for k in range(-300, 300, 3)],
    ],
    ids=lambda points: f"{len(points)}-from-{points[0]:g}-to-{points[-1]:.17g}",
)
def test_spans_that_are_empty_tiny_or_vast(backend, rng, dtype, points):
    points = np.array(points, "float64")
    x = probes(rng, points, dtype)
    check(backend, x, numbered(points), points, ["aos", "base", "table"], [None, MEDIUM])


@pytest.mark.parametrize(
    ("pieces", "degree"),
    [(64, 15), (256, 7), (257, 15), (700, 5), (2048, 3), (2047, 15), (5000, 9), (70_000, 2)],
)
def test_tables_that_fill_and_outgrow_shared_memory(backend, rng, dtype, pieces, degree):
    coeffs, points = random_table(rng, pieces, degree, "float64" if dtype == "float64" else "f4")
    counts = [None, LARGE if backend.on_gpu else MEDIUM]
    check(backend, probes(rng, points, dtype), coeffs, points, ["soa", "table"], counts)


@pytest.mark.parametrize(("pieces", "degree"), [(2**20, 0), (2**20, 15), (2**16, 255)])
def test_tables_at_the_limits(backend, rng, pieces, degree):
    coeffs = np.resize(random_table(rng, 1009, degree)[0], (pieces, degree + 1))
    points = np.sort(rng.uniform(-1, 1, pieces + 1)).astype("float32")
    x = np.concatenate([points[:100], points[-100:], rng.choice(points, 300)])
    check(backend, x, coeffs, points, ["aos", "table"], [None, MEDIUM])
