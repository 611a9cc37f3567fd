"""Calls on a table with columns. The routes see one flat axis of them, and users any shape."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from pypace._frameworks import on_stream, route_for
from pypace._ops import CHANNELS, VALUES, Options
from pypace._runtime.sources import Source


def attribute(array: Any, name: str, default: Any = None) -> Any:
    """As `getattr` with a default, which PyTorch 2.4 cannot compile for a tensor."""
    if isinstance(array, (list, tuple)):
        return default
    try:
        return getattr(array, name)
    except AttributeError:
        return default


def shape_of(array: Any) -> tuple[int, ...]:
    """The shape of an array or nested list. A bare DLPack producer does not tell, and gives ()."""
    if isinstance(array, (list, tuple)):
        return (len(array), *shape_of(array[0])) if array else ()
    return tuple(attribute(array, "shape", ()))


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(array, (list, tuple)):
        return np.reshape(array, shape)
    if attribute(array, "reshape") is not None:
        return array.reshape(shape)
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().reshape(array, shape)
    raise TypeError(f"a {type(array).__name__} cannot hold values of several dimensions")


def evaluate_columns(
    source: Source,
    value_shape: tuple[int, ...],
    x: Any,
    axis: Any,
    gate: Any,
    out: Any,
    stream: Any,
) -> Any:
    """A column for each index along `axis`, or else every column at each x."""
    run = route_for(x, gate, *source.arrays).run
    with on_stream(stream, x):
        if axis is not None:
            if len(value_shape) != 1:
                raise ValueError(
                    f"the table's values have shape {value_shape}; with axis=, expected "
                    f"(x.shape[{axis}],), and x has shape {shape_of(x)}"
                )
            options = Options(axis=operator.index(axis))
            return run(CHANNELS.evaluate, (source,), (x, gate), options, out)
        if gate is None and len(value_shape) == 1:
            return run(VALUES.evaluate, (source,), (x, None), Options(), out)
        # The rest is rare enough to take a second pass.
        y = run(VALUES.evaluate, (source,), (x, None), Options())
        if len(value_shape) > 1:
            y = reshaped(y, (*y.shape[:-1], *value_shape))
        for name, array in (("gate", gate), ("out", out)):
            if array is not None and shape_of(array) != tuple(y.shape):
                raise ValueError(f"{name} has shape {shape_of(array)}; expected {tuple(y.shape)}")
            if array is not None and attribute(array, "dtype", y.dtype) != y.dtype:
                raise ValueError(f"{name} has dtype {array.dtype}; expected x's, {y.dtype}")
        y = y if gate is None else y * gate
        if out is not None:
            out[...] = y
        return y if out is None else out


def flat_columns(coeffs: Any) -> tuple[Any, tuple[int, ...]]:
    """The coefficients with at most one axis of columns, and the shape that those had."""
    shape = shape_of(coeffs)
    value_shape = shape[2:]
    if len(value_shape) > 1:
        coeffs = reshaped(coeffs, (*shape[:2], math.prod(value_shape)))
    return coeffs, value_shape
