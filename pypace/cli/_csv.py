"""Columns of numbers from a CSV file, as spreadsheets and people save it."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pypace._spec.floats import Floats

MAX_FILE_BYTES = 256 << 20

_DELIMITERS = "\t;|, "  # An earlier one wins a tie.
_LINES_TO_JUDGE = 1000
_COMMENT = re.compile(r"\s*#(?![A-Z#])")  # A spreadsheet's #N/A or #### is not a comment.
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)
_GROUPING = " '\u00a0\u202f\u2019"


def _number_pattern(point: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{grouping}{_GROUPING}]\d{{3}})+"
    return re.compile(rf"[-+\u2212]?(({whole})([{point}]\d*)?|[{point}]\d+)([eE][-+\u2212]?\d+)?")


# By the decimal mark: what a number looks like, and how to make it Python's.
_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_SPELLINGS = {
    mark: str.maketrans(mark + "\u2212", ".-", other + _GROUPING) for mark, other in (".,", ",.")
}


class _Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool

    def numeric(self) -> list[int]:
        """The columns that hold a number."""
        cells = enumerate([] if self.is_comment else self.cells)
        return [k for k, cell in cells if any(each.fullmatch(cell) for each in _NUMBERS.values())]


def read_columns(
    path: str, chosen: Mapping[str, str | None], decimal: str | None
) -> dict[str, Floats]:
    """The columns for "x", "y" and any other key of `chosen`, which gives their names or numbers.

    Raises:
        ValueError: The file is too large or ambiguous, or a cell is no number. It names the line.
    """
    try:
        lines = _read_lines(path)
        delimiter = max(_DELIMITERS, key=lambda each: _plausibility(lines, each))
        rows = _rows(lines, delimiter)
        heading = []
        for first in rows:
            if len(first.numeric()) >= 2:
                break
            heading.append(first)
        else:
            raise ValueError("no line holds two numbers")
        columns = _choose_columns(chosen, heading, first)
        # A line just above the numbers that has one itself is a damaged sample, not a header.
        if heading and set(heading[-1].numeric()) & set(columns.values()):
            rows, first = itertools.chain([first], rows), heading.pop()
        header = next(
            (row for row in heading[-1:] if len(row.cells) > 1 and not row.is_comment), first
        )
        numbers, cells = _cells(itertools.chain([first], rows), [*columns.values()], header)
        values = _parse(cells, numbers, decimal, delimiter)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return dict(zip(columns, values.reshape(-1, len(columns)).T, strict=True))


def _read_lines(path: str) -> list[str]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        fits = os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES
        if not fits or len(text := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as CSV in UTF-8")
    return text.split("\n")


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    """The rows that are not blank."""
    ended = (line.strip() + "\n" if delimiter == " " else line + "\n" for line in lines)
    reader, start = csv.reader(ended, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        if "".join(cells).strip():
            is_comment = _COMMENT.match(cells[0]) is not None
            yield _Row(start + 1, [cell.strip() for cell in cells], is_comment)
        if reader.line_num == len(lines) > start + 1 and cells[-1].endswith("\n"):
            raise ValueError(f"line {start + 1} opens a quote that is never closed")
        start = reader.line_num


def _plausibility(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """How many of the first lines this delimiter splits into numbers, and how little else."""
    rows = [row for line in lines[:_LINES_TO_JUDGE] for row in _rows([line], delimiter)]
    others = [len(row.cells) - count for row in rows if (count := len(row.numeric())) >= 2]
    return len(others), -sum(others)


def _choose_columns(
    chosen: Mapping[str, str | None], heading: Sequence[_Row], first: _Row
) -> dict[str, int]:
    """What is not chosen is the column named x or y, or else the only numbers that are left."""
    headers = [row.cells[row.cells[0] == "#" :] for row in heading]
    headers = [[cell.lstrip("# ") for cell in cells] for cells in headers if len(cells) > 1]
    listed = ", ".join(f"{cell!r:.40}" for cell in (headers or [first.cells])[-1][:20])

    def named(name: str) -> set[int]:
        for same in (str, str.casefold):
            for cells in reversed(headers):
                if found := {k for k, cell in enumerate(cells) if same(cell) == same(name)}:
                    return found
        return set()

    columns = {}
    for key, choice in chosen.items():
        found = named(choice or key)
        if choice and not found and choice.isdecimal() and 0 < int(choice) <= len(first.cells):
            found = {int(choice) - 1}
        if choice and len(found) != 1:
            raise ValueError(f"{len(found)} columns match --{key} {choice}; they are {listed}")
        if len(found) == 1:
            columns[key] = found.pop()
    missing = [key for key in ("x", "y") if key not in columns]
    spare = [k for k in first.numeric() if k not in columns.values()]
    if missing and len(spare) != len(missing):
        raise ValueError(f"choose among the columns {listed} with --x and --y, by name or number")
    columns |= zip(missing, spare, strict=False)
    if len(set(columns.values())) < len(columns):
        raise ValueError(f"one column is chosen twice; choose among {listed} with --x and --y")
    return columns


def _cells(rows: Iterator[_Row], columns: list[int], header: _Row) -> tuple[list[int], list[str]]:
    """Each sample's line number, and the chosen cells of one after another."""
    numbers, cells, width = [], [], len(header.cells)
    for line, row, is_comment in rows:
        if is_comment:
            continue
        if len(row) != width and (len(row) <= max(columns) or any(row[width:])):
            raise ValueError(
                f"line {line} has {len(row)} cells, but line {header.line} has {width}"
            )
        if len(row) > len(columns) and any(map(_SUMMARY.fullmatch, row)):
            raise ValueError(f"line {line} is a total or an average, not a sample; delete it")
        numbers.append(line)
        cells += [row[k] for k in columns]
    return numbers, cells


def _parse(cells: list[str], lines: list[int], decimal: str | None, delimiter: str) -> Floats:
    """The numbers, under the one decimal mark that explains them all."""

    def fault(index: int, problem: str) -> ValueError:
        line = lines[index * len(lines) // len(cells)]
        found = f"{cells[index]!r:.40}" if cells[index] else "an empty cell"
        return ValueError(f"line {line} has {found}, {problem}")

    # Points that group digits are rare enough to rule out, but where semicolons hint at them.
    marks = decimal or (".," if delimiter == ";" or any("," in cell for cell in cells) else ".")
    readings, misfits = [], []
    for mark in marks:
        matches = map(_NUMBERS[mark].fullmatch, cells)
        if (misfit := next((k for k, match in enumerate(matches) if not match), None)) is None:
            readings.append(np.array([float(cell.translate(_SPELLINGS[mark])) for cell in cells]))
        else:
            misfits.append((misfit, mark))
    if not readings:
        index, mark = max(misfits)
        raise fault(index, f"which is not a number such as 1{mark}5")
    if (differs := readings[0] != readings[-1]).any():
        raise fault(int(differs.argmax()), "which can be read in two ways; give --decimal . or ,")
    if (infinite := np.isinf(readings[0])).any():
        raise fault(int(infinite.argmax()), "which is beyond float64's range")
    return readings[0]
