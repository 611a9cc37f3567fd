"""The forward kernel. A program takes a tile of one head's queries through all their keys."""

import triton
import triton.language as tl

from pypace.torch._attention.fused.tiles import (
    GREATEST,
    INFINITY,
    SCALE,
    SCALE_SLOPE,
    View,
    at,
    for_subtraction,
    is_kept,
    load_rows,
    load_tile,
    masked,
    padded,
    query_tile,
    seen_keys,
    store_rows,
)


@triton.jit(do_not_specialize=["heads", "group", "query_count", "diagonal"])
def attend(
    query: View,
    key: View,
    value: View,
    mask: "View | None",
    dropout: "tl.tuple | None",
    result: View,
    statistics: "View | None",
    key_tiles: "tl.tensor_descriptor | None",
    value_tiles: "tl.tensor_descriptor | None",
    EXP: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    heads: tl.tensor,
    group: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    diagonal: tl.tensor,
    scale: tl.tensor,
    kept_scale: tl.tensor,
    SCALES: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, head, first = query_tile(heads, query_count, QUERIES)
    key_head = head // group
    queries = first + tl.arange(0, QUERIES)[:, None]
    live = queries < query_count
    q = load_rows(query, batch, head, queries, live, WIDTH)
    by_all, by_any = seen_keys(first, key_count, diagonal, QUERIES)

    greatest = tl.full((QUERIES, 1), -INFINITY, tl.float32)
    for start in range(0, by_any, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = load_tile(key, key_tiles, batch, key_head, start, key_count, KEYS, WIDTH)
        is_edge = start + KEYS > by_all
        tile = batch, head, queries, keys[None, :], query_count, key_count, diagonal
        scores = masked(tl.dot(q, k.T), mask, tile, is_edge, scale, SCALES)
        greatest = tl.maximum(greatest, tl.max(scores, 1, keep_dims=True))
    greatest = for_subtraction(greatest)

    total = tl.zeros((QUERIES, 1), tl.float32)
    weighted = tl.zeros((QUERIES, padded(VALUE_WIDTH)), tl.float32)
    for start in range(0, by_any, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = load_tile(key, key_tiles, batch, key_head, start, key_count, KEYS, WIDTH)
        v = load_tile(value, value_tiles, batch, key_head, start, key_count, KEYS, VALUE_WIDTH)
        is_edge = start + KEYS > by_all
        tile = batch, head, queries, keys[None, :], query_count, key_count, diagonal
        scores = masked(tl.dot(q, k.T), mask, tile, is_edge, scale, SCALES)
        weights, _ = EXP(scores - greatest, 1.0 if SCALES else scale)
        total += tl.sum(weights, 1, keep_dims=True)
        if dropout is not None:
            weights = tl.where(is_kept(dropout, tile), weights, 0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted)

    row_scale, slope = RECIPROCAL(total)
    row_scale = tl.where(total == 0, 0, row_scale)
    store_rows(result, batch, head, queries, live, weighted * (row_scale * kept_scale), VALUE_WIDTH)
    if statistics is not None:
        relative_slope = tl.where(row_scale == 0, 0, slope / row_scale)
        tl.store(at(statistics, batch, head, queries, GREATEST), greatest, live)
        tl.store(at(statistics, batch, head, queries, SCALE), row_scale, live)
        tl.store(at(statistics, batch, head, queries, SCALE_SLOPE), relative_slope, live)
