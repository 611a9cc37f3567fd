"""`approximate`: a model on tables for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.torch._models.entries import Block
from pypace.torch._models.recipe import Recipe, is_converted, modules_of
from pypace.torch._models.report import Report
from pypace.torch._models.scope import Scope
from pypace.torch._models.scripts import scripts_in
from pypace.torch._models.settings import Settings
from pypace.torch._models.tables import Tables


def settings_in(model: torch.nn.Module, recipe: Recipe) -> dict[str, Settings]:
    """Each module's settings by its name, once it is clear that the recipe can be applied."""
    modules = modules_of(model)
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is a {type(recipe).__name__}; expected a Recipe")
    for name, module in modules.items():
        if is_converted(module):
            what = f"its module {name!r}" if name else "the model"
            raise ValueError(f"{what} is already converted: call pypace.torch.restore on it first")
        if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
            raise ValueError("DataParallel runs copies of the model in other threads: use DDP")
    kind = type(model)
    has_no_forward = getattr(model.forward, "__func__", None) is torch.nn.Module.forward
    if has_no_forward and kind.__call__ is not torch.nn.Module.__call__:
        raise TypeError(f"{kind.__name__} computes in __call__: rename that method forward")
    return {name: recipe.settings(pattern) for name, pattern in recipe.patterns_in(model).items()}


def block_with(
    model: torch.nn.Module,
    recipe: Recipe,
    tables_of: Callable[[Settings, str], Tables],
    report: Report | None = None,
) -> Block:
    """A block in which each module computes with `tables_of(its settings, its name)`."""
    settings = settings_in(model, recipe)

    def scope_of(name: str, module: torch.nn.Module) -> Scope:
        return Scope(name, module, tables_of(settings[name], name), report)

    return Block(modules_of(model), scope_of)


def reporting_block(
    model: torch.nn.Module, recipe: Recipe, wants_ranges: bool
) -> tuple[Block, Report]:
    own = {name for s in settings_in(model, recipe).values() for name in s.own}
    report = Report(own, wants_ranges)
    for name, module in model.named_modules():
        for script in scripts_in(module, name):
            report.add_exact(name, script, "TorchScript cannot be looked into")
    return block_with(model, recipe, report.watch, report), report


@contextlib.contextmanager
def approximate(
    model: torch.nn.Module,
    pieces: int = 8,
    degree: int = 2,
    *,
    kinds: str | Iterable[str] = "all",
    tables: Mapping[str, Table] | None = None,
    arithmetic: str | Fixed = "wide",
    dtype: Any = None,
    recipe: Recipe | None = None,
) -> Iterator[Report]:
    """Runs a model on tables for the length of a block, and reports what was replaced.

    Only what the model's own modules call is replaced, and only in this thread. Gradients are
    those of the approximation. Afterwards the model is as it was.

    Args:
        model: Any module, such as one from `torch.nn` or Hugging Face.
        pieces, degree, kinds, tables, arithmetic, dtype: As for `Recipe`.
        recipe: A `Recipe`, in place of those.

    Yields:
        A `Report` of what was replaced, the input ranges, and what was left exact.

    Raises:
        ValueError: At the block's end, if an input beyond a table's domain has made NaN.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.GELU())
    >>> with approximate(model, pieces=8, degree=2) as report:
    ...     y = model(torch.randn(3, 4))
    >>> report.replaced
    {'activation': 1, 'softmax': 0, 'norm': 1}
    """
    if isinstance(pieces, Recipe):
        raise TypeError("pieces is a Recipe: pass it as recipe=")
    given = Recipe(pieces, degree, kinds=kinds, tables=tables, arithmetic=arithmetic, dtype=dtype)
    if recipe is not None and repr(given) != repr(Recipe()):
        raise ValueError("a recipe holds all the settings: give either it or them")
    block, report = reporting_block(model, given if recipe is None else recipe, wants_ranges=True)
    try:
        with block.entered():
            yield report
    except Exception:
        report.refuse_nan()  # NaN may be what made the model fail.
        raise
    report.refuse_nan()
