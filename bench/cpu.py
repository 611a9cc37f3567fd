"""The CPU back end."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.interpolate import PPoly
from torch.nn import functional

import pypace
from bench.frameworks import both_passes
from bench.harness import Bench
from bench.tables import Array, random_table
from bench.timing import in_new_process
from bench.transformer import row_operations, rows_of, training_step


def _normal(count: int, dtype: str) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).normal(0, 2, count)).to(getattr(torch, dtype))


@functools.cache
def _numba_loop() -> Callable[[Array, Array, Array], Array]:
    import numba

    def loop(x: Array, coeffs: Array, points: Array) -> Array:
        y, interior = np.empty_like(x), points[1:-1]
        for i in range(len(x)):
            piece = np.searchsorted(interior, x[i], side="right")
            total = coeffs[piece, 0]
            for k in range(1, coeffs.shape[1]):
                total = total * x[i] + coeffs[piece, k]
            y[i] = total
        return y

    compiled: Callable[[Array, Array, Array], Array] = numba.njit(fastmath=True)(loop)
    return compiled


def _treeweave(x: Array) -> Callable[[], Any]:
    """It evaluates only its own fits; this one's error is about that of 256 cubics."""
    import treeweave

    single = x.dtype == np.float32
    options = {"dtype": "f32" if single else "f64", "tol_kind": "absolute_max"}
    fitted = treeweave.fit(
        lambda at: math.sin(at[0]), -12.0, 12.0, 1e-5 if single else 1e-7, **options
    )
    return partial(fitted, x)


def _beside_gelu(bench: Bench, count: int) -> None:
    for dtype in bench.dtypes("float32", "float64", "float16", "bfloat16"):
        x = _normal(count, dtype)
        forward = bench.host_time(partial(functional.gelu, x))
        backward = bench.host_time(both_passes(functional.gelu, x, x))
        for pieces, degree in bench.shapes([(16, 3), (37, 5), (256, 3)]):
            if not bench.wants(case := f"{dtype} {pieces}x{degree}"):
                continue
            parts = random_table(pieces, degree, dtype)
            table, (coeffs, points) = pypace.Table(*parts), map(torch.from_numpy, parts)
            row, target = bench.row(case, "F.gelu", forward), 1 if case == "float32 16x3" else None
            row.add("Table", bench.host_time(partial(table, x)), target)
            row.add("pwpa", bench.host_time(partial(pypace.pwpa, x, coeffs, points)), target)
            with row.guard("backward"):
                row = bench.row(case, "GELU and backward", backward)
                row.add("x", bench.host_time(both_passes(table, x, x)))
                pwpa = partial(pypace.pwpa, coeffs=coeffs.requires_grad_(), partition_points=points)
                row.add("coeffs", bench.host_time(both_passes(pwpa, x, x, [coeffs])))


def _beside_peers(bench: Bench, count: int) -> None:
    for dtype in (d for d in ("float32", "float64") if d in bench.dtypes(d)):
        x = _normal(count, dtype).numpy()
        for pieces, degree in bench.shapes([(256, 3)]):
            if not bench.wants(case := f"{dtype} {pieces}x{degree}"):
                continue
            coeffs, points = random_table(pieces, degree, dtype)
            ours = bench.host_time(partial(pypace.Table(coeffs, points), x))
            for peer, speed_up in {"scipy": 15, "numba": 2, "treeweave": 2}.items():
                if peer in bench.options.peers:
                    with bench.guard(f"{case}: {peer}"):
                        seconds = bench.host_time(_peer_call(peer, x, coeffs, points))
                        bench.row(f"{case}, {peer}", "peer", seconds).add(
                            "Table", ours, 1 / speed_up
                        )


def _peer_call(peer: str, x: Array, coeffs: Array, points: Array) -> Callable[[], Any]:
    if peer == "scipy":
        return partial(PPoly(coeffs.T, points), x)
    return partial(_numba_loop(), x, coeffs, points) if peer == "numba" else _treeweave(x)


