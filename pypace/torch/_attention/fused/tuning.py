"""The shapes of the launches, as measured on an H100."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from pypace.torch._attention.fused.decoding import MOST_SPANS
from pypace.torch._attention.fused.tiles import padded

FEWEST_SCORES_FOR_DESCRIPTORS = 1 << 25
"""With fewer, making the descriptors takes the host longer than they save."""

FEWEST_KEYS_TO_SPLIT = 1024
_FEWEST_SCORES_TO_SPLIT = 1 << 19


class Gpu(NamedTuple):
    is_hopper: bool
    multiprocessors: int


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, Any]:
        # A score must be rounded alike in every kernel, or it would not equal its row's maximum.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}


# By kernel, and then by the widest head that each serves. An exp that shuffles waits more, which
# smaller tiles make up for with a third block on each multiprocessor.
_ON_HOPPER = {
    "attend": {128: Tiling(64, 64, 4, 3), 256: Tiling(128, 32, 8, 3)},
    "attend_with_shuffles": {
        64: Tiling(64, 64, 4, 3),
        128: Tiling(64, 32, 4, 3),
        256: Tiling(128, 32, 8, 3),
    },
    "for_queries": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)},
    "for_keys": {64: Tiling(64, 64, 4, 2), 128: Tiling(32, 64, 4, 3), 256: Tiling(32, 64, 8, 2)},
}
# These fit the 99 KiB of shared memory that every GPU since Ampere has.
_ELSEWHERE = {
    "attend": {128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)},
    "for_queries": {128: Tiling(64, 32, 4, 2), 256: Tiling(32, 32, 4, 1)},
    "for_keys": {128: Tiling(32, 64, 4, 2), 256: Tiling(32, 32, 4, 1)},
}


@functools.cache
def tiling_of(kernel: str, width: int, is_hopper: bool) -> Tiling:
    choices = (_ON_HOPPER if is_hopper else _ELSEWHERE)[kernel]
    return next(tiling for widest, tiling in choices.items() if width <= widest)


def is_decoding(queries: int, group: int, keys: int, scores: int) -> bool:
    """Whether a key head's queries fit one tile, and splitting the keys pays for a launch."""
    is_long = keys >= FEWEST_KEYS_TO_SPLIT or scores >= queries * _FEWEST_SCORES_TO_SPLIT
    return is_long and queries <= 16 and group * queries <= 64


def for_decoding(gpu: Gpu, key_heads: int, rows: int, keys: int, width: int) -> tuple[Tiling, int]:
    """The tiling, and how many keys a program takes. `key_heads` counts the whole batch's."""
    tile = min((1 << 14 if gpu.is_hopper else 1 << 13) // padded(width), 128 if rows <= 32 else 64)
    spans = min(max(2 * gpu.multiprocessors // key_heads, 1), MOST_SPANS.value)
    return Tiling(padded(rows), tile, 4, 3), -(-keys // (spans * tile)) * tile
