"""Tables with columns: a table for each channel, vector values, and KAN layers."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import gelu

import pypace
from bench.frameworks import both_passes
from bench.harness import Bench
from bench.peers import compiled
from bench.tables import random_table


def _table(pieces: int, degree: int, columns: int, dtype: str = "float32") -> tuple[Any, Any]:
    coeffs = np.random.default_rng(columns).normal(size=(pieces, degree + 1, columns))
    return coeffs.astype(dtype), random_table(pieces, degree, dtype)[1]


def _gather_and_horner(x: Any, coeffs: Any, interior: Any, column: Any) -> Any:
    """The peer. `column` broadcasts against x."""
    piece, y = torch.bucketize(x.float(), interior, right=True), 0
    for terms in coeffs.unbind(1):
        y = y * x + terms[piece, column]
    return y.to(x.dtype)  # type: ignore[attr-defined]


def _channel_shapes(count: int) -> dict[str, tuple[tuple[int, ...], int]]:
    shapes: dict[str, tuple[tuple[int, ...], int]] = {}
    for channels in (64, 1000, 4096, 16384):
        rest = max(count // channels, 1)
        shapes[f"{channels} last"] = (rest, channels), 1
        shapes[f"{channels} middle"] = (max(rest // 784, 1), channels, min(rest, 784)), 1
        shapes[f"{channels} first"] = (channels, rest), 0
    return shapes | {
        "1001 last": ((count // 1001, 1001), 1),
        "512 of 7x7": ((count // 25088 + 1, 512, 49), 1),
    }


def channels(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "bfloat16"):
        for name, (shape, axis) in _channel_shapes(bench.count(27)).items():
            if bench.wants(case := f"{dtype} {name}"):
                with bench.guard(case):
                    x = bench.normal(int(np.prod(shape)), dtype).view(shape)
                    _channel_rows(bench, case, x, axis)


def _channel_rows(bench: Bench, case: str, x: torch.Tensor, axis: int) -> None:
    parts, is_wide = _table(16, 3, x.shape[axis]), x.dtype == torch.float32
    coeffs, points = (torch.tensor(part, device=bench.device) for part in parts)
    pwpa = partial(pypace.pwpa, coeffs=coeffs, partition_points=points, axis=axis)
    row, target = bench.row(case, "copy", bench.copy_time(x)), 1.15 if is_wide else 1.4
    row.time("Table", partial(pypace.Table(*parts), x, axis=axis), target)
    row.time("pwpa", partial(pwpa, x), target)
    if "compile" in bench.options.peers and case.endswith("4096 last"):
        column = torch.arange(x.shape[1], device=bench.device)
        row.time("compile", partial(compiled(_gather_and_horner), x, coeffs, points[1:-1], column))

    grad = x.flip(0)
    row = bench.row(f"{case}, both passes", "GELU", bench.queued_time(both_passes(gelu, x, grad)))
    seconds = bench.queued_time(both_passes(pwpa, x, grad, [coeffs.requires_grad_()]))
    row.add("coeffs", seconds, 2 if is_wide else 3)


def values(bench: Bench) -> None:
    for columns in (2, 3, 4, 7, 16, 33, 64):
        if not bench.wants(case := f"{columns} values"):
            continue
        parts = _table(64, 3, columns)
        x = bench.normal(bench.count(28) // (columns + 1), "float32")
        row = bench.row(case, "copy", bench.copy_time(bench.normal(bench.count(27), "float32")))
        row.time("Table", partial(pypace.Table(*parts), x), 1.15)
        coeffs, points = (torch.tensor(part, device=bench.device) for part in parts)
        row.time("pwpa", partial(pypace.pwpa, x, coeffs, points), 1.15)
        if "compile" in bench.options.peers and columns == 16:
            arguments = x[:, None], coeffs, points[1:-1], torch.arange(columns, device=x.device)
            row.time("compile", partial(compiled(_gather_and_horner), *arguments))


def narrow_values(bench: Bench) -> None:
    """bfloat16, where the gradient for x moves as many bytes as the values do."""
    for columns in (4, 8, 16, 33, 40, 64):
        if bench.wants(case := f"{columns} values"):
            table, x = (
                pypace.Table(*_table(64, 3, columns)),
                bench.normal(bench.count(28), "bfloat16"),
            )
            row = bench.row(case, "copy", bench.copy_time(x) / 2)
            x = x[: len(x) // (columns + 1)].requires_grad_()
            y = table(x)
            row.time("Table", partial(table, x.detach()), 1.15)
            backward = partial(torch.autograd.grad, y, x, y.detach(), retain_graph=True)
            row.add("backward", bench.queued_time(backward))


def kan(bench: Bench) -> None:
    rows, features = (8, 8) if bench.options.dry_run else (8192, 1024)
    torch.set_float32_matmul_precision("high")
    try:
        for dtype in bench.dtypes("float32", "bfloat16"):
            for pieces in (5, 13, 30, 61):
                if bench.wants(case := f"{dtype} {pieces} pieces"):
                    x = bench.normal(rows * features, dtype).view(rows, features) / 4
                    _kan_row(bench, case, x, pieces)
    finally:
        torch.set_float32_matmul_precision("highest")


def _kan_row(bench: Bench, case: str, x: torch.Tensor, pieces: int) -> None:
    layer = pypace.torch.KANLinear(x.shape[1], x.shape[1], pieces=pieces).to(x)
    seconds = 0.0
    for weight in (layer.base_weight, layer.weight.flatten(1).detach().requires_grad_()):
        inputs = x.repeat(1, weight.shape[1] // x.shape[1])
        product = partial(torch.nn.functional.linear, weight=weight)
        seconds += bench.queued_time(both_passes(product, inputs, x, [weight]))
    step = both_passes(layer, x, x, [*layer.parameters()])
    bench.row(case, "products", seconds).add("KANLinear", bench.clock_time(step), 1.35)


def cpu_values(bench: Bench) -> None:
    from scipy.interpolate import PPoly

    x = np.random.default_rng(0).normal(0, 2, bench.count(18))
    for columns in (3, 16):
        coeffs, points = _table(64, 3, columns, "float64")
        peer = partial(PPoly(coeffs.swapaxes(0, 1), points), x)
        table = pypace.Table(coeffs, points, origins=points[:-1])
        row = bench.row(f"{columns} values", "PPoly", bench.host_time(peer))
        row.add("Table", bench.host_time(partial(table, x)), 0.25)
