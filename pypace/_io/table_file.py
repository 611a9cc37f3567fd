"""Tables as versioned JSON, which docs/tables.md describes."""

from __future__ import annotations

import json
import math
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.arguments import describe, require_choice
from pypace._spec.definition import Definition
from pypace._spec.dtypes import CODES, arithmetic_dtype, round_to
from pypace._spec.modes import Modes, read_number, require_readable, spell_number
from pypace._spec.shapes import MAX_COEFFS, MAX_PIECES, require_within_limits
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from numpy.typing import NDArray

FORMAT = "pypace table"
_MOST_VALUE_AXES = 30
MAX_FILE_BYTES = 512 << 20  # The largest table takes up to 480 MiB.

# Every version has these. A later mode is left out where it has its default.
_REQUIRED = (
    *("dtype", "pieces", "degree", "outside", "reduction", "arithmetic", "eps", "eps_const"),
    *("error", "max_error", "points_dtype", "partition_points", "origins", "coeffs"),
)


class Contents(NamedTuple):
    definition: Definition
    error: str | None
    max_error: float | None


@keeping_subnormals()
def spell(contents: Contents) -> dict[str, Any]:
    """The table as a JSON object, in the first version of the format that can hold it."""
    definition, description = contents.definition, contents.definition.description
    return {
        "format": FORMAT,
        "version": description.version,
        "dtype": description.dtype,
        "pieces": description.pieces,
        "degree": description.degree,
        **({"value_shape": list(definition.value_shape)} if definition.value_shape else {}),
        **definition.modes.spell(),
        "error": contents.error,
        "max_error": contents.max_error,
        "points_dtype": description.points_dtype,
        "partition_points": _spell_all(definition.points),
        "origins": None if definition.origins is None else _spell_all(definition.origins),
        "coeffs": [_spell_all(row.ravel()) for row in definition.coeffs],
    }


@keeping_subnormals()
def encode(contents: Contents) -> bytes:
    """A table file: one field a line, and one piece a line."""
    fields = spell(contents)
    rows = ",\n".join(f"    {json.dumps(row)}" for row in fields.pop("coeffs"))
    lines = [f'  "{name}": {json.dumps(value)},' for name, value in fields.items()]
    return "\n".join(["{", *lines, '  "coeffs": [', rows, "  ]", "}", ""]).encode()


def _spell_all(values: NDArray[Any]) -> list[float | str]:
    return [number if math.isfinite(number) else spell_number(number) for number in values.tolist()]


def read(path: str | os.PathLike[str]) -> Contents:
    try:
        return decode(read_json(path))
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


@keeping_subnormals()
def read_json(path: str | os.PathLike[str]) -> Any:
    """A JSON file of no more than the largest table's size, with every number as a float."""
    return _parse(_read_within_limits(path))


def _read_within_limits(path: str | os.PathLike[str]) -> bytearray:
    """Stops before parsing, which takes many times the file's size in memory."""
    data, numbers, lists = bytearray(), 0, 0
    with open(os.fspath(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while size <= MAX_FILE_BYTES and (chunk := file.read(1 << 20)):
            data += chunk
            size = max(size, len(data))
            numbers += chunk.count(b",")
            lists += chunk.count(b"[") + chunk.count(b"{")
            if numbers > MAX_COEFFS + 2 * MAX_PIECES + 64 or lists > MAX_PIECES + 64:
                raise ValueError(
                    f"it holds more than the limits of {MAX_PIECES} pieces and {MAX_COEFFS} "
                    "coefficients allow"
                )
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def _parse(data: bytearray) -> Any:
    if not data:
        raise ValueError("the file is empty")
    try:
        return json.loads(data, parse_int=float, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is damaged, cut short or not JSON ({error})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a table") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r:.40} appears twice")
        fields[name] = value
    return fields


@keeping_subnormals()
def decode(fields: Any) -> Contents:
    """The inverse of `spell`, for what `read_json` gives."""
    if not isinstance(fields, dict):
        raise ValueError(f"it is not a table, but {describe(fields)}")
    if fields.get("format") != FORMAT:
        found = describe(fields["format"]) if "format" in fields else "missing"
        raise ValueError(f'it is not a table: format is {found}; expected "{FORMAT}"')
    require_readable(read_count(fields.get("version"), "version", 1))
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"it lacks the field {missing[0]!r}")
    dtype = fields["dtype"]
    require_choice(dtype, CODES, "dtype")
    require_choice(fields["points_dtype"], CODES, "points_dtype")
    require_choice(fields["error"], (None, "abs", "rel", "l2"), "error")
    pieces, degree = (
        read_count(fields["pieces"], "pieces", 1),
        read_count(fields["degree"], "degree", 0),
    )
    value_shape = fields.get("value_shape", [])
    if not isinstance(value_shape, list) or len(value_shape) > _MOST_VALUE_AXES:
        raise ValueError(f"value_shape is {describe(value_shape)}; expected a short list")
    value_shape = [read_count(size, "a size in value_shape", 0) for size in value_shape]
    require_within_limits(pieces, degree, math.prod(max(size, 1) for size in value_shape))

    coeffs = np.array(
        [
            _numbers(row, f"coeffs[{index}]", (degree + 1) * math.prod(value_shape))
            for index, row in enumerate(_list(fields["coeffs"], "coeffs", pieces))
        ]
    ).reshape(pieces, degree + 1, *value_shape)
    points = np.array(_numbers(fields["partition_points"], "partition_points", pieces + 1))
    origins = fields["origins"]
    if origins is not None:
        origins = np.array(_numbers(origins, "origins", pieces))
        origins = _exact(origins, "origins", arithmetic_dtype(dtype))
    definition = Definition(
        _exact(coeffs, "coeffs", dtype),
        _exact(points, "partition_points", fields["points_dtype"]),
        origins,
        dtype,
        modes := Modes.read(fields),
    )
    if modes.arithmetic.is_hardware:
        _exact(points, "partition_points", dtype)
        _exact(np.array([modes.eps, modes.eps_const]), "[eps, eps_const]", dtype)
    max_error = fields["max_error"]
    if (max_error is None) != (fields["error"] is None):
        raise ValueError("error and max_error must both be given, or both be null")
    if (
        max_error is not None
        and not 0 <= (max_error := read_number(max_error, "max_error")) < math.inf
    ):
        raise ValueError(f"max_error is {max_error}; expected a finite number, 0 or more")
    return Contents(definition, fields["error"], max_error)


def read_count(value: Any, name: str, least: int) -> int:
    if not (isinstance(value, float) and value.is_integer() and value >= least):
        raise ValueError(f"{name} is {describe(value)}; expected a whole number, {least} or more")
    return int(value)


def _list(value: Any, name: str, length: int) -> list[Any]:
    if not isinstance(value, list) or len(value) != length:
        raise ValueError(f"{name} is {describe(value)}; expected a list of {length}")
    return value


def _numbers(values: Any, name: str, length: int) -> list[float]:
    return [
        value if isinstance(value, float) else read_number(value, f"{name}[{index}]")
        for index, value in enumerate(_list(values, name, length))
    ]


def _exact(values: NDArray[Any], name: str, dtype: str) -> NDArray[Any]:
    rounded = round_to(values, dtype)
    with np.errstate(invalid="ignore"):
        inexact = np.argwhere((rounded != values) & ~np.isnan(values))
    if inexact.size:
        place = "".join(f"[{index}]" for index in inexact[0])
        raise ValueError(
            f"{name}{place} is {values[tuple(inexact[0])]}, which is no {dtype} number"
        )
    return rounded
