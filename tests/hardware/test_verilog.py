"""The Verilog is simulated at every code, linted and synthesised, where those tools are here."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import pypace
from fixed_cases import datapath, fitted, random_table
from helpers import assert_same_bits, run
from pypace.hardware import Fixed, to_words, vectors, verilog, verilog_testbench

SMALL = {"x": (9, 4), "y": (8, 3)}


def _random(pieces, degree, **options):
    return lambda rng: random_table(rng, pieces, degree, **{**SMALL, **options})


TABLES = {
    "gelu": lambda _: pypace.fit("gelu", pieces=8, degree=2, arithmetic=Fixed()),
    "sigmoid": lambda _: fitted("sigmoid", 5, 3),
    "mantissa": lambda _: fitted("rsqrt"),
    "relu": lambda _: fitted("relu", 2, 2),
    "narrow words": lambda _: pypace.fit(
        "exp", (-8, 0), pieces=8, degree=1, arithmetic=Fixed((10, 6), (16, 12), 6)
    ),
    "zero": _random(1, 1, zeros=[-1, -1], bounds=(3, 9)),
    "one constant": _random(1, 0),
    "one piece": _random(1, 3, ends=(-100, 30)),
    "constants": _random(5, 0, guard=0),
    "degree 7": _random(3, 7, bounds=(-5, 100)),
    "wide sums": _random(3, 2, guard=21),
    "no guard bits": _random(6, 2, guard=0),
    "zero words": _random(6, 4, zeros=[-1, 2, -1, 7, -1]),
    "coarse words": _random(2, 2, zeros=[9, 9, 9], ends=(3, 20)),
    "slices": _random(8, 2, slices=64),
    "slices and a closing code": _random(4, 1, slices=64, ends=(-256, 0)),
    "six slices and a closing code": _random(6, 2, slices=16, ends=(-50, 46)),
    "a short slice": _random(3, 1, slices=32, ends=(7, 80)),
    "a piece a code": _random(16, 1, slices=1, x=(4, 0)),
    "a piece a code and a closing one": _random(7, 1, slices=1, ends=(0, 7)),
    "two bits": _random(2, 1, x=(2, 0), y=(2, 0)),
}


def needs(tool):
    return pytest.mark.skipif(shutil.which(tool) is None, reason=f"no {tool}")


@pytest.fixture(params=TABLES)
def table(request, rng, tmp_path, monkeypatch):
    """A table whose module and test bench are in the working folder."""
    table = TABLES[request.param](rng)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unit.v").write_text(verilog(table, name="unit"))
    (tmp_path / "unit_tb.v").write_text(verilog_testbench(table, name="unit"))
    return table


def simulate(*files):
    run(["iverilog", "-g2001", "-Wall", "-o", "simulation", *files])
    return subprocess.run(["vvp", "-n", "simulation"], capture_output=True, text=True)


@needs("iverilog")
def test_every_code_in_simulation(table):
    inputs, outputs = (each.astype(np.int64) for each in vectors(table))
    x, y = table.fixed.x, table.fixed.y
    codes = inputs - (inputs >> x.bits - 1 << x.bits)
    assert (datapath(table, codes) % 2**y.bits == outputs).all()
    assert inputs.tolist() == [*(range(256, 1024) if table.reduction else range(2**x.bits))]
    result = simulate("unit.v", "unit_tb.v")
    assert (result.returncode, result.stdout) == (0, f"PASS: all {inputs.size} results match\n")


@needs("verilator")
def test_the_linter_has_no_warning(table):
    assert run(["verilator", "--lint-only", "-Wall", "unit.v"]) == ""


@needs("yosys")
def test_synthesis_finds_the_cost_and_no_latch(table, tmp_path):
    script = "prep -top unit; write_json unit.json; synth -top unit; check -assert; stat"
    report = run(["yosys", "-p", script, "unit.v"])
    assert "Warning" not in report
    assert "$_DLATCH" not in report.rpartition("Number of cells")[2]
    cells = json.loads((tmp_path / "unit.json").read_text())["modules"]["unit"]["cells"].values()
    types = [cell["type"] for cell in cells]
    assert types.count("$mul") == len(table.cost.multipliers)
    # x and y each saturate at up to two ends.
    assert 0 <= types.count("$lt") + types.count("$gt") - table.cost.comparators <= 4


@needs("iverilog")
@needs("yosys")
@pytest.mark.parametrize("table", ["sigmoid", "six slices and a closing code"], indirect=True)
def test_the_gates_give_the_same_results(table, tmp_path):
    run(["yosys", "-q", "-p", "synth -top unit; write_verilog -noattr gates.v", "unit.v"])
    latency = re.search(r"parameter LATENCY = (\d+)", (tmp_path / "unit.v").read_text())[1]
    bench = tmp_path / "unit_tb.v"
    bench.write_text(bench.read_text().replace("dut.LATENCY", latency))
    assert simulate("gates.v", "unit_tb.v").stdout.startswith("PASS")


@needs("iverilog")
@pytest.mark.parametrize("table", ["sigmoid"], indirect=True)
def test_the_bench_finds_a_wrong_bit_and_follows_a_longer_latency(table, tmp_path):
    module, text = tmp_path / "unit.v", verilog(table, "unit")
    module.write_text(re.sub(r"LATENCY = \d+", "LATENCY = 11", text))
    assert simulate("unit.v", "unit_tb.v").stdout.startswith("PASS")
    module.write_text(text.replace("assign y = ", "assign y = (x == 77) ^ "))
    result = simulate("unit.v", "unit_tb.v")
    assert result.returncode != 0
    assert "FAIL: 1 of 4096" in result.stdout


@pytest.mark.parametrize("write", [verilog, verilog_testbench])
def test_a_name_stays_a_name(write):
    table = fitted("gelu")
    for name in [
        "",
        "9a",
        "a b",
        "é",
        "a\n",
        "x; initial $system(1)",
        "module",
        "logic",
        "clk",
        "a" * 999,
    ]:
        with pytest.raises(ValueError, match="such as") as caught:
            write(table, name=name)
        suggested = re.search(r"such as '(\w+)'$", str(caught.value))[1]
        assert f"module {suggested}" in write(table, name=suggested)
    with pytest.raises(TypeError, match="expected a str"):
        write(table, name=3)
    with pytest.raises(ValueError, match="only a fixed-point table"):
        write(pypace.fit("gelu", pieces=4, degree=1, arithmetic="pace"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_vectors_of_the_pace_unit(dtype):
    table = pypace.fit("tanh", pieces=4, degree=1, arithmetic="pace", dtype=dtype)
    inputs, outputs = vectors(table)
    assert_same_bits(outputs.view(dtype), table(inputs.view(dtype)))
    assert np.unique(inputs >> 8 * inputs.itemsize - 16).size == 2**16
    assert np.isin(np.asarray(table.partition_points, dtype).view(inputs.dtype), inputs).all()
    with pytest.raises(ValueError, match="its arithmetic is 'wide'"):
        vectors(pypace.fit("tanh"))


def test_the_words_of_a_fixed_point_table(rng):
    table = random_table(rng, 3, 1, **SMALL, zeros=[2, 5])
    words, path = to_words(table).view(np.int32), table.definition.modes.fixed
    assert (words[6:] / 16 == table.partition_points).all()
    scales = 2.0 ** np.array([[2 + 4 - path.shift], [5]]) / 2 ** (3 + path.guard_bits)
    assert (words[:6].reshape(2, 3) * scales == table.local_coeffs.T).all()
