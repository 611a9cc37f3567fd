"""What a run is asked to cover."""

import dataclasses
from collections.abc import Sequence

PEERS = ("base", "eager", "compile", "triton", "cupyx", "jax", "scipy", "numba", "treeweave")

Shape = tuple[int, int]
"""The number of pieces and the degree."""


@dataclasses.dataclass(frozen=True)
class Options:
    peers: Sequence[str]
    shapes: Sequence[Shape] | None
    dtypes: Sequence[str] | None
    match: str
    repeats: int
    dry_run: bool
