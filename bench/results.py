"""Measurements, as JSON and as text."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Figure:
    suite: str
    case: str
    subject: str
    seconds: float
    baseline: str
    baseline_seconds: float
    target: float | None
    """The greatest acceptable ratio."""

    @property
    def ratio(self) -> float:
        return self.seconds / self.baseline_seconds

    @property
    def excess(self) -> float:
        """Above 1 if the target is missed."""
        return self.ratio / self.target if self.target else 0


@dataclasses.dataclass
class Results:
    machine: dict[str, str]
    figures: list[Figure] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        content = json.loads(path.read_text())
        for figure in content["figures"]:
            del figure["ratio"]
        return cls(**{**content, "figures": [Figure(**figure) for figure in content["figures"]]})

    def write(self, path: Path) -> None:
        figures = [{**vars(figure), "ratio": figure.ratio} for figure in self.figures]
        path.write_text(json.dumps({**vars(self), "figures": figures}, indent=1))

    def merge(self, other: "Results") -> None:
        self.figures += other.figures
        self.notes += other.notes
        self.failures += other.failures

    def report(self, worst: int | None = None) -> str:
        parts = [", ".join(f"{key} {value}" for key, value in self.machine.items())]
        for (suite, baseline), figures in _grouped(self.figures).items():
            parts.append(_table(suite, baseline, figures))
        parts.append("\n".join(self.notes))
        targeted = sorted((f for f in self.figures if f.target), key=lambda f: -f.excess)
        if worst and targeted:
            rows = [
                [f"{f.suite}: {f.case}: {f.subject}", _cell(f), f"{f.target:.3g}", f.baseline]
                for f in targeted[:worst]
            ]
            parts.append(_aligned([["worst first", "ratio ", "target", "of"], *rows]))
        parts.append("\n".join(f"FAILED {failure}" for failure in self.failures))
        parts.append(f"{sum(f.excess <= 1 for f in targeted)} of {len(targeted)} targets met")
        return "\n\n".join(filter(None, parts))


def _grouped(figures: Sequence[Figure]) -> dict[tuple[str, str], list[Figure]]:
    groups: dict[tuple[str, str], list[Figure]] = {}
    for figure in figures:
        groups.setdefault((figure.suite, figure.baseline), []).append(figure)
    return groups


def _duration(seconds: float) -> str:
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us")]
    scale, unit = next((pair for pair in units if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"


def _cell(figure: Figure) -> str:
    digits = 3 if figure.ratio < 0.1 else 2 if figure.ratio < 10 else 1
    return f"{figure.ratio:.{digits}f}" + ("*" if figure.excess > 1 else " ")


def _table(suite: str, baseline: str, figures: Sequence[Figure]) -> str:
    subjects = list(dict.fromkeys(figure.subject for figure in figures))
    rows = [[suite, baseline, "target", *(f"{subject} " for subject in subjects)]]
    for case, group in itertools.groupby(figures, lambda figure: figure.case):
        row = list(group)
        cells = {figure.subject: _cell(figure) for figure in row}
        targets = "/".join(dict.fromkeys(f"{f.target:.3g}" for f in row if f.target))
        times = [cells.get(subject, "") for subject in subjects]
        rows.append([case, _duration(row[0].baseline_seconds), targets, *times])
    return _aligned(rows)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (" ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
