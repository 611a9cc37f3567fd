"""Timers. Each warms up first, and returns the seconds that one call takes."""

import itertools
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import torch

Call = Callable[[], Any]

SLOW_SECONDS = 0.005
CALLS_IN_A_GRAPH = 20
HEAD_START_CYCLES = 4_000_000  # This is about 2 ms for each call.


def _median_interval(call: Call, count: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:  # The first call keeps the GPU busy while the host gets ahead.
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))) / 1e3


def on_device(call: Call, repeats: int) -> float:
    """The median by CUDA events, for PyTorch's or CuPy's work on the default stream."""
    return _median_interval(call, 1 if _median_interval(call, 1) > SLOW_SECONDS else repeats)


def with_head_start(call: Call, repeats: int) -> float:
    """As `on_device`, queued behind other work so that the host never holds the GPU up."""
    call()
    torch.cuda._sleep(HEAD_START_CYCLES * (repeats + 1))
    return _median_interval(call, repeats)


def by_clock(call: Call, repeats: int) -> float:
    """The fastest of several runs of calls by the wall clock, until the GPU has finished."""

    def run() -> None:
        for _ in range(CALLS_IN_A_GRAPH):
            call()
        torch.cuda.synchronize()

    return on_host(run, repeats, 0) / CALLS_IN_A_GRAPH


def in_graph(call: Call, repeats: int) -> float:
    """Without the cost of launching."""
    call()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(CALLS_IN_A_GRAPH):
            call()
        graph.capture_end()
    return on_device(graph.replay, repeats) / CALLS_IN_A_GRAPH


def through_jax(call: Call, repeats: int) -> float:
    """JAX hides its stream, so this clocks runs of queued calls; their difference has no set-up."""

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        result.block_until_ready()
        return time.perf_counter() - start

    run(2)
    one = min(run(1) for _ in range(3))
    if one > SLOW_SECONDS:
        return one
    many = min(run(2 * repeats + 1) for _ in range(3))
    return (many - one) / (2 * repeats) if many > one else one


def on_host(call: Call, repeats: int, batch_seconds: float = 0.01) -> float:
    """The fastest of several batches, by the wall clock."""
    call()
    number = max(1, int(batch_seconds / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=number, repeat=repeats)) / number


def in_new_process(
    setup: str, statement: str, repeat: int = 1, env: Mapping[str, str] | None = None
) -> float:
    """The fastest of `repeat` runs of the statement, with no warm-up but `setup`."""
    program = f"""import timeit
{setup}
print(min(timeit.repeat({statement!r}, globals=globals(), number=1, repeat={repeat})))"""
    return float(subprocess.check_output([sys.executable, "-c", program], env=env))
