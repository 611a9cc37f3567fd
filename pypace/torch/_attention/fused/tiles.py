"""What the kernels share: addressing a tile, and its scores.

A tile of scores is given as (batch, head, queries, keys, query count, key count, diagonal). Its
indices are arrays that broadcast against each other, so one function serves a transposed tile too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))

# The columns of the numbers that are kept for each row of scores.
GREATEST, SCALE, SCALE_SLOPE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""From the forward pass: the maximum, the reciprocal of the sum, and its slope over itself."""
OF_TOTAL, OF_GREATEST = tl.constexpr(0), tl.constexpr(1)
"""From the backward pass: the gradient of the sum, and each maximum's share of its gradient."""


class View(NamedTuple):
    """A 4-d tensor as a kernel takes it: its memory, and the stride of each dimension."""

    data: Any
    batch: Any
    head: Any
    row: Any
    column: Any


@triton.jit
def at(
    view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    start = view.data + tl.cast(batch, tl.int64) * view.batch + tl.cast(head, tl.int64) * view.head
    return start + tl.cast(row, tl.int64) * view.row + tl.cast(column, tl.int64) * view.column


@triton.constexpr_function
def padded(width: int) -> int:
    """The width of the tile that holds a head."""
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def load_rows(
    view: View,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile of the rows, which come as a column. What is not live, or past the width, is 0."""
    columns = tl.arange(0, padded(WIDTH))[None, :]
    if padded(WIDTH) != WIDTH:
        live = live & (columns < WIDTH)
    return tl.load(at(view, batch, head, rows, columns), live, 0.0)


@triton.jit
def load_tile(
    view: View,
    descriptor: "tl.tensor_descriptor | None",
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Consecutive rows out of `count`. With a descriptor, Hopper's copy engine fetches them."""
    if descriptor is None:
        rows = first + tl.arange(0, ROWS)[:, None]
        tile = load_rows(view, batch, head, rows, rows < count, WIDTH)
    else:
        tile = descriptor.load([batch, head, first, 0]).reshape(ROWS, padded(WIDTH))
    return tile


@triton.jit
def store_rows(
    view: View,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded(WIDTH))[None, :]
    tl.store(at(view, batch, head, rows, columns), tile, live & (columns < WIDTH))


@triton.jit
def masked(
    products: tl.tensor,
    mask: "View | None",
    tile: tl.tuple,
    is_edge: tl.tensor,
    scale: tl.tensor,
    SCALES: tl.constexpr,
) -> tl.tensor:
    """A tile's scores, -inf where a key is hidden. Without SCALES, they are yet to be scaled.

    Only a tile that `is_edge` reaches past the diagonal or the last key.
    """
    batch, head, queries, keys, query_count, key_count, diagonal = tile
    scores = products * scale if SCALES else products
    if mask is not None:
        live = (queries < query_count) & (keys < key_count)
        given = tl.load(at(mask, batch, head, queries, keys), live, 0)
        if mask.data.dtype.element_ty.is_floating():
            scores += given.to(tl.float32)
        else:
            scores = tl.where(given != 0, scores, -INFINITY)
    if is_edge:
        scores = tl.where(keys <= tl.minimum(queries + diagonal, key_count - 1), scores, -INFINITY)
    return scores


@triton.jit
def seen_keys(
    first_query: tl.tensor, key_count: tl.tensor, diagonal: tl.tensor, QUERIES: tl.constexpr
) -> tl.tuple:
    """How many keys all of a tile's queries see, and how many any of them sees."""
    by_first = first_query + diagonal + 1
    return tl.minimum(by_first, key_count), tl.minimum(by_first + QUERIES - 1, key_count)


@triton.jit
def query_tile(heads: tl.tensor, query_count: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """This program's batch, head and first query. Late queries see most keys, so they go first."""
    tiles = tl.cdiv(query_count, QUERIES)
    pair = tl.program_id(0) // tiles
    return pair // heads, pair % heads, (tiles - 1 - tl.program_id(0) % tiles) * QUERIES


@triton.jit
def is_kept(dropout: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """Which of a tile's weights dropout keeps."""
    batch, head, queries, keys, query_count, key_count, _ = tile
    query_seeds, batch_stride, head_stride, key_seeds, least_kept = dropout
    query_seeds += batch.to(tl.int64) * batch_stride + tl.cast(head, tl.int64) * head_stride
    query_seed = tl.load(query_seeds + queries, queries < query_count, 0)
    return query_seed * tl.load(key_seeds + keys, keys < key_count, 0) >= least_kept


@triton.jit
def for_subtraction(greatest: tl.tensor) -> tl.tensor:
    """A row that sees no key gets +inf as its maximum, so that its weights are 0 and not NaN."""
    return tl.where(greatest == -INFINITY, INFINITY, greatest)
