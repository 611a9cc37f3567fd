"""Evaluating large arrays on the GPU."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

import pypace
from bench.harness import Bench, Row
from bench.options import Shape
from bench.peers import time_peers
from bench.tables import (
    DECADES,
    HEADLINE_SHAPES,
    SPACINGS,
    copy_target,
    on_device,
    random_table,
    ways_to_call,
)

WAYS = ("AoS", "SoA", "Table")
SPEED_UP_TARGETS = {"float32": 3, "float16": 5}
SWEPT_SHAPES = {
    "float32": [
        *[(1, 0), (7, 2), (33, 4), (100, 5), (255, 6), (256, 7)],
        *[(97, 9), (200, 12), (256, 15), (513, 1), (1500, 2), (2048, 3)],
        *[(300, 4), (777, 7), (1999, 10), (2048, 15)],
    ],
    "float16": [(7, 2), (256, 7), (2048, 15)],
    "bfloat16": [(33, 4), (1999, 10)],
    "float64": [(7, 2), (100, 5), (256, 3), (255, 6), (256, 7)],
}


def _compare(bench: Bench, dtype: str, shapes: Sequence[Shape]) -> dict[Shape, tuple[Row, float]]:
    """A row for each shape. Returns those in which a peer ran, with the best peer's time."""
    x, compared = bench.normal(bench.count(28), dtype), {}
    for pieces, degree in shapes:
        if not bench.wants(case := f"{dtype} {pieces}x{degree}"):
            continue
        with bench.guard(case):
            row, table = (
                bench.row(case, "copy", bench.copy_time(x)),
                random_table(pieces, degree, dtype),
            )
            for way, function in ways_to_call(table, bench.device).items():
                row.time(way, partial(function, x), copy_target(dtype, pieces, degree))
            row.time("host", partial(pypace.pwpa, x, *table))
            if "base" in bench.options.peers and pieces <= 2048:
                row.time("base", partial(pypace.pwpa_base, x, *on_device(table, bench.device)))
            if best := time_peers(bench, row, x, table):
                compared[pieces, degree] = row, best
    return compared


def _against_best_peer(bench: Bench, row: Row, best: float, speed_up: float | None) -> None:
    against = bench.row(row.case, "best peer", best)
    for way in WAYS:
        against.add(way, row.seconds[way], speed_up and 1 / speed_up)


def beside_peers(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "float16"):
        compared = _compare(bench, dtype, bench.shapes(HEADLINE_SHAPES))
        if not compared:
            continue
        with bench.guard(f"{dtype} speed-up"):
            mean = statistics.geometric_mean
            means = bench.row(
                f"{dtype} geometric mean", "best peer", mean(b for _, b in compared.values())
            )
            headline = list(compared) == HEADLINE_SHAPES and dtype in SPEED_UP_TARGETS
            for way in WAYS:
                seconds = mean(row.seconds[way] for row, _ in compared.values())
                means.add(way, seconds, 1 / SPEED_UP_TARGETS[dtype] if headline else None)
            gains = (f"{way} {means.baseline_seconds / means.seconds[way]:.2f}x" for way in WAYS)
            bench.note(f"{dtype} geometric-mean speed-up over the best peer: {', '.join(gains)}")


def large_tables(bench: Bench) -> None:
    shapes = bench.shapes([(2048, 15), (65536, 3), (64, 40)])
    for dtype in bench.dtypes("float32"):
        for shape, (row, best) in _compare(bench, dtype, shapes).items():
            _against_best_peer(bench, row, best, 3 if copy_target(dtype, *shape) else 2)


def sweep(bench: Bench) -> None:
    """Log-spaced points get x spread over the same decades, so that every piece is hit."""
    for dtype in bench.dtypes(*SWEPT_SHAPES):
        x = bench.normal(bench.count(28), dtype)
        spread = torch.pow(10, torch.empty_like(x).uniform_(*DECADES))
        columns = {spacing: (spacing, spread if spacing == "log" else x) for spacing in SPACINGS}
        columns |= {"odd": ("uneven", x[:-3]), "shifted": ("uneven", x[1:])}
        for pieces, degree in bench.shapes(SWEPT_SHAPES[dtype]):
            with bench.guard(case := f"{dtype} {pieces}x{degree}"):
                tables = {each: random_table(pieces, degree, dtype, each) for each in SPACINGS}
                ways = {each: ways_to_call(table, bench.device) for each, table in tables.items()}
                for way in (way for way in WAYS if bench.wants(f"{case} {way}")):
                    row = bench.row(f"{case} {way}", "copy", bench.copy_time(x))
                    for name, (spacing, values) in columns.items():
                        call = partial(ways[spacing][way], values)
                        row.time(name, call, copy_target(dtype, pieces, degree))


DENSE_VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": lambda flat: flat.view(-1, 1024).T,
    "channels last": lambda flat: flat.view(-1, 8, 8, 32).permute(0, 3, 1, 2),
}
SPARSE_VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sliced rows": lambda flat: flat.view(-1, 2048)[:, :1024],
    "odd sliced rows": lambda flat: flat.view(-1, 1024)[:, 3:1000],
    "short sliced rows": lambda flat: flat.view(-1, 32)[:, :24],
    "step 2": lambda flat: flat[::2],
    "broadcast rows": lambda flat: flat[:1024].expand(len(flat) // 1024, 1024),
    "broadcast columns": lambda flat: flat[: len(flat) // 1024, None].expand(-1, 1024),
}


def layouts(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "bfloat16"):
        flat = bench.normal(bench.count(28), dtype)
        for pieces, degree in bench.shapes([(16, 3), (200, 5)]):
            ways = ways_to_call(random_table(pieces, degree, dtype), bench.device)
            for name, view in (DENSE_VIEWS | SPARSE_VIEWS).items():
                if not bench.wants(case := f"{dtype} {pieces}x{degree} {name}"):
                    continue
                x, dense = view(flat), name in DENSE_VIEWS
                if dense:
                    row = bench.row(case, "copy", bench.copy_time(flat))
                else:
                    row = bench.row(case, "torch.neg", bench.fastest(partial(torch.neg, x)))
                target = copy_target(dtype, pieces, degree) if dense else 1.15
                for way in ("AoS", "Table"):
                    row.time(way, partial(ways[way], x), target)
