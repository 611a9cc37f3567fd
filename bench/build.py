"""Clean builds of the wheel. They need nvcc, meson-python and cffi."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.harness import Bench

ROOT = Path(__file__).resolve().parents[1]
BUILDS = {"one architecture": (["-Dgpu_architectures=90"], 60), "all architectures": ([], 300)}


def clean_builds(bench: Bench) -> None:
    for case, (options, limit) in BUILDS.items():
        if not bench.wants(case):
            continue
        cuda = "disabled" if bench.options.dry_run else "enabled"
        settings = [f"-Csetup-args={option}" for option in (f"-Dcuda={cuda}", *options)]
        with tempfile.TemporaryDirectory() as folder, bench.guard(case):
            pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
            start = time.perf_counter()
            subprocess.run([*pip, *settings, "-w", folder, str(ROOT)], check=True)
            bench.row(case, "limit", limit).add("wheel", time.perf_counter() - start, 1)
            [wheel] = Path(folder).glob("*.whl")
            bench.note(f"{case}: the wheel has {wheel.stat().st_size / 1e6:.1f} MB")
