"""The command's way from a function to Verilog, vectors and parameter words."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import pypace
from helpers import run
from pypace.hardware import to_words, vectors

FIT = "fit tanh --fixed 10,6 12,10 --pieces 4 --degree 2"
UNIT = "fit tanh --pieces 4 --degree 1 --arithmetic pace --dtype bfloat16"
needs_simulator = pytest.mark.skipif(shutil.which("iverilog") is None, reason="no iverilog")


def simulate(*files):
    run(["iverilog", "-o", "simulation", *files])
    return run(["vvp", "-n", "simulation"])


@needs_simulator
def test_one_command_gives_the_table_its_error_its_cost_and_verified_verilog(command):
    status, printed, _ = command(f"{FIT} --coeff-bits 9 -o t.json --verilog a.v --testbench b.v")
    table = pypace.load("t.json")
    assert (status, printed) == (0, f"{table}\n{table.cost}\n")
    assert table.fixed == pypace.hardware.Fixed((10, 6), (12, 10), 9)
    assert "module a #(" in Path("a.v").read_text()
    assert simulate("a.v", "b.v").startswith("PASS")


@needs_simulator
@pytest.mark.parametrize("name", [None, "module", 'a */ "b"\n`include <c>', "é", "9" * 500])
def test_a_module_and_its_bench_agree_on_a_plain_name(name, command):
    assert command(f"{FIT} -o wire.json")[0] == 0
    more = [] if name is None else ["--name", name]
    assert command("export wire.json -o a.v", *more) == (0, "", "")
    assert command("export wire.json --format testbench -o b.v", *more) == (0, "", "")
    assert simulate("a.v", "b.v").startswith("PASS")


@pytest.mark.parametrize("fit", [FIT, UNIT])
def test_vectors_and_words(fit, command):
    assert command(f"{fit} -o t.json")[0] == 0
    table, lines = pypace.load("t.json"), command("export t.json --format vectors")[1].splitlines()
    rows = [[int(word, 16) for word in line.split()] for line in lines]
    np.testing.assert_array_equal(np.transpose(rows), vectors(table))
    assert command("export t.json --format words -o unit.h")[0] == 0
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "unit.h"\n#include "unit.h"\nint main(void) {\n'
        '  for (int i = 0; i < unit_word_count; ++i) printf("%.0f\\n", (double)unit_words[i]);\n}\n'
    )
    run(["cc", "-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", "main.c"])
    assert [*map(int, run(["./a.out"]).split())] == to_words(table).tolist()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit gelu --fixed 16.11 16", "expected one like 16,11"),
        ("fit gelu --fixed 24,11 16", "x's width is 24"),
        ("fit gelu --verilog a.v", "does not apply to a table without --fixed"),
        ("fit gelu -o a.v", "only a fixed-point table has Verilog"),
        (f"{FIT} --arithmetic pace", "does not apply to a table with --fixed"),
        (f"{FIT} --testbench b.v", "needs --verilog"),
        (f"{FIT} --verilog a.v --testbench ./a.v", "two outputs cannot both be"),
    ],
)
def test_a_refusal_writes_nothing(line, cause, command):
    status, _, error = command(line)
    assert (status != 0, cause in error, os.listdir()) == (True, True, [])
