"""Tables as versioned JSON, which docs/tables.md describes."""

from __future__ import annotations

import json
import math
import os
import re
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.arguments import require_choice
from pypace._spec.definition import Definition
from pypace._spec.dtypes import CODES, arithmetic_dtype, round_to
from pypace._spec.form import MAX_COEFFS, MAX_PIECES, require_within_limits
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from numpy.typing import NDArray

FORMAT = "pypace table"
VERSION = 1
MAX_FILE_BYTES = 512 << 20  # the largest table takes up to 480 MiB

_FIELDS = (
    *("format", "version", "dtype", "pieces", "degree", "outside", "reduction", "arithmetic"),
    *("eps", "eps_const", "error", "max_error", "points_dtype", "partition_points", "origins"),
    "coeffs",
)
_PLAIN_NAN = struct.pack(">d", math.nan)
_NAN_WITH_BITS = re.compile(r"nan:([7f]ff[0-9a-f]{13})")


class Contents(NamedTuple):
    definition: Definition
    error: str | None
    max_error: float | None


@keeping_subnormals()
def encode(contents: Contents) -> bytes:
    """One field a line, and one piece a line."""
    definition = contents.definition
    pieces, terms = definition.coeffs.shape
    values = (
        *(FORMAT, VERSION, definition.dtype, pieces, terms - 1),
        *(definition.outside, definition.reduction, definition.arithmetic),
        *(_spell(definition.eps), _spell(definition.eps_const), contents.error, contents.max_error),
        definition.points.dtype.name,
        _spell_all(definition.points),
        None if definition.origins is None else _spell_all(definition.origins),
    )
    lines = [
        f'  "{name}": {json.dumps(value)},' for name, value in zip(_FIELDS, values, strict=False)
    ]
    rows = ",\n".join(f"    {json.dumps(_spell_all(row))}" for row in definition.coeffs)
    return "\n".join(["{", *lines, '  "coeffs": [', rows, "  ]", "}", ""]).encode()


def _spell(number: float) -> float | str:
    """JSON has no infinity or NaN, so they become strings."""
    bits = struct.pack(">d", number)
    if math.isnan(number) and bits != _PLAIN_NAN:
        return f"nan:{bits.hex()}"
    return number if math.isfinite(number) else str(number)


def _spell_all(values: NDArray[Any]) -> list[float | str]:
    return [number if math.isfinite(number) else _spell(number) for number in values.tolist()]


@keeping_subnormals()
def read(path: str | os.PathLike[str]) -> Contents:
    try:
        return _decode(_parse(_read_within_limits(path)))
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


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


def _decode(fields: Any) -> Contents:
    if not isinstance(fields, dict):
        raise ValueError(f"it is not a table, but {_describe(fields)}")
    if fields.get("format") != FORMAT:
        found = _describe(fields["format"]) if "format" in fields else "missing"
        raise ValueError(f'it is not a table: format is {found}; expected "{FORMAT}"')
    version = _count(fields.get("version"), "version", 1)
    if version > VERSION:
        raise ValueError(
            f"it has file version {version}, and this pypace reads up to {VERSION}; upgrade pypace"
        )
    if missing := [name for name in _FIELDS if name not in fields]:
        raise ValueError(f"it lacks the field {missing[0]!r}")
    for name in ("dtype", "points_dtype", "outside", "reduction", "arithmetic", "error"):
        if not isinstance(fields[name], str | None) or len(fields[name] or "") > 40:
            raise ValueError(f"{name} is {_describe(fields[name])}; expected a name")
    dtype = fields["dtype"]
    require_choice(dtype, CODES, "dtype")
    require_choice(fields["points_dtype"], CODES, "points_dtype")
    require_choice(fields["error"], (None, "abs", "rel", "l2"), "error")
    pieces, degree = _count(fields["pieces"], "pieces", 1), _count(fields["degree"], "degree", 0)
    require_within_limits(pieces, degree)

    coeffs = np.array(
        [
            _numbers(row, f"coeffs[{index}]", degree + 1)
            for index, row in enumerate(_list(fields["coeffs"], "coeffs", pieces))
        ]
    )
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
        *(fields[name] for name in ("outside", "reduction", "arithmetic")),
        *(_number(fields[name], name) for name in ("eps", "eps_const")),
    )
    if definition.arithmetic == "pace":
        _exact(points, "partition_points", dtype)
        _exact(np.array([definition.eps, definition.eps_const]), "[eps, eps_const]", dtype)
    max_error = fields["max_error"]
    if (max_error is None) != (fields["error"] is None):
        raise ValueError("error and max_error must both be given, or both be null")
    if max_error is not None and not 0 <= (max_error := _number(max_error, "max_error")) < math.inf:
        raise ValueError(f"max_error is {max_error}; expected a finite number, 0 or more")
    return Contents(definition, fields["error"], max_error)


def _describe(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"a list of {len(value)}" if isinstance(value, list) else "an object"
    return f"{json.dumps(value):.40}"


def _count(value: Any, name: str, least: int) -> int:
    if not (isinstance(value, float) and value.is_integer() and value >= least):
        raise ValueError(f"{name} is {_describe(value)}; expected a whole number, {least} or more")
    return int(value)


def _list(value: Any, name: str, length: int) -> list[Any]:
    if not isinstance(value, list) or len(value) != length:
        raise ValueError(f"{name} is {_describe(value)}; expected a list of {length}")
    return value


def _number(value: Any, name: str) -> float:
    if isinstance(value, float) or value in ("inf", "-inf", "nan"):
        return float(value)
    if isinstance(value, str) and (match := _NAN_WITH_BITS.fullmatch(value)):
        return float(struct.unpack(">d", bytes.fromhex(match[1]))[0])
    raise ValueError(f"{name} is {_describe(value)}; expected a number")


def _numbers(values: Any, name: str, length: int) -> list[float]:
    return [
        value if isinstance(value, float) else _number(value, f"{name}[{index}]")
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
