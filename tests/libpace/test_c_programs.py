"""The installed header and library, as a C or C++ toolchain sees them."""

import re
from pathlib import Path

import cffi
import pytest

from abi import HEADER, LIBRARY, declarations
from helpers import ROOT, compile_against_libpace, run

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("source", "language"), [("contract.c", "c99"), ("contract.c", "c++11"), ("fuzz.c", "c99")]
)
def test_program(tmp_path, source, language):
    program = compile_against_libpace(HERE / source, tmp_path, language)
    assert run([program]).endswith("0 failures\n")


@pytest.mark.gpu
def test_the_contract_beside_a_gpu(tmp_path):
    assert run([compile_against_libpace(HERE / "contract.c", tmp_path)]) == "0 failures\n"


def test_the_header_needs_only_the_c_library():
    assert re.findall(r"#include (\S+)", HEADER.read_text()) == ["<stddef.h>", "<stdint.h>"]


def test_exactly_the_headers_functions_are_exported():
    symbols = run(["nm", "--dynamic", "--defined-only", "--just-symbols", LIBRARY]).split()
    assert set(symbols) == set(re.findall(r"\b(pace_\w+)\(", declarations()))


def test_only_system_libraries_are_needed():
    needed = re.findall(r"NEEDED\s+(\S+?)\.so", run(["objdump", "--private-headers", LIBRARY]))
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-linux")} <= system


def test_our_dlpack_structs_match_the_real_header(tmp_path):
    torch = pytest.importorskip("torch")
    ours = cffi.FFI()
    ours.cdef((ROOT / "libpace/python/dlpack.cdef").read_text())
    facts = []
    for name in ours.list_types()[0]:
        facts.append(f"sizeof({name}) == {ours.sizeof(name)}")
        for member, field in ours.typeof(name).fields:
            facts.append(f"offsetof({name}, {member}) == {field.offset}")
            facts.append(f"sizeof({name}::{member}) == {ours.sizeof(field.type)}")
    assert len(facts) > 40
    source = tmp_path / "layout.cpp"
    checks = "".join(f'static_assert({fact}, "");\n' for fact in facts)
    source.write_text(f"#include <ATen/dlpack.h>\n#include <cstddef>\n{checks}")
    run(["c++", "-fsyntax-only", f"-I{Path(torch.__file__).parent / 'include'}", source])
