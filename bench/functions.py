"""Fitted tables beside the functions that they stand for."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import pypace
from bench.harness import Bench

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "exp": torch.exp,
}
REDUCTIONS = {None: 0, "exp": 1}  # The codes are those of pace.h.


def fitted(bench: Bench) -> None:
    tables = {name: pypace.fit(name) for name in ACTIVATIONS}
    for dtype in bench.dtypes("float32", "bfloat16"):
        x = bench.normal(bench.count(28), dtype)
        for name, native in ACTIVATIONS.items():
            if bench.wants(case := f"{dtype} {name}"):
                row = bench.row(case, "PyTorch", bench.fastest(partial(native, x)))
                row.time("Table", partial(tables[name], x), 1.05)

    from bench.special_tables import special_tables

    x = torch.empty(bench.count(28), device=bench.device)
    for name, table in special_tables().items():
        if bench.wants(case := f"{name} {table.pieces}x{table.degree}"):
            x.uniform_(*table.partition_points[[0, -1]].tolist())
            row = bench.row(case, "copy", bench.copy_time(x))
            row.time("Table", partial(table, x), 1.10)
            row.time("torch.special", partial(getattr(torch.special, name), x))


def hardware(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "float16", "bfloat16"):
        x = bench.normal(bench.count(28), dtype)
        for name in ("gelu", "exp", "reciprocal", "rsqrt"):
            if bench.wants(case := f"{dtype} {name}"):
                table = pypace.fit(name, pieces=16, degree=2, arithmetic="pace", dtype=dtype)
                row = bench.row(case, "copy", bench.copy_time(x))
                row.time("Table", partial(table, x), 1.10)
        for name in ("gelu", "exp", "rsqrt"):
            if bench.wants(case := f"{dtype} {name} in fixed point"):
                table = pypace.fit(name, pieces=16, degree=2, arithmetic=pypace.hardware.Fixed())
                row = bench.row(case, "copy", bench.copy_time(x))
                row.time("Table", partial(table, x), 1.15)


def _as_text(table: pypace.Table) -> str:
    arrays = table.local_coeffs.ravel(), table.partition_points, table.origins
    numbers = [number for array in arrays for number in array.tolist()]
    return " ".join(map(str, [table.pieces, table.degree, REDUCTIONS[table.reduction], *numbers]))


def from_c(bench: Bench) -> None:
    """Needs nvcc 12.8 or later, for the half2 tanh."""
    tables = [pypace.fit(name) for name in ("gelu", "tanh", "exp")]
    tables.append(pypace.fit("gelu", (-8, 8), pieces=16, degree=3, partition="uniform"))
    text, library_dir = "\n".join(map(_as_text, tables)), pypace.get_library_dir()
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/baselines", str(Path(__file__).with_name("baselines.cu"))
        options = ["-O2", "-std=c++17", "-arch=native" if bench.on_gpu else "-arch=sm_90"]
        paths = [f"-I{pypace.get_include()}", f"-L{library_dir}", f"-Xlinker=-rpath={library_dir}"]
        subprocess.run(["nvcc", *options, source, "-o", program, *paths, "-lpace"], check=True)
        if not bench.on_gpu:
            return
        output = subprocess.check_output([program], input=text, text=True)
    for line in output.splitlines():
        match line.split("\t"):
            case ["time", case, "copy", seconds]:
                row = bench.row(case, "copy", float(seconds))
            case ["time", _, subject, seconds]:
                row.add(subject, float(seconds))
            case ["error", subject, error]:
                bench.note(f"largest error of float16 GELU, {subject}: {error}")
