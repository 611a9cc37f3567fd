"""How far a model's output on tables is from its exact output."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch

from pypace.torch._models import batches as batching
from pypace.torch._models.approximate import block_with
from pypace.torch._models.entries import Block
from pypace.torch._models.recipe import Recipe
from pypace.torch._models.tables import Tables

_CHUNK_ELEMENTS = 2**22  # Logits are compared in float64, this many at a time.

Metric = Callable[[Any, Any], Any]
Measure = Callable[[Any, Any, Any], tuple[Mapping[str, Any], int]]
"""Takes an output, the exact output and the batch. Gives named sums, and their count of terms."""


def _fields(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()  # type: ignore[no-any-return]
    return {} if torch.is_tensor(output) else getattr(output, "__dict__", {})


def _first_tensor(value: Any) -> torch.Tensor | None:
    """The first that is more than one number: a loss may come before it."""
    return next((tensor for tensor in batching.tensors_in(value) if tensor.ndim), None)


def _named(output: Any, word: str) -> torch.Tensor | None:
    return _first_tensor([value for name, value in _fields(output).items() if word in str(name)])


def logits_of(output: Any, batch: Any) -> torch.Tensor | None:
    """The logits, one row for each position that is not padding. None if the output has none."""
    logits = _first_tensor(getattr(output, "logits", _fields(output).get("logits")))
    if logits is None:
        logits = _named(output, "logits")
    if logits is None and _named(output, "hidden_state") is None:
        logits = _first_tensor(output)
    if logits is None:
        return None
    if logits.shape[-1] == 1:  # These are the odds of yes against no, whose softmax is always 1.
        logits = torch.cat([torch.zeros_like(logits), logits], -1)
    return _without_padding(logits, output, batch)


def _without_padding(values: torch.Tensor, output: Any, batch: Any) -> torch.Tensor:
    mask = None
    if isinstance(batch, Mapping):
        has_decoder = "decoder_input_ids" in batch or hasattr(output, "encoder_last_hidden_state")
        mask = batch.get("decoder_attention_mask" if has_decoder else "attention_mask")
    if mask is not None and mask.ndim == 2 and values.ndim == 3 and batch.get("past_key_values"):
        mask = mask[:, -values.shape[1] :]  # It covers earlier tokens too.
    if mask is not None and mask.shape == values.shape[:-1]:
        return values[mask.bool()]
    return values.reshape(-1, values.shape[-1])


def compare(output: Any, exact: Any, batch: Any) -> tuple[dict[str, float], int]:
    """The default `Measure`: "kl" and "top1" of logits, or "error" of hidden states."""
    ours, theirs = logits_of(output, batch), logits_of(exact, batch)
    if ours is None or theirs is None:
        return _compare_hidden_states(output, exact, batch)
    rows, divergence = max(1, _CHUNK_ELEMENTS // ours.shape[-1]), 0.0
    for chunks in zip(torch.split(ours, rows), torch.split(theirs, rows), strict=True):
        log_q, log_p = (chunk.log_softmax(-1, dtype=torch.float64) for chunk in chunks)
        divergence += float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum())
    agreeing = (ours.argmax(-1) == theirs.argmax(-1)) & ~ours.isnan().any(-1)
    sums = {"kl": divergence, "top1": float(agreeing.sum())}
    if getattr(exact, "loss", None) is not None:
        sums["loss_change"] = (float(output.loss) - float(exact.loss)) * len(ours)
    return sums, len(ours)


def _compare_hidden_states(output: Any, exact: Any, batch: Any) -> tuple[dict[str, float], int]:
    states = [_named(one, "hidden_state") for one in (output, exact)]
    if states[0] is None:
        raise TypeError(f"the model's {type(output).__name__} holds no logits: pass a metric")
    ours, theirs = (_without_padding(s, exact, batch).double() for s in states if s is not None)
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-300)
    return {"error": float(errors.sum())}, len(errors)


def measure_of(metric: Metric | None) -> Measure:
    """The `Measure` that averages a user's metric over the batches, or else the default."""
    if metric is None:
        return compare

    def measure(output: Any, exact: Any, _: Any) -> tuple[Mapping[str, Any], int]:
        value = metric(output, exact)
        return value if isinstance(value, Mapping) else {"metric": value}, 1

    return measure


def means(
    model: torch.nn.Module,
    batches: Iterable[Any],
    blocks: Sequence[Block],
    measure: Measure,
    name: str,
    progress: bool,
) -> list[dict[str, float]]:
    """The mean measures of the model in each block. The batches are read once."""
    batches = batching.listed(batches)
    # With no kinds it is exact, but off the fast paths that treat padding differently.
    exact_block = block_with(model, Recipe(kinds=()), lambda settings, _: Tables(settings))
    sums: list[dict[str, float]] = [collections.defaultdict(float) for _ in blocks]
    counts = [0] * len(blocks)

    def output_in(block: Block, batch: Any) -> Any:
        with batching.same_noise(model), block.entered(alone=True):
            return batching.run(model, batch)

    def runs() -> Iterator[tuple[Any, Any, int]]:
        for batch in batches:
            exact = output_in(exact_block, batch)
            yield from ((batch, exact, index) for index in range(len(blocks)))

    total = len(batches) * len(blocks) if isinstance(batches, Sized) else None
    with batching.evaluating(model):
        for batch, exact, index in batching.with_progress(runs(), name, total, progress):
            output = output_in(blocks[index], batch)
            with batching.same_noise(model):
                measures, count = measure(output, exact, batch)
            for key, value in measures.items():
                sums[index][key] += float(value)
            counts[index] += count
    if not all(counts):
        raise ValueError("batches is empty")
    return [{k: v / count for k, v in s.items()} for s, count in zip(sums, counts, strict=True)]
