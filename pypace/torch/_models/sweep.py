"""`sweep`: how far a model's output moves, over pieces, degrees and kinds."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from pypace._table import Table
from pypace.torch._models.approximate import approximate, checked_kinds
from pypace.torch._models.report import KINDS, Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SETTINGS = ("pieces", "degree", "kinds")
_CHUNK_ELEMENTS = 2**22  # of logits in float64 at a time


class Sweep(list[dict[str, Any]]):
    """A list of records, one for each setting, which `pandas.DataFrame` takes as it is.

    >>> records = sweep(torch.nn.GELU(), [torch.randn(5, 4)], 8, 2, progress=False)
    >>> list(records[0])
    ['pieces', 'degree', 'kinds', 'kl', 'top1']
    >>> figure = records.plot("top1")  # doctest: +SKIP
    """

    def plot(self, column: str | None = None) -> Figure:
        """A column (the first measure by default) over pieces, a line for each degree and kinds."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plotting needs matplotlib: pip install 'pypace[plot]'") from error

        measures = [name for name in self[0] if name not in _SETTINGS]
        column = measures[0] if column is None else column
        if column not in measures:
            raise ValueError(f"column is {column!r}; expected one of {', '.join(measures)}")
        lines = collections.defaultdict(list)
        for record in self:
            label = f"degree {record['degree']}, {record['kinds']}"
            lines[label].append((record["pieces"], record[column]))
        figure, axes = pyplot.subplots(layout="constrained")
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


class _Cloning(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, too."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def _run(model: torch.nn.Module, batch: Any) -> Any:
    """On a copy of the batch, which an in-place activation or a cache would change between runs."""
    copies: dict[int, Any] = {id(module): module for module in model.modules()}

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.clone()
        try:
            with _Cloning():
                return copy.deepcopy(value, copies)
        except Exception:  # such as an open file, which the runs then share
            return value

    batch = tree_map(copied, dict(batch) if isinstance(batch, Mapping) else batch)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _logits(output: Any, batch: Any) -> torch.Tensor:
    """One row for each position that is not padding."""
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):
        logits = logits.get("logits", list(logits.values()))
    if isinstance(logits, tuple | list):  # a loss may come first
        logits = next((item for item in logits if torch.is_tensor(item) and item.ndim), None)
    if not isinstance(logits, torch.Tensor) or logits.ndim == 0:
        raise TypeError(f"the model's {type(output).__name__} holds no logits: pass a metric")
    if logits.shape[-1] == 1:  # the odds of yes against no; a softmax of it is always 1
        logits = torch.cat([torch.zeros_like(logits), logits], -1)
    mask = None
    if isinstance(batch, Mapping):
        has_decoder = "decoder_input_ids" in batch or hasattr(output, "encoder_last_hidden_state")
        mask = batch.get("decoder_attention_mask" if has_decoder else "attention_mask")
    if mask is not None and mask.ndim == 2 and logits.ndim == 3 and batch.get("past_key_values"):
        mask = mask[:, -logits.shape[1] :]  # it covers earlier tokens too
    if mask is not None and mask.shape == logits.shape[:-1]:
        return logits[mask.bool()]
    return logits.reshape(-1, logits.shape[-1])


def _compare_logits(output: Any, exact: Any, batch: Any) -> tuple[dict[str, float], int]:
    """The sums of KL(exact || approximate) and of top-1 agreement, and the count of positions."""
    ours, theirs = _logits(output, batch), _logits(exact, batch)
    rows, divergence = max(1, _CHUNK_ELEMENTS // ours.shape[-1]), 0.0
    for chunks in zip(torch.split(ours, rows), torch.split(theirs, rows), strict=True):
        log_q, log_p = (chunk.double().log_softmax(-1) for chunk in chunks)
        divergence += float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum())
    agreeing = (ours.argmax(-1) == theirs.argmax(-1)) & ~ours.isnan().any(-1)
    sums = {"kl": divergence, "top1": float(agreeing.sum())}
    if getattr(exact, "loss", None) is not None:
        sums["loss_change"] = (float(output.loss) - float(exact.loss)) * len(ours)
    return sums, len(ours)


