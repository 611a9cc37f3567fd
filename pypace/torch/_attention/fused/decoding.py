"""The forward kernels for a few queries on many keys, where reading the keys is all the work.

A program takes one span of a key head, with all the queries of the heads that share it as its
rows. The first kernel stores the scores, so that the second need not read the keys again.
"""

import triton
import triton.language as tl

from pypace.torch._attention.fused.tiles import (
    INFINITY,
    View,
    for_subtraction,
    load_rows,
    masked,
    padded,
    store_rows,
)

MOST_SPANS = tl.constexpr(64)


def scratch_size(rows: int, spans: int, span: int, value_width: int) -> int:
    """The floats that each key head needs. See `_scratch`."""
    return int(16 + rows * (2 * MOST_SPANS.value + spans * (span + padded(value_width))))


@triton.jit
def _scratch(scratch: View, rows: tl.tensor, spans: tl.tensor, span: tl.tensor) -> tl.tuple:
    """A key head's count of finished spans, and for each row its maxima, sums, scores and parts."""
    finished = scratch.data + tl.program_id(0).to(tl.int64) * scratch.head
    maxima = finished + 16
    scores = maxima + 2 * rows * MOST_SPANS
    return finished, maxima, maxima + rows * MOST_SPANS, scores, scores + rows * spans * span


@triton.jit(do_not_specialize=["key_heads", "group", "query_count", "diagonal"])
def score(
    query: View,
    key: View,
    mask: "View | None",
    scratch: View,
    span: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    diagonal: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    place, spans, row_count = tl.program_id(1), tl.num_programs(1), group * query_count
    finished, maxima, _, stored, _ = _scratch(scratch, row_count, spans, span)
    rows = tl.arange(0, ROWS)[:, None]
    live = rows < row_count
    heads = key_head * group + tl.where(live, rows // query_count, 0)
    queries = tl.where(live, rows % query_count, query_count)
    q = load_rows(query, batch, heads, queries, live, WIDTH)

    greatest = tl.full((ROWS, KEYS), -INFINITY, tl.float32)
    for start in range(place * span, tl.minimum((place + 1) * span, key_count), KEYS):
        keys = tl.multiple_of(start, 16) + tl.arange(0, KEYS)
        k = load_rows(key, batch, key_head, keys[:, None], keys[:, None] < key_count, WIDTH)
        tile = batch, heads, queries, keys[None, :], query_count, key_count, diagonal
        scores = masked(tl.dot(q, k.T), mask, tile, True, scale, True)
        tl.store(stored + rows * spans * span + keys[None, :], scores, live)
        greatest = tl.maximum(greatest, scores)
    tl.store(maxima + rows * MOST_SPANS + place, tl.max(greatest, 1, keep_dims=True), live)
    tl.store(finished, 0.0)


@triton.jit(do_not_specialize=["key_heads", "group", "query_count", "key_count"])
def weigh(
    value: View,
    result: View,
    scratch: View,
    span: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    EXP: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    place, spans, row_count = tl.program_id(1), tl.num_programs(1), group * query_count
    finished, maxima, totals, stored, parts = _scratch(scratch, row_count, spans, span)
    rows, places = tl.arange(0, ROWS)[:, None], tl.arange(0, MOST_SPANS)[None, :]
    live = rows < row_count
    each = tl.load(maxima + rows * MOST_SPANS + places, live & (places < spans), -INFINITY)
    greatest = for_subtraction(tl.max(each, 1, keep_dims=True))

    PADDED: tl.constexpr = padded(VALUE_WIDTH)
    total, weighted = tl.zeros((ROWS, KEYS), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(place * span, tl.minimum((place + 1) * span, key_count), KEYS):
        keys = tl.multiple_of(start, 16) + tl.arange(0, KEYS)
        v = load_rows(value, batch, key_head, keys[:, None], keys[:, None] < key_count, VALUE_WIDTH)
        scores = tl.load(stored + rows * spans * span + keys[None, :], live, 0.0)
        weights, _ = EXP(scores - greatest, 1.0)
        total += weights
        weighted = tl.dot(weights.to(v.dtype), v, weighted)
    columns = tl.arange(0, PADDED)[None, :]
    tl.store(totals + rows * MOST_SPANS + place, tl.sum(total, 1, keep_dims=True), live)
    tl.store(parts + (place * row_count + rows) * PADDED + columns, weighted, live)

    # The last program to finish adds the parts up, always in the same order.
    tl.debug_barrier()
    if tl.atomic_add(finished, 1.0) == spans - 1:
        ROWS_AT_ONCE: tl.constexpr = 4
        SPANS_AT_ONCE: tl.constexpr = 2048 // PADDED if PADDED >= 32 else MOST_SPANS
        for first_row in range(0, row_count, ROWS_AT_ONCE):
            some = first_row + tl.arange(0, ROWS_AT_ONCE)[:, None]
            is_row = some < row_count
            sums = tl.load(
                totals + some * MOST_SPANS + places,
                is_row & (places < spans),
                0.0,
                cache_modifier=".cg",
            )
            row_total = tl.sum(sums, 1, keep_dims=True)
            row_scale, _slope = RECIPROCAL(row_total)
            added = tl.zeros((SPANS_AT_ONCE, ROWS_AT_ONCE, PADDED), tl.float32)
            for first_span in range(0, spans, SPANS_AT_ONCE):
                those = first_span + tl.arange(0, SPANS_AT_ONCE)[:, None, None]
                part = parts + (those * row_count + some[None]) * PADDED + columns[None]
                added += tl.load(part, is_row[None] & (those < spans), 0.0, cache_modifier=".cg")
            whole = tl.sum(added, 0) * tl.where(row_total == 0, 0, row_scale)
            heads = key_head * group + some // query_count
            store_rows(result, batch, heads, some % query_count, is_row, whole, VALUE_WIDTH)
