"""`calibrate`: tables that are fitted to where a model is sensitive."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.fitting import fit
from pypace.torch._models import batches as batching
from pypace.torch._models import measures
from pypace.torch._models.approximate import block_with
from pypace.torch._models.histograms import GatheringTables, Histogram, Weight
from pypace.torch._models.recipe import Overrides, Recipe
from pypace.torch._models.settings import Settings, Size, uncalibrated
from pypace.torch._models.tables import Tables

Loss = Callable[[Any], torch.Tensor]
Histograms = dict[str, dict[str, Histogram]]
"""By module and function."""

_EXACT_ANYWAY = ("relu", "leaky_relu")


def calibrate(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pieces: int = 8,
    degree: int = 2,
    *,
    kinds: str | Iterable[str] = "all",
    arithmetic: str | Fixed = "wide",
    dtype: Any = None,
    overrides: Overrides | None = None,
    per_layer: bool = False,
    loss: Loss | None = None,
    progress: bool = True,
) -> Recipe:
    """A recipe whose tables do the least damage to a model's output, for their size.

    Each table is a least-squares fit, weighted by the Fisher information of the model's logits at
    each input. If the result does worse than minimax tables on the batches, those are kept. The
    model, its gradients and the random state stay as they were. Every run gives the same recipe.

    Args:
        model: Its output is logits, has `.logits`, or starts with them; else it needs `loss`.
        batches: A few, as for `sweep`. They need no labels.
        pieces, degree, kinds, arithmetic, dtype, overrides: As for `Recipe`. The fraction bits that
            a `hardware.Fixed` leaves open are chosen for each table.
        per_layer: Gives each module tables of its own, rather than one for each function.
        loss: `loss(output)` gives a scalar, whose squared gradients are then the weights.
        progress: Whether to show a progress bar, which needs tqdm.

    Raises:
        ValueError: There are no batches, no logits and no `loss`, or NaN in the activations.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.GELU())
    >>> recipe = calibrate(model, [torch.randn(50, 4)], pieces=4, degree=1, progress=False)
    >>> recipe.table("gelu").error
    'l2'
    """
    options = {"arithmetic": arithmetic, "dtype": dtype, "overrides": overrides}
    minimax = Recipe(pieces, degree, kinds=kinds, **options)
    return calibrated(model, batches, [minimax], progress, per_layer, loss)[0]


def calibrated(
    model: torch.nn.Module,
    batches: Iterable[Any],
    recipes: Sequence[Recipe],
    progress: bool,
    per_layer: bool = False,
    loss: Loss | None = None,
) -> list[Recipe]:
    """Each recipe with calibrated tables. Those that differ only in size share their histograms."""
    batches = list(batching.listed(batches))
    if not batches:
        raise ValueError("batches is empty: calibration needs at least one")
    gathered: dict[Any, Histograms] = {}
    candidates = []
    for recipe in recipes:
        if (key := (recipe.kinds, recipe.arithmetic)) not in gathered:
            gathered[key] = _gather(model, batches, recipe, loss, progress)
        for fitter, shows in (_unweighted, False), (_weighted, progress):
            candidates.append(_refitted(recipe, model, gathered[key], per_layer, shows, fitter))

    def change_in_loss(output: Any, exact: Any) -> torch.Tensor:
        return (loss(output).double() - loss(exact).double()).square()  # type: ignore[misc]

    blocks = [block_with(model, c, lambda settings, _: Tables(settings)) for c in candidates]
    measure = measures.measure_of(None if loss is None else change_in_loss)
    with batching.same_noise(model, seed=0):
        means = measures.means(model, batches, blocks, measure, "calibrate: check", progress)
    damage = [mean["kl" if loss is None else "metric"] for mean in means]
    return [candidates[i + (damage[i + 1] < damage[i])] for i in range(0, len(candidates), 2)]


def _gather(
    model: torch.nn.Module, batches: list[Any], recipe: Recipe, loss: Loss | None, progress: bool
) -> Histograms:
    """Runs the exact model forward and backward on each batch."""
    histograms: Histograms = {}

    def tables_of(settings: Settings, module: str) -> Tables:
        tables = GatheringTables(settings, module)
        histograms[module] = tables.histograms
        return tables

    block = block_with(model, recipe, tables_of)
    with (
        batching.evaluating(model),
        batching.same_noise(model, seed=0),
        _frozen(model),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        for batch in batching.with_progress(batches, "calibrate: gather", len(batches), progress):
            with block.entered(alone=True):
                output = batching.run(model, batch)
            result, gradient = _fisher(output, batch) if loss is None else _loss(loss, output)
            if result.requires_grad:
                result.backward(gradient)  # type: ignore[no-untyped-call]
            elif any(histograms.values()):
                raise ValueError(
                    f"the {'loss has' if loss else 'logits have'} no gradient, which calibration "
                    "needs: is something detached, or under torch.no_grad()?"
                )
    return histograms


@contextlib.contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    """Keeps a backward pass from computing, or adding to, the parameters' gradients."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _fisher(output: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits, and a random gradient for them whose covariance is their Fisher information.

    The gradient of a label drawn from the model has the same covariance, but rare labels make it
    noisier.
    """
    logits = measures.logits_of(output, batch)
    if logits is None:
        raise ValueError(f"the model's {type(output).__name__} holds no logits: pass a loss")
    shares = logits.detach().softmax(-1, dtype=torch.float32)
    if shares.sum().isnan():
        raise ValueError("the model's logits hold NaN")
    signs = torch.empty_like(shares, dtype=torch.int8)
    generator = torch.Generator(shares.device).manual_seed(int(torch.randint(2**62, ())))
    noise = shares.sqrt().mul_(signs.random_(2, generator=generator).mul_(2).sub_(1))
    return logits, noise.addcmul_(shares, noise.sum(-1, keepdim=True), value=-1).to(logits.dtype)


def _loss(loss: Loss, output: Any) -> tuple[torch.Tensor, None]:
    value = loss(output)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
        raise ValueError(f"loss gave {found}; expected a tensor of one number")
    if value.isnan():
        raise ValueError("loss gave NaN")
    return value, None


def _refitted(
    recipe: Recipe,
    model: torch.nn.Module,
    histograms: Histograms,
    per_layer: bool,
    progress: bool,
    fitter: Callable[[str, Size, Weight], Table | None],
) -> Recipe:
    """The recipe with the fitter's table for each function and size, or for each module too."""
    patterns = recipe.patterns_in(model)
    groups: dict[tuple[str | None, Size, str], list[Histogram]] = collections.defaultdict(list)
    for module, found in histograms.items():
        settings = recipe.settings(patterns[module])
        for function in found.keys() - settings.own.keys():
            key = module if per_layer else None, settings.fitted.size, function
            groups[key].append(found[function])
    fits: dict[tuple[str | None, Size], dict[str, Table]] = collections.defaultdict(dict)
    keys = sorted(groups, key=lambda key: key[2])
    for module, size, function in batching.with_progress(
        keys, "calibrate: fit", len(keys), progress
    ):
        weight = Weight(groups[module, size, function])
        if not weight.total < float("inf"):
            raise ValueError(f"the gradients at {function} hold NaN or infinity")
        if table := fitter(function, size, weight):
            fits[module, size][function] = table
    if per_layer:
        return recipe.with_tables({}, {str(module): tables for (module, _), tables in fits.items()})

    by_pattern: dict[str | None, dict[str, Table]] = {}
    for pattern in None, *recipe.overrides:
        settings, base = recipe.settings(pattern), recipe.settings(None)
        tables = dict(fits[None, settings.fitted.size])
        if pattern is not None:  # It inherits the tables of the rest, unless it has others.
            inherited = by_pattern[None]
            for function in filter(settings.covers, inherited.keys() - tables.keys()):
                tables[function] = settings.table(function)
            tables = tables if settings.fitted is not base.fitted else {}
        by_pattern[pattern] = {f: t for f, t in tables.items() if f not in settings.own}
    return recipe.with_tables({p: tables for p, tables in by_pattern.items() if tables}, {})


def _unweighted(function: str, size: Size, weight: Weight) -> Table | None:
    """The table that a recipe cannot fit by itself, for want of fraction bits."""
    settled = size._replace(arithmetic=weight.settled(size.arithmetic))
    return None if settled == size else uncalibrated(function, settled)


def _weighted(function: str, size: Size, weight: Weight) -> Table | None:
    if function in _EXACT_ANYWAY or not weight.total:
        return _unweighted(function, size, weight)
    size = size._replace(arithmetic=weight.settled(size.arithmetic))
    options: dict[str, Any] = {"weight": weight}
    if function == "exp" and size.arithmetic == "wide":
        # Fused attention is much quicker if the pieces are copies of one, and little is lost.
        options = {"weight": lambda x: weight(x, size.pieces), "partition": "uniform"}
    return fit(function, error="l2", **options, **size._asdict())
