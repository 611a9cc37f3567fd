"""What a suite is given: the options, timers, and somewhere to put its figures."""

import contextlib
import importlib.metadata
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench import timing
from bench.options import Options, Shape
from bench.results import Figure, Results


def describe_machine() -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"GPU": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    machine["CPU"] = f"{cpu[1] if cpu else platform.machine()} x{len(os.sched_getaffinity(0))}"
    machine["Python"] = platform.python_version()
    for package in ("pypace", "numpy", "scipy", "torch", "triton", "jax", "cupy-cuda13x"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


class Bench:
    def __init__(self, options: Options, path: Path) -> None:
        self.options, self._path = options, path
        self.on_gpu = torch.cuda.is_available() and not options.dry_run
        self.device = "cuda" if self.on_gpu else "cpu"
        self.results = Results(describe_machine())
        self.results.write(path)
        self._suite = ""
        self._copy_seconds: dict[int, float] = {}
        if options.dry_run:
            self.results.notes.append("A dry run: these figures mean nothing.")

    # What to measure

    def count(self, log2: int) -> int:
        return 1 << (min(log2, 12) if self.options.dry_run else log2)

    def shapes(self, default: Sequence[Shape]) -> Sequence[Shape]:
        return self.options.shapes or default

    def dtypes(self, *default: str) -> Sequence[str]:
        return self.options.dtypes or default

    def wants(self, case: str) -> bool:
        return re.search(self.options.match, case) is not None

    def normal(self, count: int, dtype: str) -> torch.Tensor:
        """N(0, 2^2) on the device."""
        generator = torch.Generator(self.device).manual_seed(count)
        x = torch.empty(count, dtype=getattr(torch, dtype), device=self.device)
        return x.normal_(0, 2, generator=generator)

    # Timing

    def time(self, call: timing.Call) -> float:
        return timing.on_device(call, self.options.repeats) if self.on_gpu else self.host_time(call)

    def queued_time(self, call: timing.Call) -> float:
        if not self.on_gpu:
            return self.host_time(call)
        return timing.with_head_start(call, self.options.repeats)

    def graph_time(self, call: timing.Call) -> float:
        return timing.in_graph(call, self.options.repeats) if self.on_gpu else self.host_time(call)

    def jax_time(self, call: timing.Call) -> float:
        return timing.through_jax(call, self.options.repeats)

    def host_time(self, call: timing.Call) -> float:
        if self.options.dry_run:
            return timing.on_host(call, 1, 0)
        return timing.on_host(call, self.options.repeats)

    def clock_time(self, call: timing.Call) -> float:
        return timing.by_clock(call, self.options.repeats) if self.on_gpu else self.host_time(call)

    def fastest(self, call: timing.Call) -> float:
        """For baselines: a disturbed one would flatter every ratio."""
        return min(self.time(call) for _ in range(3))

    def copy_time(self, x: torch.Tensor) -> float:
        """A device copy of as many bytes as x has."""
        if x.nbytes not in self._copy_seconds:
            source = x.detach().contiguous()
            target = torch.empty_like(source)
            self._copy_seconds[x.nbytes] = self.fastest(lambda: target.copy_(source))
        return self._copy_seconds[x.nbytes]

    # Recording

    def row(self, case: str, baseline: str, seconds: float) -> "Row":
        return Row(self, self._suite, case, baseline, seconds)

    def note(self, text: str) -> None:
        self.results.notes.append(f"{self._suite}: {text}")

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Records a failure, and lets the run go on."""
        try:
            yield
        except ModuleNotFoundError as error:
            if f"{self._suite}: {error}" not in self.results.notes:
                self.note(str(error))
        except Exception as error:
            if len(self.results.failures) < 3:
                traceback.print_exc(limit=-4)
            self.results.failures.append(f"{self._suite}: {what}: {error!r:.200}")

    @contextlib.contextmanager
    def suite(self, name: str) -> Iterator[None]:
        self._suite, start = name, time.perf_counter()
        with self.guard("the suite"):
            yield
        with self.guard("freeing memory"):
            torch.cuda.empty_cache()
        self.save()
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)

    def save(self) -> None:
        self.results.write(self._path)


class Row:
    """The figures of one case, each relative to the same baseline."""

    def __init__(self, bench: Bench, suite: str, case: str, baseline: str, seconds: float) -> None:
        bench.save()  # A run that is cut short then keeps the rows before this one.
        self._bench, self._suite, self.case = bench, suite, case
        self.baseline, self.baseline_seconds = baseline, seconds
        self.seconds: dict[str, float] = {}

    def add(self, subject: str, seconds: float, target: float | None = None) -> None:
        self.seconds[subject] = seconds
        self._bench.results.figures.append(
            Figure(
                self._suite,
                self.case,
                subject,
                seconds,
                self.baseline,
                self.baseline_seconds,
                target,
            )
        )

    def guard(self, subject: str) -> contextlib.AbstractContextManager[None]:
        return self._bench.guard(f"{self.case}: {subject}")

    def time(self, subject: str, call: timing.Call, target: float | None = None) -> None:
        with self.guard(subject):
            self.add(subject, self._bench.time(call), target)
