"""`sweep`: how far a model's output moves, over the sizes and kinds of its tables."""

from __future__ import annotations

import collections
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.torch._models import measures
from pypace.torch._models.approximate import reporting_block
from pypace.torch._models.calibrate import calibrated
from pypace.torch._models.recipe import Recipe
from pypace.torch._models.report import Report
from pypace.torch._models.settings import KINDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SETTINGS = ("pieces", "degree", "kinds", "arithmetic", "dtype", "calibrated", "sizes")


def new_plot(record: Mapping[str, Any], column: str | None, skip: Any) -> tuple[Figure, Any, str]:
    """An empty figure, its axes, and the measure to draw: by default the record's first."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install 'pypace[plot]'") from error
    names = [name for name in record if name not in skip]
    if column is not None and column not in names:
        raise ValueError(f"column is {column!r}; expected one of {', '.join(names)}")
    figure, axes = pyplot.subplots(layout="constrained")
    return figure, axes, column or names[0]


class Sweep(list[dict[str, Any]]):
    """A list of records, one for each setting, which `pandas.DataFrame` takes as it is.

    >>> records = sweep(torch.nn.GELU(), [torch.randn(5, 4)], 8, 2, progress=False)
    >>> list(records[0])
    ['pieces', 'degree', 'kinds', 'kl', 'top1']
    >>> figure = records.plot("top1")  # doctest: +SKIP
    """

    def plot(self, column: str | None = None) -> Figure:
        """A column (the first measure by default) over pieces, a line for each other setting."""
        figure, axes, column = new_plot(self[0], column, _SETTINGS)
        lines = collections.defaultdict(list)
        for record in self:
            words = [record[name] for name in ("kinds", "arithmetic", "dtype") if record.get(name)]
            words += ["calibrated"] * record.get("calibrated", False)
            label = ", ".join([f"degree {record['degree']}", *words])
            lines[label].append((record["pieces"], record[column]))
        for label, points in lines.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=label)
        ticks = sorted({record["pieces"] for record in self})
        axes.set_xscale("log")
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.set_xticks([], minor=True)
        values = [record[column] for record in self]
        if 0 < 10 * min(values) < max(values):
            axes.set_yscale("log")
        axes.set(xlabel="pieces", ylabel=column)
        axes.legend()
        return figure


def _listed(values: Any, name: str) -> list[Any]:
    is_single = isinstance(values, str | type) or not isinstance(values, Iterable)
    listed = [values] if is_single else list(values)
    if not listed:
        raise ValueError(f"{name} is empty")
    return listed


def sweep(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pieces: int | Iterable[int] = (4, 8, 16, 32),
    degree: int | Iterable[int] = (1, 2, 3),
    *,
    kinds: str | Iterable[str | Iterable[str]] = "all",
    metric: measures.Metric | None = None,
    tables: Mapping[str, Table] | None = None,
    arithmetic: str | Fixed | Iterable[str | Fixed] = "wide",
    dtype: Any = None,
    calibration: Iterable[Any] | None = None,
    progress: bool = True,
) -> Sweep:
    """Compares the model on tables with the exact one, for every combination of settings.

    The model runs in eval mode without gradients, and is left as it was.

    Args:
        model: Its output is logits, has `.logits`, or starts with them.
        batches: Each is a tensor, a tuple of arguments or a mapping of keyword arguments. They are
            read once.
        pieces, degree, arithmetic, dtype: As for `Recipe`, or a list of those to try.
        kinds: The choices to try, each "all", one kind, or several in a tuple.
        metric: `metric(output, exact_output)` gives a number or a mapping of them, which is
            averaged over the batches and replaces "kl" and "top1".
        tables: As for `Recipe`.
        calibration: Other batches, on which each setting's tables are calibrated first.
        progress: Whether to show a progress bar, which needs tqdm.

    Returns:
        A list of records with a `plot` method. Each has "pieces", "degree" and "kinds"; "kl", the
        mean KL divergence from the exact distribution in nats; and "top1", the fraction of
        positions with the same best class. Positions that an "attention_mask" hides do not count.
        If the output has a `.loss`, "loss_change" is the mean of its rise. Hidden states without
        logits give "error", their mean relative error, and no "kl".

    Raises:
        ValueError: One of `tables` was never used, or made NaN beyond its domain.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.GELU())
    >>> coarse, fine = sweep(model, [torch.randn(50, 4)], [4, 16], [2], progress=False)
    >>> fine["kl"] < coarse["kl"]
    True
    """
    lists: dict[str, Any] = {"pieces": pieces, "degree": degree, "kinds": kinds}
    lists |= {"arithmetic": arithmetic, "dtype": dtype}
    recipes = [
        Recipe(**dict(zip(lists, values, strict=True)), tables=tables)
        for values in itertools.product(*map(_listed, lists.values(), lists))
    ]
    ran = recipes if calibration is None else calibrated(model, calibration, recipes, progress)
    blocks, reports = zip(*(reporting_block(model, r, False) for r in ran), strict=True)
    means = measures.means(model, batches, blocks, measures.measure_of(metric), "sweep", progress)
    _check(recipes, reports)
    has_format = not (isinstance(arithmetic, str) and arithmetic == "wide" and dtype is None)
    note = {} if calibration is None else {"calibrated": True}
    return Sweep(
        {**_settings(recipe, report, has_format), **note, **mean}
        for recipe, report, mean in zip(recipes, reports, means, strict=True)
    )


def _check(recipes: list[Recipe], reports: tuple[Report, ...]) -> None:
    """Speaks up where the records would not measure what they name."""
    for report in reports:
        report.refuse_nan()
    if unused := set(recipes[0].tables).intersection(*(r.unused_tables for r in reports)):
        used = {function for report in reports for function in report.used_tables}
        raise ValueError(
            f"tables has {', '.join(sorted(unused))}, which the sweep never used; the model "
            f"needs {', '.join(sorted(used)) or 'none'}"
        )
    for kinds, report in {
        r.kinds: report for r, report in zip(recipes, reports, strict=True)
    }.items():
        if kinds and not any(report.replaced.values()):
            message = f"no {' or '.join(kinds)} was approximated, so those records measure nothing"
            warnings.warn(f"{message}\n{report}", stacklevel=3)


def _settings(recipe: Recipe, report: Report, has_format: bool) -> dict[str, Any]:
    """The first fields of a record: the settings that ran."""
    record: dict[str, Any] = {
        "pieces": recipe.pieces,
        "degree": recipe.degree,
        "kinds": "all" if recipe.kinds == KINDS else "+".join(recipe.kinds) or "none",
    }
    if has_format:
        dtype = None if isinstance(recipe.arithmetic, Fixed) else recipe.dtype or "float32"
        record |= {"arithmetic": str(recipe.arithmetic), "dtype": dtype}
    if recipe.tables:
        used = {function: table for _, function, table in report.uses()}
        if used and used.keys() <= recipe.tables.keys():  # No table was fitted to the settings.
            largest = max(used.values(), key=lambda table: (table.pieces, table.degree))
            record |= {n: getattr(largest, n) for n in record if n != "kinds"}
        record["sizes"] = {name: (table.pieces, table.degree) for name, table in used.items()}
    return record
