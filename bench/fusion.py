"""A table between pointwise steps in torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import pypace
from bench.harness import Bench

SHAPES = (4, 2), (8, 2), (8, 3), (16, 2), (16, 3), (64, 3)


def _time(bench: Bench, inputs: tuple[torch.Tensor, ...], function: Callable[..., Any]) -> float:
    torch.compiler.reset()
    compiled = torch.compile(lambda x, b, y: function(x + b) * 2 + y, fullgraph=True)
    return min(bench.queued_time(partial(compiled, *inputs)) for _ in range(3))


def fused(bench: Bench) -> None:
    """`f(x + b) * 2 + y`, beside the same with PyTorch's GELU and with the table's operator."""
    for dtype in bench.dtypes("float32", "bfloat16"):
        x, y = bench.normal(2 * bench.count(25), dtype).view(2, -1, 4096)
        time = partial(_time, bench, (x, y[0].clone(), y))
        exact = time(functional.gelu)
        # A table of more pieces is never fused, and its operator is no slower for them.
        operator = time(pypace.fit("gelu", pieces=65, degree=1))
        for pieces, degree in bench.shapes(SHAPES):
            if bench.wants(case := f"{dtype} {pieces}x{degree}"):
                row = bench.row(case, "GELU", exact)
                target = 1.15 if pieces <= 8 else 1.4 if pieces <= 16 else operator / exact
                row.add("Table", time(pypace.fit("gelu", pieces=pieces, degree=degree)), target)
                row.add("operator", operator)