def _listed(values: Any, name: str) -> list[Any]:
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    listed = [values] if is_single else list(values)
    if not listed:
        raise ValueError(f"{name} is empty")
    return listed


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Dropout would swamp the differences."""
    training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, was_training in training.items():
            if module.training != was_training:
                module.train(was_training)  # which may do more, such as unmerge LoRA's weights
        for module, was_training in training.items():
            module.training = was_training


def _same_noise(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Rewinds the generators afterwards, for models that draw random numbers even in eval mode."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    return torch.random.fork_rng(list(gpus))


def _steps(steps: Iterable[Any], total: int | None, progress: bool) -> Iterable[Any]:
    if progress:
        with contextlib.suppress(ImportError):
            from tqdm.auto import tqdm

            steps = tqdm(steps, "sweep", total, unit="run")
    return steps


def sweep(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pieces: int | Iterable[int] = (4, 8, 16, 32),
    degree: int | Iterable[int] = (1, 2, 3),
    *,
    kinds: str | Iterable[str | Iterable[str]] = "all",
    metric: Callable[[Any, Any], Any] | None = None,
    tables: Mapping[str, Table] | None = None,
    arithmetic: str = "wide",
    dtype: Any = None,
    progress: bool = True,
) -> Sweep:
    """Compares the model under `approximate` with the exact one, for every combination.

    The model runs in eval mode without gradients, and is left as it was.

    Args:
        model: Its output is logits, has `.logits`, or starts with them.
        batches: Each is a tensor, a tuple of arguments or a mapping of keyword arguments. They are
            read once.
        pieces: The piece counts to try.
        degree: The degrees to try.
        kinds: The choices to try, each "all", one kind, or several in a tuple.
        metric: `metric(output, exact_output)` gives a number or a mapping of them, which is
            averaged over the batches and replaces "kl" and "top1".
        tables, arithmetic, dtype: As for `approximate`.
        progress: Whether to show a progress bar, which needs tqdm.

    Returns:
        A list of records with a `plot` method. Each has "pieces", "degree" and "kinds"; "kl", the
        mean KL divergence from the exact distribution in nats; and "top1", the fraction of
        positions with the same best class. Positions that an "attention_mask" hides do not count.
        If the output has a `.loss`, "loss_change" is the mean of its rise.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.GELU())
    >>> coarse, fine = sweep(model, [torch.randn(50, 4)], [4, 16], [2], progress=False)
    >>> fine["kl"] < coarse["kl"]
    True
    """
    choices = [checked_kinds(choice) for choice in _listed(kinds, "kinds")]
    settings = list(
        itertools.product(_listed(pieces, "pieces"), _listed(degree, "degree"), choices)
    )
    batches = [batches] if isinstance(batches, torch.Tensor | Mapping) else batches
    options: dict[str, Any] = {"tables": tables, "arithmetic": arithmetic, "dtype": dtype}
    sums: list[dict[str, float]] = [collections.defaultdict(float) for _ in settings]
    counts = [0] * len(settings)
    idle = {chosen: Report() for chosen in choices if chosen}  # until something is replaced

    def runs() -> Iterator[tuple[Any, Any, int]]:
        for batch in batches:
            # With no kinds it is exact, but off the fast paths that treat padding differently.
            with _same_noise(model), approximate(model, kinds=()):
                exact = _run(model, batch)
            yield from ((batch, exact, index) for index in range(len(settings)))

    total = len(batches) * len(settings) if isinstance(batches, Sized) else None
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    with _evaluating(model):
        for batch, exact, index in _steps(runs(), total, progress):
            piece_count, power, chosen = settings[index]
            with _same_noise(model):
                with approximate(model, piece_count, power, kinds=chosen, **options) as report:
                    output = _run(model, batch)
                if metric is None:
                    measures, count = _compare_logits(output, exact, batch)
                else:
                    value, count = metric(output, exact), 1
                    measures = dict(value) if isinstance(value, Mapping) else {"metric": value}
            if any(report.replaced.values()):
                idle.pop(chosen, None)
            elif chosen in idle:
                idle[chosen] = report
            for name, value in measures.items():
                sums[index][name] += float(value)
            counts[index] += count
    if not counts[0]:
        raise ValueError("batches is empty")
    for chosen, report in idle.items():
        message = f"no {' or '.join(chosen)} was approximated, so those records measure nothing"
        warnings.warn(f"{message}\n{report}", stacklevel=2)

    records = Sweep()
    for (piece_count, power, chosen), measures, count in zip(settings, sums, counts, strict=True):
        label = "all" if chosen == KINDS else "+".join(chosen) or "none"
        means = {name: value / count for name, value in measures.items()}
        records.append({"pieces": int(piece_count), "degree": int(power), "kinds": label, **means})
    return records
