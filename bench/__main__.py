"""Times pypace beside its peers, prints a table and writes JSON.

Each figure is a time divided by its row's baseline, so lower is quicker; * marks a missed target.
"""

import argparse
import dataclasses
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.options import PEERS, Options
from bench.results import Results


@dataclasses.dataclass(frozen=True)
class Suite:
    function: str
    summary: str
    needs_gpu: bool = True
    one_thread: bool = False
    by_default: bool = True


SUITES = {
    "evaluate": Suite("evaluation:beside_peers", "pwpa and Table beside a copy and every peer"),
    "sweep": Suite("evaluation:sweep", "odd shapes, all spacings and dtypes, beside a copy"),
    "large-tables": Suite("evaluation:large_tables", "many pieces or a high degree"),
    "layouts": Suite("evaluation:layouts", "transposed, sliced and broadcast input"),
    "compilers": Suite("frameworks:compilers", "inside torch.compile and jax.jit"),
    "gradients": Suite("frameworks:gradients", "forward and backward beside GELU's"),
    "inputs": Suite("frameworks:inputs", "sorted, constant and half-NaN input"),
    "functions": Suite("functions:fitted", "fitted tables beside PyTorch's own functions"),
    "hardware": Suite("functions:hardware", "the hardware unit's arithmetic beside a copy"),
    "c": Suite("functions:from_c", "libpace from C beside plain CUDA kernels and half2"),
    "rows": Suite("transformer:rows", "softmax and the norms"),
    "training": Suite(
        "transformer:training", "the row operations and the gate, forward and backward"
    ),
    "vocabulary": Suite("transformer:vocabulary", "softmax on 1 to 4,096 wide rows"),
    "small-gpus": Suite("transformer:small_gpus", "hardware tables with less shared memory"),
    "gate": Suite("transformer:gate", "a gated activation beside a product"),
    "model": Suite("transformer:model", "GPT-2 with everything approximated"),
    "llama": Suite("models:llama", "a 1B Llama on tables beside the exact one"),
    "small-model": Suite(
        "models:small_model",
        "a 135M Llama on one CPU thread",
        needs_gpu=False,
        one_thread=True,
        by_default=False,
    ),
    "channels": Suite("columns:channels", "a table for each channel, forward and backward"),
    "values": Suite("columns:values", "vector values beside a copy of as many bytes"),
    "narrow-values": Suite("columns:narrow_values", "the same in bfloat16, and backward"),
    "kan": Suite("columns:kan", "a KANLinear training step beside its matrix products"),
    "cpu-values": Suite(
        "columns:cpu_values", "vector values beside SciPy", needs_gpu=False, one_thread=True
    ),
    "attention": Suite("attention:fused", "attention beside FlashAttention-2 and cuDNN"),
    "decoding": Suite("attention:decoding", "one query on 32,768 keys beside sdpa"),
    "blocks": Suite("attention:general", "attention in float32", needs_gpu=False),
    "fusion": Suite("fusion:fused", "a table between pointwise steps in torch.compile"),
    "calls": Suite("latency:calls", "host time of a small call"),
    "sizes": Suite("latency:sizes", "1 to 2^28 elements, in a CUDA graph up to 2^24"),
    "startup": Suite("latency:startup", "importing, and the first GPU call", needs_gpu=False),
    "cpu": Suite("cpu:one_thread", "one CPU thread", needs_gpu=False, one_thread=True),
    "threads": Suite("cpu:threads", "scaling over CPU threads", needs_gpu=False),
    "build": Suite("build:clean_builds", "clean builds", needs_gpu=False, by_default=False),
}


def parse_arguments() -> argparse.Namespace:
    def shape(text: str) -> tuple[int, int]:
        pieces, degree = text.split("x")
        return int(pieces), int(degree)

    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:14}{s.summary}" for name, s in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help="default: all that can run here, but `build`")
    add("--json", type=Path, default=Path("bench.json"), help="default: %(default)s")
    add("--worst", type=int, metavar="N", help="end with the N figures furthest from their targets")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="name none to leave them all out")
    add("--shapes", nargs="+", type=shape, metavar="PxD", help="pieces and degree, such as 256x3")
    add("--dtypes", nargs="+", choices=["float16", "bfloat16", "float32", "float64"])
    add("--match", default="", metavar="REGEX", help="run only the rows whose name matches")
    add("--repeats", type=int, default=7, help="timed calls a figure (default: %(default)s)")
    add("--dry-run", action="store_true", help="tiny arrays on the CPU, to check the suites")
    add("--show", action="store_true", help="print the JSON file's results, and run nothing")
    add("--chart", type=Path, help="draw the `evaluate` suite in this image file")
    add("--only", help=argparse.SUPPRESS)  # This gives a child process its suite.
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(SUITES)}")
    return arguments


def run_on_one_thread(name: str, results: Results) -> None:
    """Libraries read their thread count as they load, so this takes a new process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [
            sys.executable,
            "-m",
            "bench",
            *sys.argv[1:],
            "--only",
            name,
            "--json",
            str(path),
        ]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        status = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode
        results.merge(Results.read(path))
        if status not in (0, 1):
            raise RuntimeError(f"the process ended with status {status}")


def run_suites(arguments: argparse.Namespace) -> Results:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from bench.harness import Bench

    fields = (field.name for field in dataclasses.fields(Options))
    bench = Bench(Options(**{name: getattr(arguments, name) for name in fields}), arguments.json)
    can_run = [n for n, s in SUITES.items() if bench.on_gpu or arguments.dry_run or not s.needs_gpu]
    chosen = arguments.suites or [name for name in can_run if SUITES[name].by_default]
    for name in [arguments.only] if arguments.only else chosen:
        with bench.suite(name):
            if name not in can_run:
                raise RuntimeError("this suite needs a GPU, and a PyTorch that can use it")
            if SUITES[name].one_thread and os.environ.get("OMP_NUM_THREADS") != "1":
                run_on_one_thread(name, bench.results)
            else:
                module, function = SUITES[name].function.split(":")
                getattr(importlib.import_module(f"bench.{module}"), function)(bench)
    return bench.results


def main() -> int:
    arguments = parse_arguments()
    results = Results.read(arguments.json) if arguments.show else run_suites(arguments)
    print(results.report(arguments.worst))
    if arguments.chart:
        from bench.chart import draw

        draw(results, arguments.chart)
    return bool(results.failures)


if __name__ == "__main__":
    sys.exit(main())
