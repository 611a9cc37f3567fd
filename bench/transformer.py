"""Row operations, the gate, and a whole model."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

import pypace
from bench.harness import Bench

WIDTHS = (128, 197, 768, 1000, 1024, 2049, 4096, 5001, 8192, 16383, 16384)


def rows(bench: Bench) -> None:
    """A target is 1.25 copies, or PyTorch's exact operator where that is quicker."""
    exp, reciprocal, rsqrt = (pypace.fit(name) for name in ("exp", "reciprocal", "rsqrt"))
    for dtype in bench.dtypes("float32", "bfloat16"):
        flat = bench.normal(max(bench.count(27), max(WIDTHS)), dtype)
        for width in WIDTHS:
            if not bench.wants(case := f"{dtype} width {width}"):
                continue
            x = flat[: len(flat) // width * width].view(-1, width)
            weight, bias = flat[:width].clone(), flat[-width:].clone()
            operations = {
                "softmax": (
                    partial(pypace.softmax, x, exp=exp, reciprocal=reciprocal),
                    partial(functional.softmax, x, -1),
                ),
                "layer_norm": (
                    partial(pypace.layer_norm, x, weight, bias, rsqrt=rsqrt),
                    partial(functional.layer_norm, x, [width], weight, bias),
                ),
                "rms_norm": (
                    partial(pypace.rms_norm, x, weight, rsqrt=rsqrt),
                    partial(functional.rms_norm, x, [width], weight, 1e-6),
                ),
            }
            row = bench.row(case, "copy", bench.copy_time(flat) * x.numel() / len(flat))
            for name, (ours, exact) in operations.items():
                seconds = bench.time(exact)
                row.time(name, ours, min(1.25, seconds / row.baseline_seconds))
                row.add(f"torch {name}", seconds)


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
