"""`sensitivity`: which of a model's calls suffer most from their tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from pypace.torch._models import batches as batching
from pypace.torch._models import measures
from pypace.torch._models.approximate import reporting_block, settings_in
from pypace.torch._models.entries import Block
from pypace.torch._models.recipe import Recipe, modules_of
from pypace.torch._models.report import CallSite
from pypace.torch._models.scope import Scope
from pypace.torch._models.settings import Settings
from pypace.torch._models.sweep import new_plot
from pypace.torch._models.tables import Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 40


class Sensitivity(list[dict[str, Any]]):
    """A list of records, one for each function of each module, in the order in which they run."""

    def plot(self, column: str | None = None) -> Figure:
        """A bar for each record's column (the first measure by default), coloured by function."""
        figure, axes, column = new_plot(self[0], column, CallSite._fields)
        for function in dict.fromkeys(record["function"] for record in self):
            bars = {i: r[column] for i, r in enumerate(self) if r["function"] == function}
            axes.bar(list(bars), list(bars.values()), label=function)
        ticks = range(0, len(self), -(-len(self) // _MOST_LABELS))
        labels = [self[tick]["module"] or "the model" for tick in ticks]
        axes.set_xticks(ticks, labels, rotation=90, fontsize="x-small")
        if column == "kl" and any(record[column] > 0 for record in self):
            axes.set_yscale("log")
        axes.set(ylabel=column)
        axes.legend()
        return figure


def sensitivity(
    model: torch.nn.Module,
    batches: Iterable[Any],
    recipe: Recipe | None = None,
    *,
    metric: measures.Metric | None = None,
    progress: bool = True,
) -> Sensitivity:
    """Measures the model with one function of one module on tables at a time, and the rest exact.

    Args:
        model, batches, metric, progress: As for `sweep`.
        recipe: The tables to try; `Recipe()` by default.

    Returns:
        A list of records with a `plot` method. Each has "module", "kind" and "function" as in
        `Report.sites`, and the measures of `sweep`, such as "kl".

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.GELU())
    >>> records = sensitivity(model, [torch.randn(50, 4)], Recipe(4, 1), progress=False)
    >>> max(records, key=lambda record: record["kl"])["function"]
    'gelu'
    """
    recipe, batches = Recipe() if recipe is None else recipe, list(batching.listed(batches))
    if not batches:
        raise ValueError("batches is empty")
    block, report = reporting_block(model, recipe, wants_ranges=False)
    with batching.evaluating(model), batching.same_noise(model), block.entered(alone=True):
        for batch in batches:
            batching.run(model, batch)
    report.refuse_nan()
    sites = [CallSite(*(site[name] for name in CallSite._fields)) for site in report.sites]
    if not sites:
        raise ValueError(f"the recipe replaces nothing in this model\n{report}")
    settings = settings_in(model, recipe)

    def block_of(site: CallSite) -> Block:
        def scope_of(name: str, module: torch.nn.Module) -> Scope:
            kinds = (site.kind,) if name == site.module else ()
            tables = Tables(Settings(kinds, settings[name].own, settings[name].fitted))
            return Scope(name, module, tables, only=site.function)

        return Block(modules_of(model), scope_of)

    blocks, measure = [block_of(site) for site in sites], measures.measure_of(metric)
    means = measures.means(model, batches, blocks, measure, "sensitivity", progress)
    return Sensitivity({**s._asdict(), **mean} for s, mean in zip(sites, means, strict=True))
