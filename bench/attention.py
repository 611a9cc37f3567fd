"""Attention on tables beside PyTorch's own."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import pypace
from bench.harness import Bench
from pypace.torch import attention

Attention = Callable[..., torch.Tensor]
sdpa: Attention = torch.nn.functional.scaled_dot_product_attention

# Batch, heads and tokens.
SIZES = (8, 12, 1024), (2, 32, 4096), (1, 8, 32768)
# Batch, heads, key heads and head size.
DECODING_SIZES = (1, 32, 8, 64), (1, 32, 8, 128), (1, 32, 32, 128), (8, 32, 8, 64), (1, 8, 1, 128)


def on_tables(pieces: int = 8, degree: int = 2, **options: Any) -> Attention:
    names = "exp", "reciprocal"
    exp, reciprocal = (pypace.fit(name, pieces=pieces, degree=degree, **options) for name in names)
    return partial(attention, exp=exp, reciprocal=reciprocal)


def _with_backend(backend: SDPBackend, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend if tensors[0].is_cuda else SDPBackend.MATH):
        return sdpa(*tensors, **options)


def _inputs(bench: Bench, dtype: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    if bench.options.dry_run:
        shapes = tuple((1, heads, min(tokens, 8), 8) for _, heads, tokens, _ in shapes)
    return [torch.randn(s, dtype=getattr(torch, dtype), device=bench.device) for s in shapes]


def _step(function: Attention, inputs: list[torch.Tensor], backward: bool, **options: Any) -> None:
    leaves = [tensor.detach().requires_grad_(backward) for tensor in inputs]
    result = function(*leaves, **options)
    if backward:
        torch.autograd.grad(result, leaves, inputs[0])


def _peak_bytes(call: Callable[[], Any], inputs: list[torch.Tensor]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before + sum(tensor.nbytes for tensor in inputs)


def fused(bench: Bench) -> None:
    """A subject is named for its pieces and degree. The units have 8 and 16 quadratics."""
    flash = partial(_with_backend, SDPBackend.FLASH_ATTENTION)
    subjects = {  # With the targets of the forward pass, and of both.
        "cuDNN": (partial(_with_backend, SDPBackend.CUDNN_ATTENTION), None, None),
        "8x2": (on_tables(), 1.4, 1.6),
        "16x3": (on_tables(16, 3), 1.4, 1.6),
        "8x2 bfloat16": (on_tables(dtype="bfloat16"), 1.4, 1.6),
        "bfloat16 unit": (on_tables(arithmetic="pace", dtype="bfloat16"), 2.0, 1.6),
        "float16 unit": (on_tables(16, arithmetic="pace", dtype="float16"), 2.0, 1.6),
        "fixed point": (on_tables(arithmetic=pypace.hardware.Fixed(y=16)), 2.0, 1.6),
    }
    memory = []
    choices = bench.dtypes("bfloat16"), (False, True), (64, 128), SIZES, (False, True)
    for dtype, backward, width, size, is_causal in itertools.product(*choices):
        passes = "both passes" if backward else "forward"
        case = f"{dtype} {passes} {'x'.join(map(str, size))}x{width}{' causal' * is_causal}"
        if not bench.wants(case):
            continue
        inputs = _inputs(bench, dtype, *[(*size, width)] * 3)
        step = partial(_step, inputs=inputs, backward=backward, is_causal=is_causal)
        row = bench.row(case, "FlashAttention-2", bench.queued_time(partial(step, flash)))
        for name, (function, *targets) in subjects.items():
            with row.guard(name):
                row.add(name, bench.queued_time(partial(step, function)), targets[backward])
        if bench.on_gpu:
            functions = subjects["8x2"][0], sdpa
            ours, theirs = (_peak_bytes(partial(step, f), inputs) for f in functions)
            memory.append(ours / theirs)
    if memory:
        bench.note(f"peak memory is {min(memory):.2f} to {max(memory):.2f} of sdpa's (target 1.2)")


def decoding(bench: Bench) -> None:
    """One query on 32,768 keys: by the clock, and on the GPU alone."""
    ours = on_tables()
    for dtype, (batch, heads, key_heads, width) in itertools.product(
        bench.dtypes("bfloat16"), DECODING_SIZES
    ):
        keys = batch, key_heads, 32768, width
        inputs = _inputs(bench, dtype, (batch, heads, 1, width), keys, keys)
        for how, timer in {"clock": bench.clock_time, "graph": bench.graph_time}.items():
            if bench.wants(case := f"{dtype} {batch}x{heads}/{key_heads}x{width} {how}"):
                exact = timer(partial(sdpa, *inputs, enable_gqa=True))
                row = bench.row(case, "sdpa", exact)
                row.add("8x2", timer(partial(ours, *inputs, enable_gqa=True)), 1.25)


def general(bench: Bench) -> None:
    """float32, beside all the scores at once, which a backward pass need not compute again."""
    exp, reciprocal = (pypace.fit(name, pieces=8, degree=2) for name in ("exp", "reciprocal"))

    def at_once(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> Any:
        scores = q / 8 @ k.mT
        if is_causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
            scores = torch.where(seen, scores, -torch.inf)
        return pypace.softmax(scores, exp=exp, reciprocal=reciprocal) @ v

    sizes = SIZES[:2] if bench.on_gpu else [(1, 9, 512), (1, 9, 2048)]
    for size, backward, is_causal in itertools.product(sizes, (False, True), (False, True)):
        passes = "both passes" if backward else "forward"
        if bench.wants(case := f"{passes} {'x'.join(map(str, size))}x64{' causal' * is_causal}"):
            inputs = _inputs(bench, "float32", *[(*size, 64)] * 3)
            step = partial(_step, inputs=inputs, backward=backward, is_causal=is_causal)
            row = bench.row(case, "all scores at once", bench.fastest(partial(step, at_once)))
            row.time("blocks", partial(step, partial(attention, exp=exp, reciprocal=reciprocal)))
            row.time("sdpa", partial(step, sdpa))
