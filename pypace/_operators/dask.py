"""pypace's operations on Dask arrays: lazy, and block by block wherever the scheduler runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array

from pypace._arrays.numpy import named_dtype
from pypace._form import matrix_shape, row_axis
from pypace._operators import operators_for
from pypace._site import host_values
from pypace._sources import Arrays, Planned, Source


def _snapshot(value: Any, name: str) -> Any:
    """A NumPy copy, since the blocks are computed later and perhaps elsewhere."""
    values, dtype = host_values(value, name)
    return values.astype(named_dtype(dtype))


def _map_blocks(name: str, function: Callable[..., Any], *arrays: Any) -> Any:
    """A trial on empty blocks gives the result's type, and raises most errors now."""
    meta = function(*(array._meta for array in arrays))
    mapped: Callable[..., Any] = dask.array.map_blocks
    return mapped(function, *arrays, meta=meta, token=f"pypace-{name}")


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
    arrays = [x]
    if gate is not None:
        gate = dask.array.asarray(gate)  # type: ignore[no-untyped-call]
        if gate.chunks != x.chunks:
            if gate.shape != x.shape:
                raise ValueError(f"gate has shape {gate.shape}; expected x's, {x.shape}")
            gate = gate.rechunk(x.chunks)
        arrays.append(gate)
    return _map_blocks("evaluate", functools.partial(_evaluate_block, source, linear_scan), *arrays)


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    return coeffs.reshape(matrix_shape(coeffs.shape, degree, from_aos)).T


def softmax(exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any:
    x = x.rechunk({row_axis(axis, x.ndim): -1})
    return _map_blocks("softmax", functools.partial(_softmax_block, exp, reciprocal, axis), x)


def normalize(rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    x = x.rechunk({row_axis(-1, x.ndim): -1})
    vectors = []
    for name, value in (("weight", weight), ("bias", bias)):
        vector = None if value is None else _snapshot(value, name)
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {vector.shape}; expected {x.shape[-1:]}")
        vectors.append(vector)
    return _map_blocks("norm", functools.partial(_normalize_block, rsqrt, vectors, eps, centred), x)
