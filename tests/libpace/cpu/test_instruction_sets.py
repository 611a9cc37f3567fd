"""Every instruction set gives the scalar path's bits, on this CPU and on emulated ones."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import ROOT, compile_against_libpace, run

SOURCE = Path(__file__).parent / "digests.c"
X86_FLAGS = {
    "baseline": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512vl", "avx512bw", "avx512dq"},
}
CROSS_FILE = """
[binaries]
c = 'aarch64-linux-gnu-gcc'
cpp = 'aarch64-linux-gnu-g++'
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
builds = pytest.mark.skipif(
    not os.environ.get("PACE_TEST_TOOLCHAINS"), reason="builds libpace: set PACE_TEST_TOOLCHAINS=1"
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def digests(command, limit="", **env):
    """The instruction set that ran, and a line for each result."""
    name, *lines = run(command, env={"PACE_CPU_ISA": limit, **env}).splitlines()
    return name, lines


def supported():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needed in X86_FLAGS.items() if needed <= flags]


def build(folder, *options, compiler="cc", **env):
    """Builds libpace afresh, and the program against it."""
    run(["meson", "setup", folder, ROOT, "-Dcuda=disabled", "--werror", *options], env=env)
    run(["meson", "compile", "-C", folder])
    library, program = folder / "libpace", folder / "digests"
    paths = [f"-I{ROOT}/libpace/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    run([compiler, "-std=c99", SOURCE, "-o", program, *paths, "-lpace"])
    return program


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_against_libpace(SOURCE, tmp_path_factory.mktemp("digests"), extra=["-O1"])


@pytest.fixture(scope="module")
def reference(program):
    _, lines = digests([program])
    assert len({line.split()[-1] for line in lines}) > 400
    return lines


def test_the_best_is_chosen(program):
    best = {"x86_64": supported()[-1], "aarch64": "neon"}.get(platform.machine(), "baseline")
    assert digests([program])[0] == best


@on_x86
@pytest.mark.parametrize("name", X86_FLAGS)
def test_each_gives_the_same_bits(program, reference, name):
    if name not in supported():
        pytest.skip(f"this CPU lacks {name}")
    assert digests([program], name) == (name, reference)


def test_an_unknown_name_is_refused(program):
    env = {**os.environ, "PACE_CPU_ISA": "mmx"}
    result = subprocess.run([program], env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert 'PACE_CPU_ISA is "mmx"; expected one of' in result.stderr


@on_x86
@needs("qemu-x86_64")
@pytest.mark.parametrize(("cpu", "name"), [("qemu64", "baseline"), ("Haswell", "avx2")])
def test_older_cpus(program, reference, cpu, name):
    assert digests(["qemu-x86_64", "-cpu", cpu, program], "avx512") == (name, reference)


@builds
@needs("meson", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_neon(tmp_path, reference):
    (tmp_path / "arm.ini").write_text(CROSS_FILE)
    option = f"--cross-file={tmp_path / 'arm.ini'}"
    program = build(tmp_path / "build", option, compiler="aarch64-linux-gnu-gcc")
    emulated = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program]
    assert digests(emulated) == ("neon", reference)


@builds
@on_x86
@needs("meson", "clang++")
def test_clang(tmp_path, reference):
    program = build(tmp_path, CC="clang", CXX="clang++")
    for name in supported():
        assert digests([program], name) == (name, reference)
