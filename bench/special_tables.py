"""float32 tables that stand in for functions of `torch.special`.

`python -m bench.special_tables` checks their errors on the CPU; `python -m bench functions` times
them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from scipy import special

import pypace
from bench.fitting import print_table

TOLERANCE = 1e-6

FUNCTIONS: dict[str, tuple[Callable[[Any], Any], tuple[float, float]]] = {
    "digamma": (special.digamma, (0.25, 100)),
    "bessel_j0": (special.j0, (0, 50)),
    "i0e": (special.i0e, (0, 100)),
    "ndtri": (special.ndtri, (2**-10, 1 - 2**-10)),
    "airy_ai": (lambda x: special.airy(x)[0], (-10, 10)),
}


def special_tables() -> dict[str, pypace.Table]:
    """By their names in `torch.special`."""
    return {
        name: pypace.fit(f, domain, tol=TOLERANCE, dtype="float32")
        for name, (f, domain) in FUNCTIONS.items()
    }


def rows() -> Iterable[list[object]]:
    for name, table in special_tables().items():
        f, (low, high) = FUNCTIONS[name]
        x = torch.linspace(low, high, 2_000_001)
        true = f(x.double().numpy())
        ours, theirs = (
            np.abs(function(x).numpy() - true).max()
            for function in (table, getattr(torch.special, name))
        )
        domain = f"[{low:g}, {high:g}]"
        yield [name, domain, table.pieces, table.degree, f"{ours:.1e}", f"{theirs:.1e}"]


if __name__ == "__main__":
    print_table("Function | Domain | Pieces | Degree | Table's error | torch.special's", rows())
