"""pypace's operations on Dask arrays: lazy, and block by block wherever the scheduler runs them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
from dask.base import tokenize

from pypace._arrays.numpy import named_dtype
from pypace._frameworks import route_for
from pypace._ops import Operation, Options
from pypace._ops.operation import VECTORS
from pypace._runtime.frame import host_values
from pypace._runtime.sources import Source, with_numbers
from pypace._spec.shapes import TABLE_ARRAYS, matrix_shape, row_axis

_da: Any = dask.array  # Its functions have no annotations.


def _snapshot(value: Any, name: str) -> Any:
    """A NumPy copy, since the blocks are computed later and perhaps elsewhere."""
    if value is None:
        return None
    values, dtype = host_values(value, name)
    return values.astype(named_dtype(dtype))


def _chunked_like(x: Any, array: Any, name: str) -> Any:
    """Chunks of unknown size are taken to match x's, which each block then checks."""
    array = _da.asarray(array)
    if not np.array_equal(array.shape, x.shape, equal_nan=True):
        raise ValueError(f"{name} has shape {array.shape}; expected x's, {x.shape}")
    known = {axis: chunks for axis, chunks in enumerate(x.chunks) if not math.isnan(x.shape[axis])}
    array = array.rechunk(known)
    if array.numblocks != x.numblocks:
        raise ValueError(
            f"{name} has {array.numblocks} chunks and x {x.numblocks}, of unknown sizes: call "
            "compute_chunk_sizes() on both"
        )
    return array


def _run_block(
    operation: Operation, tables: Any, vectors: dict[str, Any], options: Options, *blocks: Any
) -> Any:
    """`blocks` are the first inputs, which are like x."""
    given = dict(zip(operation.inputs, blocks, strict=False)) | vectors
    return route_for(blocks[0]).run(
        operation, tables, list(map(given.get, operation.inputs)), options
    )


def pypace_block(holder: Any, *blocks: Any) -> Any:
    """One task. Dask names the tasks after this function."""
    return holder.item()(*blocks)


def run(
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any = None,
) -> Any:
    if out is not None:
        raise ValueError(
            "out= cannot be used with a Dask array: pass the result to dask.array.store"
        )
    x = arrays[0]
    if operation.has_axis:
        x = x.rechunk({row_axis(options.axis, x.ndim): -1})
    given = [(n, a) for n, a in zip(operation.inputs, arrays, strict=True) if a is not None][1:]
    vectors = {name: _snapshot(array, name) for name, array in given if name in VECTORS}
    chunked = [x, *(_chunked_like(x, array, name) for name, array in given if name not in VECTORS)]
    tables = with_numbers(tables, list(map(_snapshot, tables[0].arrays, TABLE_ARRAYS)))
    function = functools.partial(_run_block, operation, tables, vectors, options)
    # A trial on empty blocks gives the result's type, and raises most errors now.
    trial = [array._meta for array in chunked]
    if operation.has_axis:
        # An x of one dimension has no other axis to be empty along, but is then one row.
        shape = [size if axis == options.axis % x.ndim else 0 for axis, size in enumerate(x.shape)]
        trial = [np.zeros_like(empty, shape=shape) for empty in trial]
    meta = function(*trial)
    more = (
        {"new_axis": x.ndim, "chunks": (*x.chunks, meta.shape[-1:])} if operation.has_values else {}
    )
    # In a 0-d array, a table is sent to a worker and prepared there once, not for each block.
    name = f"pypace-table-{tokenize(function)}"
    holder = _da.from_array(np.array(function, object), chunks=(), name=name)
    return _da.map_blocks(pypace_block, holder, *chunked, meta=meta, **more)


def cast(array: Any, dtype: str) -> Any:
    return array.astype(dtype)


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    block = np.ones_like(coeffs._meta, shape=(1, 1))
    dtype = route_for(block).transpose(block, 0, from_aos).dtype
    return coeffs.astype(dtype).reshape(matrix_shape(coeffs.shape, degree, from_aos)).T
