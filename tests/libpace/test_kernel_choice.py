"""Which GPU kernel a call gets, from Turing to Blackwell. It needs no GPU."""

import itertools
import subprocess
from pathlib import Path

import pytest

from abi import DTYPES
from helpers import ROOT, run

# Multiprocessors, and the KB of shared memory that a block can have.
GPUS = {
    "T4": (40, 64),
    "A100": (108, 163),
    "RTX 3090": (82, 99),
    "Orin": (16, 163),
    "L4": (58, 99),
    "H100": (132, 227),
    "B200": (148, 227),
    "RTX 5090": (170, 99),
}
LARGE = 2**26


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    source, program = ROOT / "libpace", tmp_path_factory.mktemp("choose") / "choose"
    files = Path(__file__).with_name("choose.cpp"), source / "src" / "cuda" / "choice.cpp"
    run(["c++", "-std=c++17", f"-I{source}/src", f"-I{source}/include", *files, "-o", program])

    def choose(gpu, calls):
        """For each call: the kernel, its shared bytes, blocks, threads and cluster."""
        lines = (
            [*GPUS[gpu], operation, DTYPES[dtype], *sizes] for operation, dtype, *sizes in calls
        )
        text = "\n".join(" ".join(map(str, line)) for line in lines)
        answers = (
            line.split(",")
            for line in subprocess.check_output([program], input=text, text=True).splitlines()
        )
        return [(name, *map(int, numbers)) for name, *numbers in answers]

    return choose


@pytest.mark.parametrize("gpu", GPUS)
def test_the_usual_calls(choose, gpu):
    has_room_for_answers = GPUS[gpu][1] >= 128
    # The operation, dtype, pieces, degree, pace_arithmetic, rows and width.
    expected = {
        ("unplanned", "float32", 16, 3, 0, 1, 1000): "raw",
        ("unplanned", "float32", 16, 3, 0, 1, LARGE): "staged",
        ("evaluate", "float32", 16, 3, 0, 1, 1000): "staged",
        ("evaluate", "float64", 256, 7, 0, 1, LARGE): "staged",
        ("evaluate", "float32", 100_000, 3, 0, 1, LARGE): "planned",
        ("evaluate", "float32", 32, 15, 0, 1, LARGE): "lane entries"
        if GPUS[gpu][1] > 64
        else "staged",
        ("evaluate", "float32", 512, 15, 0, 1, LARGE): "rotated words",
        ("evaluate", "bfloat16", 16, 3, 0, 1, LARGE): "answers"
        if has_room_for_answers
        else "staged",
        ("evaluate", "float16", 16, 2, 1, 1, LARGE): "answers"
        if has_room_for_answers
        else "answer window",
        ("evaluate", "float16", 16, 2, 1, 1, 1000): "staged role",
        ("evaluate", "float32", 16, 2, 2, 1, LARGE): "staged role",
        ("evaluate", "float64", 16, 2, 2, 1, LARGE): "planned",
        ("sums", "float32", 16, 2, 2, 1, LARGE): "planned sums",
        ("norm_backward", "float32", 16, 2, 2, 4096, 4096): "streamed",
        ("gate_backward", "bfloat16", 16, 3, 0, 1, LARGE): "staged gate",
        ("gate_backward", "float64", 16, 3, 0, 1, LARGE): "none",
        ("sums", "float32", 16, 3, 0, 1, LARGE): "staged sums",
        ("sums", "float32", 100_000, 3, 0, 1, LARGE): "planned sums",
        ("channels", "bfloat16", 16, 3, 0, 2**14, 4096): "channels",
        ("channels", "float32", 5000, 3, 0, 2**14, 64): "planned columns",
        ("channel_sums", "float32", 16, 3, 0, 2**14, 4096): "column sums",
        ("values", "float32", 32, 3, 0, 2**23, 16): "values",
        ("values", "bfloat16", 32, 3, 0, 2**23, 16): "value packs",
        ("values", "bfloat16", 32, 3, 0, 2**23, 33): "values",
        ("values", "bfloat16", 32, 4, 0, 2**23, 16): "values",
        ("values_backward", "float32", 32, 3, 0, 2**23, 16): "summed values",
        ("values_backward", "float16", 32, 3, 0, 2**23, 16): "value packs",
        ("softmax", "bfloat16", 16, 3, 0, 4096, 197): "held grid",
        ("softmax", "float32", 200, 1, 0, 4096, 1024): "held",
        ("softmax", "float16", 16, 2, 1, 4096, 1024): "held",
        ("softmax", "bfloat16", 16, 3, 0, 4096, 128_256): "held grid"
        if gpu in ("H100", "B200")
        else "streamed grid",
        ("softmax", "bfloat16", 16, 3, 0, 64, 2**20): "streamed grid",
        ("softmax", "float64", 16, 3, 0, 4096, 1024): "streamed",
        ("softmax_backward", "float32", 8, 2, 0, 4096, 1024): "held grid",
        ("softmax_backward", "float16", 8, 2, 1, 4096, 1024): "streamed",
        ("norm_backward", "bfloat16", 16, 3, 0, 4096, 4096): "held",
        ("norm_backward", "bfloat16", 16, 3, 0, 4096, 50_000): "streamed",
        ("norm", "bfloat16", 16, 3, 0, 4096, 4096): "held",
        ("norm", "float32", 16, 3, 0, 4096, 500_000): "streamed",
    }
    chosen = [answer[0] for answer in choose(gpu, expected)]
    assert dict(zip(expected, chosen, strict=True)) == expected


@pytest.mark.parametrize("gpu", GPUS)
def test_every_choice_is_within_the_gpu_s_means(choose, gpu):
    operations = ["evaluate", "sums", "softmax", "softmax_backward", "norm", "norm_backward"]
    sizes = [1, 64, 900, 2**20], [0, 3, 15], [0], [1, 7, 5000], [1, 197, 8192, 30_000, 2**20]
    calls = list(itertools.product(operations, DTYPES, *sizes))
    for call, (name, shared, blocks, threads, cluster) in zip(
        calls, choose(gpu, calls), strict=True
    ):
        assert name != "none", call
        assert shared <= GPUS[gpu][1] << 10, call
        assert blocks > 0 == blocks % cluster, call
        assert 32 <= threads <= 1024, call
        assert cluster <= (8 if gpu in ("H100", "B200") else 1), call
