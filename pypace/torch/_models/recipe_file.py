"""Recipes as versioned JSON, which docs/transformers.md describes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from pypace._io import table_file
from pypace._spec.arguments import describe, require_choice
from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.torch._models.settings import Size, checked_size, checked_tables

FORMAT = "pypace recipe"
VERSION = 1
_OPTIONS = (*Size._fields, "kinds", "tables")
_FIELDS = ("format", "version", *_OPTIONS, "overrides", "fitted")
_OVERRIDE = ("pattern", "settings")
_FLAT_LIST = re.compile(r"\[\n[^\[\]{}]*\]")

FittedTables = Mapping[Size, Mapping[str, Table]]


def encode(options: Mapping[str, Any], fitted: FittedTables) -> bytes:
    """A recipe file, from `Recipe`'s arguments and the tables that were fitted for them."""
    groups = [{**size._asdict(), "tables": tables} for size, tables in fitted.items() if tables]
    # Their order matters, and tools feel free to sort an object's fields.
    overrides = [{"pattern": p, "settings": s} for p, s in options["overrides"].items()]
    fields = {"format": FORMAT, "version": VERSION, **options}
    fields |= {"overrides": overrides, "fitted": groups}
    text = json.dumps(fields, indent=2, default=_spell)
    return (_FLAT_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n").encode()


def _spell(value: Table | Fixed) -> dict[str, Any]:
    if isinstance(value, Fixed):
        return vars(value)
    return table_file.spell(table_file.Contents(value.definition, value.error, value.max_error))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], FittedTables]:
    """The inverse of `encode`."""
    fields = _object(table_file.read_json(path), "it")
    if fields.get("format") != FORMAT:
        found = describe(fields["format"]) if "format" in fields else "missing"
        raise ValueError(f'it is not a recipe: format is {found}; expected "{FORMAT}"')
    if (version := table_file.read_count(fields.get("version"), "version", 1)) > VERSION:
        raise ValueError(
            f"it has file version {version}, and this pypace reads up to {VERSION}; upgrade pypace"
        )
    options = _options(fields, "", _FIELDS, required=_FIELDS)
    options["overrides"] = {}
    for place, value in _items(fields, "overrides"):
        _options(value, place, _OVERRIDE, required=_OVERRIDE)
        pattern, settings = value["pattern"], value["settings"]
        if not isinstance(pattern, str) or pattern in options["overrides"]:
            raise ValueError(f"{place}pattern is {describe(pattern)}; expected a new pattern")
        if settings is not None:
            settings = _options(settings, f"{place}settings.", _OPTIONS)
        options["overrides"][pattern] = settings
    fitted, names = {}, (*Size._fields, "tables")
    for place, value in _items(fields, "fitted"):
        group = _options(value, place, names, required=names)
        tables = checked_tables(group.pop("tables"))
        fitted[checked_size(**group)] = tables
    return options, fitted


def _items(fields: dict[str, Any], name: str) -> list[tuple[str, Any]]:
    """The items of a field that is a list, each with its place for messages."""
    if not isinstance(fields[name], list):
        raise ValueError(f"{name} is {describe(fields[name])}; expected a list")
    return [(f"{name}[{index}].", value) for index, value in enumerate(fields[name])]


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {describe(value)}; expected an object")
    return value


def _options(
    value: Any, place: str, allowed: Collection[str], required: Collection[str] = ()
) -> dict[str, Any]:
    """`Recipe`'s arguments among an object's fields. `place` begins their names in messages."""
    fields = _object(value, place.rstrip("."))
    for name in fields:
        require_choice(name, allowed, f"a field of {place.rstrip('.') or 'it'}")
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"it lacks the field {place + missing[0]!r}")
    options = {name: fields[name] for name in _OPTIONS if name in fields}
    for name, least in ("pieces", 1), ("degree", 0):
        if name in options:
            options[name] = table_file.read_count(options[name], place + name, least)
    for name, kind in ("kinds", str | list), ("dtype", str | None):
        if name in options and not isinstance(options[name], kind):
            raise ValueError(f"{place + name} is {describe(options[name])}; expected a name")
    if isinstance(options.get("arithmetic"), dict):
        options["arithmetic"] = _fixed(options["arithmetic"], f"{place}arithmetic")
    if "tables" in options:
        spelled = _object(options["tables"], f"{place}tables")
        options["tables"] = {n: _table(t, f"{place}tables[{n!r}]") for n, t in spelled.items()}
    return options


def _fixed(fields: dict[str, Any], place: str) -> Fixed:
    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(whole, value)]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    if fields.keys() != vars(Fixed()).keys():
        raise ValueError(f"{place} has the fields {[*fields]!r:.60}; expected x, y and coeff_bits")
    try:
        return Fixed(**{name: whole(value) for name, value in fields.items()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {place}, {error}") from None


def _table(fields: Any, place: str) -> Table:
    try:
        return Table.from_definition(*table_file.decode(fields))
    except ValueError as error:
        raise ValueError(f"in {place}, {error}") from None
