"""Row operations, the gate, and a whole model."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

import pypace
from bench.frameworks import both_passes
from bench.harness import Bench
from pypace._binding import check, ffi, lib

WIDTHS = (128, 197, 768, 1000, 1024, 1500, 2049, 4096, 5001, 8192, 16383, 16384)
VOCABULARIES = (32_000, 50_257, 128_256, 262_144, 2**20)

_fit = cache(pypace.fit)


def row_operations(width: int) -> dict[str, tuple[Callable[..., Any], Callable[..., Any], int]]:
    """Ours, PyTorch's, and how many vectors each takes after x."""
    exp, reciprocal, rsqrt = (_fit(name) for name in ("exp", "reciprocal", "rsqrt"))
    return {
        "softmax": (
            partial(pypace.softmax, exp=exp, reciprocal=reciprocal),
            partial(functional.softmax, dim=-1),
            0,
        ),
        "layer_norm": (
            partial(pypace.layer_norm, rsqrt=rsqrt),
            lambda x, weight, bias: functional.layer_norm(x, [width], weight, bias),
            2,
        ),
        "rms_norm": (
            partial(pypace.rms_norm, rsqrt=rsqrt),
            lambda x, weight: functional.rms_norm(x, [width], weight, 1e-6),
            1,
        ),
    }


def rows_of(flat: torch.Tensor, width: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """As many rows as the elements fill, and two vectors of their width."""
    return flat[: len(flat) // width * width].view(-1, width), [
        flat[:width].clone(),
        flat[-width:].clone(),
    ]


def training_step(
    function: Callable[..., Any], x: torch.Tensor, others: Sequence[torch.Tensor]
) -> Callable[[], Any]:
    """Forward and backward through `function(x, *others)`, with the gradients of every input."""
    others = [other.detach().requires_grad_() for other in others]
    return both_passes(lambda x: function(x, *others), x, x.flip(0), others)


def rows(bench: Bench) -> None:
    """A target is 1.25 copies, or PyTorch's exact operator where that is quicker."""
    for dtype in bench.dtypes("float32", "bfloat16"):
        flat = bench.normal(max(bench.count(27), max(WIDTHS)), dtype)
        for width in WIDTHS:
            if not bench.wants(case := f"{dtype} width {width}"):
                continue
            x, vectors = rows_of(flat, width)
            row = bench.row(case, "copy", bench.copy_time(flat) * x.numel() / len(flat))
            for name, (ours, exact, count) in row_operations(width).items():
                seconds = bench.time(partial(exact, x, *vectors[:count]))
                target = min(1.25, seconds / row.baseline_seconds)
                row.time(name, partial(ours, x, *vectors[:count]), target)
                row.add(f"torch {name}", seconds)


def training(bench: Bench) -> None:
    """Forward and backward, with the gradients of every input, in GPU time."""

    def compare(
        case: str,
        functions: Sequence[Callable[..., Any]],
        x: torch.Tensor,
        others: Sequence[torch.Tensor],
        target: float,
    ) -> None:
        if not bench.wants(case):
            return
        with bench.guard(case):
            ours, exact = (bench.queued_time(training_step(f, x, others)) for f in functions)
            bench.row(case, "PyTorch", exact).add("pypace", ours, target)

    silu = _fit("silu")
    gated = (lambda x, up: silu(x, gate=up)), (lambda x, up: functional.silu(x) * up)
    for dtype in bench.dtypes("float32", "bfloat16"):
        flat = bench.normal(max(bench.count(26), max(WIDTHS)), dtype)
        for width in (128, 197, 1024, 2049, 4096, 16384):
            x, vectors = rows_of(flat, width)
            for name, (ours, exact, count) in row_operations(width).items():
                compare(f"{dtype} {name} width {width}", (ours, exact), x, vectors[:count], 1.0)
        compare(f"{dtype} gate", gated, flat, [flat.flip(0)], 0.8)


def vocabulary(bench: Bench) -> None:
    """Softmax on wide rows, in GPU time."""
    for dtype in bench.dtypes("float32", "bfloat16"):
        flat = bench.normal(max(bench.count(29), max(VOCABULARIES)), dtype)
        for width in VOCABULARIES:
            ours, exact, _ = row_operations(width)["softmax"]
            for count in sorted({min(count, len(flat) // width) for count in (1, 64, 4096)}):
                if bench.wants(case := f"{dtype} {count} x {width}"):
                    x = flat[: count * width].view(count, width)
                    row = bench.row(case, "PyTorch", bench.queued_time(partial(exact, x)))
                    row.add("softmax", bench.queued_time(partial(ours, x)), 1.0)


def gate(bench: Bench) -> None:
    table = pypace.fit("silu")
    for dtype in bench.dtypes("float32", "bfloat16"):
        both = bench.normal(2 * bench.count(27), dtype)
        halves = {"two arrays": both.chunk(2), "halves of rows": both.view(-1, 8192).chunk(2, 1)}
        for name, (x, g) in halves.items():
            if bench.wants(case := f"{dtype} {name}"):
                row = bench.row(case, "torch.mul", bench.fastest(partial(torch.mul, x, g)))
                row.time("Table", partial(table, x, gate=g), 1.05)
                row.time("silu, then mul", partial(lambda x, g: functional.silu(x) * g, x, g))


def small_gpus(bench: Bench) -> None:
    """16-bit hardware tables, with shared memory capped as on Turing and on Ada."""
    for dtype in bench.dtypes("float16", "bfloat16"):
        x = bench.normal(bench.count(28), dtype)
        for name in ("gelu", "rsqrt"):
            if not bench.wants(case := f"{dtype} {name}"):
                continue
            table = pypace.fit(name, pieces=16, degree=2, arithmetic="pace", dtype=dtype)
            row = bench.row(case, "copy", bench.copy_time(x))
            for kilobytes in (64, 99, 0):
                if bench.on_gpu:
                    check(lib.pace_restrict_gpus(ffi.NULL, kilobytes << 10))
                row.time(f"{kilobytes} KB" if kilobytes else "no cap", partial(table, x), 1.5)


def model(bench: Bench) -> None:
    import transformers

    from pypace.torch import approximate

    settings: dict[str, Any] = {"n_layer": 1, "n_embd": 24} if bench.options.dry_run else {}
    for attention, target in (("eager", 1.15), ("sdpa", None)):
        settings["attn_implementation"] = attention
        config = transformers.GPT2Config(use_cache=False, **settings)
        with torch.device(bench.device):
            gpt2 = transformers.GPT2LMHeadModel(config).eval()
            shape = (1, 8) if bench.options.dry_run else (8, 1024)
            tokens = torch.randint(config.vocab_size, shape)
        for dtype in bench.dtypes("float32", "bfloat16"):
            forward = partial(gpt2.to(getattr(torch, dtype)), tokens)
            case = f"{dtype} GPT-2, {attention}, 8 x 1024 tokens"
            with torch.no_grad(), bench.guard(case):
                row = bench.row(case, "exact", bench.fastest(forward))
                with approximate(gpt2, pieces=16, degree=2):
                    row.add("approximate", bench.fastest(forward), target)
