"""pandas, xarray and Dask's data frames: the numbers take their own route, and the labels stay."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from pypace._arrays.numpy import LIBRARY as NUMPY
from pypace._frameworks import route_for
from pypace._ops import Operation, Options, launch
from pypace._ops.operation import VECTORS
from pypace._runtime.sources import Source
from pypace._spec.shapes import row_axis

transpose, cast = launch.transpose, launch.cast  # These serve tables, whose labels do not count.


def _is(value: Any, module: str, *types: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in types)


def run(
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any = None,
) -> Any:
    def on_numbers(*numbers: Any) -> Any:
        return route_for(*numbers).run(operation, tables, numbers, options, out)

    x, named = arrays[0], dict(zip(operation.inputs, arrays, strict=True))
    if _is(x, "xarray", "Dataset"):
        if out is not None:
            raise ValueError("out= cannot be used with a Dataset")
        variables = {
            key: run(
                operation, tables, [a[key] if type(a) is type(x) else a for a in arrays], options
            )
            for key in x.data_vars
        }
        return x.assign(variables)
    if _is(x, "xarray", "DataArray", "Variable"):
        y = on_numbers(*(_xarray_data(array, name, x) for name, array in named.items()))
        return y if out is not None else _like_xarray(x, y)
    if _is(x, "dask.dataframe", "Series", "DataFrame"):
        if out is not None or (operation.has_axis and not row_axis(options.axis, x.ndim)):
            raise ValueError(
                "a Dask data frame takes no out=, and no row operation along its index: call "
                "to_dask_array(lengths=True) first"
            )
        on_part = functools.partial(_run_on_part, operation, tables, options)
        meta = on_part(*(getattr(array, "_meta", array) for array in arrays))
        return x.map_partitions(on_part, *arrays[1:], meta=meta)
    y = on_numbers(*(_pandas_data(array, name, x) for name, array in named.items()))
    if out is not None:
        return y
    if operation.has_values:
        if x.ndim > 1:
            raise ValueError("a DataFrame has no room for vector values: pass a Series, or axis=")
        return sys.modules["pandas"].DataFrame(y, getattr(x, "index", x), copy=False)
    if _is(x, "pandas", "Index"):
        return sys.modules["pandas"].Index(y, name=x.name)
    labels = {"name": x.name} if x.ndim == 1 else {"columns": x.columns}
    return type(x)(y, index=x.index, copy=False, **labels)


def _run_on_part(operation: Operation, tables: Any, options: Options, *parts: Any) -> Any:
    return run(operation, tables, parts, options)


def _refuse_other_labels(name: str) -> None:
    raise ValueError(f"{name} has other labels than x: align them first")


def _pandas_data(value: Any, name: str, x: Any) -> Any:
    if not _is(value, "pandas", "Series", "DataFrame", "Index"):
        return value
    pairs = zip(getattr(value, "axes", ())[::-1], getattr(x, "axes", ())[::-1], strict=False)
    if not all(own.equals(expected) for own, expected in pairs):
        _refuse_other_labels(name)
    return NUMPY.adopt(value, name)


def _xarray_data(value: Any, name: str, x: Any) -> Any:
    """The array inside, with its dimensions in x's order. It may be Dask's or a GPU's."""
    if not _is(value, "xarray", "DataArray", "Variable"):
        return value
    dims = x.dims[-1:] if name in VECTORS else x.dims
    if set(value.dims) != set(dims):
        raise ValueError(f"{name} has the dimensions {value.dims}; expected {dims}")
    own, expected = getattr(value, "indexes", {}), getattr(x, "indexes", {})
    if not all(own[dim].equals(expected[dim]) for dim in dims if dim in own and dim in expected):
        _refuse_other_labels(name)
    return value.transpose(*dims).data


def _like_xarray(x: Any, y: Any) -> Any:
    """The attributes and the encoding describe x's values, such as by a unit, so they go."""
    if y.ndim > x.ndim:  # Vector values get a last dimension.
        if hasattr(x, "coords"):
            return type(x)(y, x.coords, (*x.dims, "value"), x.name)
        return type(x)((*x.dims, "value"), y)
    result = x.copy(deep=False, data=y)
    result.attrs, result.encoding = {}, {}
    return result
