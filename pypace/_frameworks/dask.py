"""pypace's operations on Dask arrays: lazy, and block by block wherever the scheduler runs them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
from dask.base import tokenize

from pypace._arrays.numpy import named_dtype
from pypace._frameworks import operators_for
from pypace._runtime.site import host_values
from pypace._runtime.sources import Arrays, Planned, Source
from pypace._spec.shapes import matrix_shape, row_axis

_da: Any = dask.array  # its functions have no annotations


def _snapshot(value: Any, name: str) -> Any:
    """A NumPy copy, since the blocks are computed later and perhaps elsewhere."""
    values, dtype = host_values(value, name)
    return values.astype(named_dtype(dtype))


def pypace_block(holder: Any, *blocks: Any) -> Any:
    """Dask names the tasks after it."""
    return holder.item()(*blocks)


def _map_blocks(function: Callable[..., Any], *arrays: Any) -> Any:
    """A trial on empty blocks gives the result's type, and raises most errors now."""
    meta = function(*(array._meta for array in arrays))
    # In a 0-d array, a table is sent to a worker and prepared there once, not for each block.
    name = f"pypace-table-{tokenize(function)}"
    holder = _da.from_array(np.array(function, object), chunks=(), name=name)
    return _da.map_blocks(pypace_block, holder, *arrays, meta=meta)


def _chunked_like(x: Any, gate: Any) -> Any:
    """Chunks of unknown size are taken to match x's, which each block then checks."""
    gate = _da.asarray(gate)
    if not np.array_equal(gate.shape, x.shape, equal_nan=True):
        raise ValueError(f"gate has shape {gate.shape}; expected x's, {x.shape}")
    known = {axis: chunks for axis, chunks in enumerate(x.chunks) if not math.isnan(x.shape[axis])}
    gate = gate.rechunk(known)
    if gate.numblocks != x.numblocks:
        raise ValueError(
            f"gate has {gate.numblocks} chunks and x {x.numblocks}, of unknown sizes: call "
            "compute_chunk_sizes() on both"
        )
    return gate


def _evaluate_block(source: Source, linear_scan: bool, x: Any, gate: Any = None) -> Any:
    return operators_for(x).evaluate(source, x, gate, None, linear_scan)


def _softmax_block(exp: Planned, reciprocal: Planned, axis: int, x: Any) -> Any:
    return operators_for(x).softmax(exp, reciprocal, x, axis)


def _normalize_block(rsqrt: Planned, vectors: Any, eps: float, centred: bool, x: Any) -> Any:
    weight, bias = (None if v is None else v[: x.shape[-1]] for v in vectors)  # empty in the trial
    return operators_for(x).normalize(rsqrt, x, weight, bias, eps, centred)


def evaluate(source: Source, x: Any, gate: Any, out: Any, linear_scan: bool) -> Any:
    if out is not None:
        raise ValueError(
            "out= cannot be used with a Dask array: pass the result to dask.array.store"
        )
    if isinstance(source, Arrays):
        table = _snapshot(source.coeffs, "coeffs"), _snapshot(source.points, "partition_points")
        source = Arrays(*table, source.aos)
    arrays = [x] if gate is None else [x, _chunked_like(x, gate)]
    return _map_blocks(functools.partial(_evaluate_block, source, linear_scan), *arrays)


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    block = np.ones_like(coeffs._meta, shape=(1, 1))
    dtype = operators_for(block).transpose(block, 0, from_aos).dtype
    return coeffs.astype(dtype).reshape(matrix_shape(coeffs.shape, degree, from_aos)).T


def softmax(exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any:
    x = x.rechunk({row_axis(axis, x.ndim): -1})
    return _map_blocks(functools.partial(_softmax_block, exp, reciprocal, axis), x)


def normalize(rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    x = x.rechunk({row_axis(-1, x.ndim): -1})
    vectors = []
    for name, value in (("weight", weight), ("bias", bias)):
        vector = None if value is None else _snapshot(value, name)
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {vector.shape}; expected {x.shape[-1:]}")
        vectors.append(vector)
    return _map_blocks(functools.partial(_normalize_block, rsqrt, vectors, eps, centred), x)