def _small_calls(bench: Bench) -> None:
    coeffs, points = random_table(16, 3, "float64")
    for name, x in {"a number": 0.5, "1 element": np.ones(1), "100 elements": np.ones(100)}.items():
        if bench.wants(name):
            row = bench.row(name, "PPoly", bench.host_time(partial(PPoly(coeffs.T, points), x)))
            row.add("Table", bench.host_time(partial(pypace.Table(coeffs, points), x)), 1)
            row.add("pwpa", bench.host_time(partial(pypace.pwpa, x, coeffs, points)))


def _features(bench: Bench, count: int) -> None:
    """Each beside the PyTorch operators that it would replace."""
    for dtype in bench.dtypes("float32", "bfloat16"):
        x, (coeffs, points) = _normal(count, dtype), random_table(16, 3, dtype)
        gate, sliced, gelu = x.flip(0), x.view(-1, 128)[:, :100], pypace.fit("gelu")
        native = partial(functional.gelu, x)
        cases: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
            "fitted gelu": (partial(gelu, x), native),
            "gate": (partial(gelu, x, gate=gate), partial(_gated_gelu, x, gate)),
            "sliced rows": (partial(gelu, sliced), partial(functional.gelu, sliced)),
            "a step of 2": (partial(gelu, x[::2]), partial(functional.gelu, x[::2])),
        }
        for mode in ("clamp", "periodic"):
            cases[mode] = partial(pypace.Table(coeffs, points, outside=mode), x), native
        for name in ("exp", "tanh", "rsqrt"):
            cases[f"fitted {name}"] = partial(pypace.fit(name), x), partial(getattr(torch, name), x)
        for name, (ours, theirs) in cases.items():
            if bench.wants(case := f"{dtype} {name}"):
                row = bench.row(case, "PyTorch", bench.host_time(theirs))
                row.add("pypace", bench.host_time(ours))


def _gated_gelu(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x) * gate


def _rows(bench: Bench, count: int) -> None:
    for dtype, width in itertools.product(bench.dtypes("float32", "bfloat16"), (10, 197, 1024)):
        x, vectors = rows_of(_normal(count, dtype), width)
        cases = row_operations(width)
        softmax, exact, _ = cases["softmax"]
        cases["softmax, axis 0"] = partial(softmax, axis=0), partial(exact, dim=0), 0
        for name, (ours, exact, taken) in cases.items():
            if not bench.wants(case := f"{dtype} {name}, width {width}"):
                continue
            row = bench.row(case, "PyTorch", bench.host_time(partial(exact, x, *vectors[:taken])))
            row.add("pypace", bench.host_time(partial(ours, x, *vectors[:taken])))
            times = [bench.host_time(training_step(f, x, vectors[:taken])) for f in (ours, exact)]
            bench.row(case, "PyTorch, with gradients", times[1]).add("pypace", times[0])


def one_thread(bench: Bench) -> None:
    count = bench.count(21)
    bench.note(f"arrays have {count} elements, except where named")
    for part in (_beside_gelu, _beside_peers, _features, _rows):
        with bench.guard(part.__name__):
            part(bench, count)
    _small_calls(bench)


def threads(bench: Bench) -> None:
    available = len(os.sched_getaffinity(0))
    counts = [2**k for k in range(available.bit_length())]
    for pieces, degree in bench.shapes([(16, 3), (256, 7)]):
        setup = f"""import numpy, pypace
rng = numpy.random.default_rng(0)
coeffs = rng.random(({pieces}, {degree + 1}), "float32")
points = numpy.sort(rng.random({pieces + 1}))
table, x = pypace.Table(coeffs, points), rng.random({bench.count(24)}, "float32")
out = table(x)"""
        seconds = [
            in_new_process(setup, "table(x, out=out)", 9, {**os.environ, "OMP_NUM_THREADS": str(n)})
            for n in counts
        ]
        row = bench.row(f"float32 {pieces}x{degree}, 2^24", "1 thread", seconds[0])
        for count, time in zip(counts[1:], seconds[1:], strict=True):
            row.add(f"{count} threads", time)
