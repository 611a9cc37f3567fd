"""The backward kernels: one for the queries, and after it one for the keys, values and bias.

A row's result is scale * sum(weights * values), where weights = exp(scores - greatest) and
scale = reciprocal(total). A table's exp does not cancel the greatest score, so that has its own
gradient: minus the sum of those of the gaps, shared among ties.
"""

import triton
import triton.language as tl

from pypace.torch._attention.fused.tiles import (
    GREATEST,
    INFINITY,
    OF_GREATEST,
    OF_TOTAL,
    SCALE,
    SCALE_SLOPE,
    View,
    at,
    is_kept,
    load_rows,
    load_tile,
    masked,
    padded,
    query_tile,
    seen_keys,
    store_rows,
)

# One sum over a tile counts its greatest scores in the high bits, and adds their columns below.
_ONE_TIE = tl.constexpr(1 << 16)


@triton.jit(do_not_specialize=["heads", "group", "query_count", "diagonal"])
def for_queries(
    query: View,
    key: View,
    value: View,
    mask: "View | None",
    dropout: "tl.tuple | None",
    statistics: View,
    grad: View,
    row_grads: View,
    result: View,
    grad_query: View,
    key_tiles: "tl.tensor_descriptor | None",
    value_tiles: "tl.tensor_descriptor | None",
    EXP: tl.constexpr,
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
    g = load_rows(grad, batch, head, queries, live, VALUE_WIDTH)
    y = load_rows(result, batch, head, queries, live, VALUE_WIDTH)
    greatest = tl.load(at(statistics, batch, head, queries, GREATEST), live, INFINITY)
    row_scale = tl.load(at(statistics, batch, head, queries, SCALE), live, 0.0) * kept_scale
    of_total = tl.sum(g.to(tl.float32) * y.to(tl.float32), 1, keep_dims=True)
    of_total *= tl.load(at(statistics, batch, head, queries, SCALE_SLOPE), live, 0.0)
    by_all, by_any = seen_keys(first, key_count, diagonal, QUERIES)

    of_q = tl.zeros((QUERIES, padded(WIDTH)), tl.float32)
    of_greatest = tl.zeros((QUERIES, 1), tl.float32)
    ties, place = tl.zeros((QUERIES, 1), tl.int32), tl.zeros((QUERIES, 1), tl.int32)
    for start in range(0, by_any, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = load_tile(key, key_tiles, batch, key_head, start, key_count, KEYS, WIDTH)
        v = load_tile(value, value_tiles, batch, key_head, start, key_count, KEYS, VALUE_WIDTH)
        is_edge = start + KEYS > by_all
        products, of_weights = tl.dot(q, k.T), tl.dot(g, v.T)
        tile = batch, head, queries, keys[None, :], query_count, key_count, diagonal
        scores = masked(products, mask, tile, is_edge, scale, SCALES)
        _, slopes = EXP(scores - greatest, 1.0 if SCALES else scale)
        if dropout is not None:
            of_weights = tl.where(is_kept(dropout, tile), of_weights, 0)
        of_gaps = tl.fma(of_weights, row_scale, of_total) * slopes
        of_q = tl.dot(of_gaps.to(k.dtype), k, of_q)
        of_greatest -= tl.sum(of_gaps, 1, keep_dims=True)
        marks = tl.where(scores == greatest, tl.arange(0, KEYS)[None, :] + _ONE_TIE, 0)
        found = tl.sum(marks, 1, keep_dims=True)
        ties += found // _ONE_TIE
        place = tl.where(found > 0, start + found - _ONE_TIE, place)

    of_greatest /= tl.maximum(ties, 1)
    tl.store(at(row_grads, batch, head, queries, OF_TOTAL), of_total, live)
    tl.store(at(row_grads, batch, head, queries, OF_GREATEST), of_greatest, live)
    if tl.max(ties) > 1:  # Ties are rare, so the tied keys are found again rather than stored.
        for start in tl.range(0, by_any, KEYS, num_stages=1):
            keys = start + tl.arange(0, KEYS)
            k = load_tile(key, key_tiles, batch, key_head, start, key_count, KEYS, WIDTH)
            tile = batch, head, queries, keys[None, :], query_count, key_count, diagonal
            scores = masked(tl.dot(q, k.T), mask, tile, True, scale, SCALES)
            shares = tl.where((scores == greatest) & (ties > 1), of_greatest, 0)
            of_q = tl.dot(shares.to(k.dtype), k, of_q)
    of_q += of_greatest * load_rows(key, batch, key_head, place, ties == 1, WIDTH)
    store_rows(grad_query, batch, head, queries, live, of_q * scale, WIDTH)


@triton.jit(do_not_specialize=["heads", "group", "diagonal"])
def for_keys(
    query: View,
    key: View,
    value: View,
    mask: "View | None",
    dropout: "tl.tuple | None",
    statistics: View,
    grad: View,
    row_grads: View,
    grad_key: View,
    grad_value: View,
    grad_mask: "View | None",
    query_tiles: "tl.tensor_descriptor | None",
    grad_tiles: "tl.tensor_descriptor | None",
    EXP: tl.constexpr,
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
    """Its tiles are transposed: a row is a key."""
    tiles, key_heads = tl.cdiv(key_count, KEYS), heads // group
    pair, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    batch, key_head = pair // key_heads, pair % key_heads
    keys = first + tl.arange(0, KEYS)[:, None]
    is_key = keys < key_count
    k = load_rows(key, batch, key_head, keys, is_key, WIDTH)
    v = load_rows(value, batch, key_head, keys, is_key, VALUE_WIDTH)

    of_k = tl.zeros((KEYS, padded(WIDTH)), tl.float32)
    of_v = tl.zeros((KEYS, padded(VALUE_WIDTH)), tl.float32)
    first_query = tl.maximum(first - diagonal, 0) // QUERIES * QUERIES
    for head in range(key_head * group, (key_head + 1) * group):
        for start in range(first_query, query_count, QUERIES):
            rows = tl.multiple_of(start, QUERIES) + tl.arange(0, QUERIES)
            live, queries = rows < query_count, rows[None, :]
            q = load_tile(query, query_tiles, batch, head, start, query_count, QUERIES, WIDTH)
            g = load_tile(grad, grad_tiles, batch, head, start, query_count, QUERIES, VALUE_WIDTH)
            greatest = tl.load(at(statistics, batch, head, rows, GREATEST), live, 0.0)[None, :]
            row_scale = tl.load(at(statistics, batch, head, rows, SCALE), live, 0.0)[None, :]
            of_total = tl.load(at(row_grads, batch, head, rows, OF_TOTAL), live, 0.0)[None, :]
            of_greatest = tl.load(at(row_grads, batch, head, rows, OF_GREATEST), live, 0.0)[None, :]

            is_edge = first + KEYS > tl.minimum(start + diagonal + 1, key_count)
            products, of_weights = tl.dot(k, q.T), tl.dot(v, g.T)
            tile = batch, head, queries, keys, query_count, key_count, diagonal
            scores = masked(products, mask, tile, is_edge, scale, SCALES)
            weights, slopes = EXP(scores - greatest, 1.0 if SCALES else scale)
            if dropout is not None:
                row_scale = tl.where(is_kept(dropout, tile), row_scale * kept_scale, 0)
            of_v = tl.dot((weights * row_scale).to(g.dtype), g, of_v)
            of_scores = tl.fma(of_weights, row_scale, of_total) * slopes
            of_scores = tl.where(scores == greatest, of_scores + of_greatest, of_scores)
            of_k = tl.dot(of_scores.to(q.dtype), q, of_k)
            if grad_mask is not None:
                places = at(grad_mask, batch, head, queries, keys)
                tl.atomic_add(places, of_scores, is_key & live[None, :], sem="relaxed")
    store_rows(grad_key, batch, key_head, keys, is_key, of_k * scale, WIDTH)
    store_rows(grad_value, batch, key_head, keys, is_key, of_v, VALUE_WIDTH)
