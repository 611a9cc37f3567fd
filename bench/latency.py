"""Small calls, and the first ones."""

import os
import tempfile
from functools import partial

import torch
from torch.nn.functional import gelu

import pypace
from bench.harness import Bench
from bench.tables import on_device, random_table
from bench.timing import in_new_process

SMALL = 1024


def calls(bench: Bench) -> None:
    """So few elements that the GPU keeps up, and the wall clock shows the host's share."""
    parts = random_table(16, 3)
    table = pypace.Table(*parts)
    arrays = bench.normal(SMALL, "float32"), *on_device(parts, bench.device)
    x = arrays[0]

    row = bench.row("PyTorch", "native", bench.host_time(partial(gelu, x)))
    row.add("Table", bench.host_time(partial(table, x)), 1.25)
    row.add("pwpa", bench.host_time(partial(pypace.pwpa, *arrays)), 1.75)
    row.add("host table", bench.host_time(partial(pypace.pwpa, x, *parts)))
    row.add("out=", bench.host_time(partial(table, x, out=torch.empty_like(x))))
    row.add("strided", bench.host_time(partial(table, x[::2])))

    module = partial(torch.nn.GELU(), x)
    row = bench.row("PyTorch, as a module", "native", bench.host_time(module))
    row.add("PwPA", bench.host_time(partial(pypace.torch.PwPA(table).to(bench.device), x)))

    with bench.guard("PyTorch with autograd"):
        leaf = x.clone().requires_grad_()
        row = bench.row("PyTorch, requires_grad", "native", bench.host_time(partial(gelu, leaf)))
        row.add("Table", bench.host_time(partial(table, leaf)))

    with bench.guard("CuPy"):
        import cupy
        from cupyx.scipy.interpolate import PPoly

        values, coeffs, points = map(cupy.from_dlpack, arrays)
        row = bench.row("CuPy", "native", bench.host_time(partial(cupy.tanh, values)))
        row.add("Table", bench.host_time(partial(table, values)), 1.25)
        row.add("pwpa", bench.host_time(partial(pypace.pwpa, values, coeffs, points)), 1.75)
        if "cupyx" in bench.options.peers:
            row.add("cupyx", bench.host_time(partial(PPoly(coeffs.T, points), values)))

    with bench.guard("JAX"):
        import jax

        on_jax = [jax.numpy.from_dlpack(array) for array in arrays]
        for case, wrap in (("JAX, eager", partial), ("JAX, jit", jax.jit)):
            row = bench.row(
                case, "native", bench.host_time(partial(wrap(jax.numpy.tanh), on_jax[0]))
            )
            row.add("Table", bench.host_time(partial(wrap(table), on_jax[0])))
            row.add("pwpa", bench.host_time(partial(wrap(pypace.pwpa), *on_jax)))


def sizes(bench: Bench) -> None:
    shapes = bench.shapes([(16, 3), (100, 5), (256, 3), (256, 7)])
    for dtype in bench.dtypes("float32", "bfloat16"):
        tables = {shape: pypace.Table(*random_table(*shape, dtype)) for shape in shapes}
        first = on_device(random_table(*shapes[0], dtype), bench.device)
        for log2 in (0, 10, 16, 18, 20, 21, 22, 23, 24, 26, 28):
            if not bench.wants(case := f"{dtype} 2^{log2}"):
                continue
            x = bench.normal(bench.count(log2), dtype)
            timer = bench.graph_time if log2 <= 24 else bench.time
            with bench.guard(case):
                row = bench.row(case, "F.gelu", min(timer(partial(gelu, x)) for _ in range(2)))
                for (pieces, degree), table in tables.items():
                    target = 1.3 if 16 <= log2 <= 24 and pieces <= 256 else None
                    row.add(f"Table {pieces}x{degree}", timer(partial(table, x)), target)
                row.add("pwpa {}x{}".format(*shapes[0]), timer(partial(pypace.pwpa, x, *first)))


FIRST_CALL = """import numpy, pypace, {module}
x = {x}
{module}.cuda.{synchronize}()
coeffs, points = numpy.ones((16, 4), "float32"), numpy.arange(17, dtype="float32")"""


def startup(bench: Bench) -> None:
    runs = range(2 if bench.options.dry_run else 6)
    # Cache the bytecode, as an installed package does.
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        seconds = min(in_new_process("import numpy", "import pypace", env=env) for _ in runs)
    bench.row("import pypace, after NumPy", "limit", 0.025).add("pypace", seconds, 1)
    if not bench.on_gpu:
        return
    for module, x, synchronize in [
        ("cupy", "cupy.zeros(1 << 20, 'float32')", "runtime.deviceSynchronize"),
        ("torch", "torch.zeros(1 << 20, device='cuda')", "synchronize"),
    ]:
        with bench.guard(case := f"first GPU call from {module}"):
            setup = FIRST_CALL.format(module=module, x=x, synchronize=synchronize)
            statement = f"pypace.Table(coeffs, points)(x); {module}.cuda.{synchronize}()"
            bench.row(case, "limit", 0.05).add("pypace", in_new_process(setup, statement), 1)
