"""Whole language models on tables, by the clock, beside the exact model with fused attention."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from bench.harness import Bench
from pypace.torch import Recipe, approximate, convert, restore

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
TINY: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
NEW_TOKENS = 32
MEMORY_TARGET = 1.15


class Case(NamedTuple):
    work: str
    rows: int
    length: int
    target: float
    block_target: float | None = None
    """For `approximate`, which is timed only where it has one."""


GPU_CASES = [
    Case("forward", 8, 512, 1.2),
    Case("forward", 4, 2048, 1.25),
    Case("forward", 1, 8192, 1.4),
    Case("forward", 1, 32768, 1.8),
    Case("generate", 1, 128, 1.15, 1.6),
    Case("training step", 2, 2048, 1.4),
    Case("compiled", 4, 2048, 1.3),
]
CPU_CASES = [Case("forward", 1, 2048, 1.4), Case("generate", 1, 16, 1.15)]


def llama(bench: Bench) -> None:
    """A Llama of a billion random weights in bfloat16."""
    _compare(bench, _build(bench, LLAMA, bench.device).bfloat16(), GPU_CASES)


def small_model(bench: Bench) -> None:
    """SmolLM2-135M's architecture with random weights in float32, on the CPU."""
    _compare(bench, _build(bench, SMOLLM2, "cpu"), CPU_CASES)


def _build(bench: Bench, sizes: dict[str, Any], device: str) -> Any:
    import transformers

    torch.manual_seed(0)
    options: dict[str, Any] = {"max_position_embeddings": 32768, "attn_implementation": "sdpa"}
    config = transformers.LlamaConfig(**(TINY if bench.options.dry_run else sizes), **options)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).eval()


def _compare(bench: Bench, model: Any, cases: list[Case]) -> None:
    recipe = Recipe(pieces=8, degree=2)

    @contextlib.contextmanager
    def converted() -> Iterator[None]:
        convert(model, recipe)
        try:
            yield
        finally:
            restore(model)

    for case in cases:
        if not bench.wants(name := f"{case.work}, {case.rows} x {case.length}"):
            continue
        shape = case.rows, 8 if bench.options.dry_run else case.length
        work = _work(
            case.work, model, torch.randint(model.config.vocab_size, shape).to(model.device)
        )
        with bench.guard(name):
            seconds, peak = _measure(bench, work, model.device)
            with converted():
                our_seconds, our_peak = _measure(bench, work, model.device)
            # The exact model runs on both sides, since a disturbed baseline would flatter us.
            if case.work != "compiled":
                seconds = min(seconds, _measure(bench, work, model.device)[0])
            row = bench.row(name, "exact", seconds)
            row.add("converted", our_seconds, case.target)
            if peak:  # A row holds times, so this ratio goes in as one.
                row.add("its peak memory", seconds * our_peak / peak, MEMORY_TARGET)
            if case.block_target:
                with approximate(model, recipe=recipe):
                    row.add(
                        "approximate", _measure(bench, work, model.device)[0], case.block_target
                    )


def _work(name: str, model: Any, tokens: torch.Tensor) -> Callable[[], Any]:
    if name == "training step":

        def step() -> None:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            model.zero_grad()

        return step
    if name == "generate":
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return lambda: model.generate(tokens, do_sample=False, pad_token_id=0, **counts)
    forward = torch.compile(model, fullgraph=True) if name == "compiled" else model
    return torch.no_grad()(lambda: forward(tokens, use_cache=False))


def _measure(bench: Bench, work: Callable[[], Any], device: torch.device) -> tuple[float, int]:
    """The fastest run's seconds, host time included, and on a GPU the peak memory in bytes."""
    on_gpu = device.type == "cuda"

    def run() -> float:
        start = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    run()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = [run()]
    while len(times) < bench.options.repeats and sum(times) < (1 if on_gpu else 5):
        times.append(run())
    return min(times), torch.cuda.max_memory_allocated() if on_gpu else 0
