"""The benchmark command works. No test asserts a speed."""

import json

import pytest

from helpers import ROOT, run_python


def test_a_dry_run_prints_a_table_and_writes_json(tmp_path):
    pytest.importorskip("torch")
    path = tmp_path / "results.json"
    suites = ["evaluate", "sweep", "layouts", "gradients", "rows", "gate", "sizes", "cpu"]
    narrow = ["--shapes", "5x2", "--dtypes", "float32", "--peers", "base", "eager", "scipy"]
    command = ["-m", "bench", "--json", path, "--worst", "3"]
    printed = run_python(*command, *suites, *narrow, "--dry-run", cwd=ROOT)
    figures = json.loads(path.read_text())["figures"]
    assert {figure["suite"] for figure in figures} == set(suites)
    assert all(figure["ratio"] > 0 for figure in figures)
    assert "worst first" in printed
    chart = tmp_path / "chart.png"
    assert run_python(*command, "--show", "--chart", chart, cwd=ROOT) == printed
    assert chart.read_bytes().startswith(b"\x89PNG")
