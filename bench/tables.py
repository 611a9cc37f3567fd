"""Random tables to time, and what they should cost."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

import pypace

Array = NDArray[np.floating]

HEADLINE_SHAPES = [(16, 3), (256, 3), (64, 7), (2048, 3), (64, 15)]
SPACINGS = ("even", "uneven", "log", "far", "infinite")
DECADES = (-4, 4)  # Log-spaced points span these powers of ten.


def random_table(
    pieces: int, degree: int, x_dtype: str = "float32", spacing: str = "uneven"
) -> tuple[Array, Array]:
    """(coeffs, points), in the dtype that x is computed in."""
    rng = np.random.default_rng([pieces, degree])
    coeffs = rng.normal(size=(pieces, degree + 1)) * 0.2 ** np.arange(degree, -1, -1.0).clip(0, 50)
    points = np.sort(rng.uniform(-6, 6, pieces + 1))
    if spacing == "even":
        points = np.linspace(-6, 6, pieces + 1)
    elif spacing == "log":
        points = np.logspace(*DECADES, pieces + 1)
    elif spacing in ("far", "infinite"):
        points[[0, -1]] = np.array([-1, 1]) * (1e30 if spacing == "far" else np.inf)
    dtype = "float64" if x_dtype == "float64" else "float32"
    return coeffs.astype(dtype), points.astype(dtype)


def on_device(table: tuple[Array, Array], device: str) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(table[0], device=device), torch.tensor(table[1], device=device)


def ways_to_call(
    table: tuple[Array, Array], device: str
) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    coeffs, points = on_device(table, device)
    pwpa = partial(pypace.pwpa, partition_points=points)
    return {
        "AoS": partial(pwpa, coeffs=coeffs),
        "SoA": partial(pwpa, coeffs=pypace.aos2soa(coeffs), AoS=False),
        "Table": pypace.Table(*table),
    }


def copy_target(dtype: str, pieces: int, degree: int) -> float | None:
    """The most that evaluating 2^28 elements should take on an H100, in device copies."""
    if pieces > 2048 or degree > 15:
        return None
    modest = pieces <= 256 and degree <= 7
    if dtype == "float64":
        return 1.15 if modest else None
    if dtype != "float32":
        return 1.10
    return 1.05 if modest else 1.15 if pieces <= 256 or degree <= 3 else 2.2
