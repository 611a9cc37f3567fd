"""What a build does about nvcc and what it installs. Nothing is compiled: .ci/run does that."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from unittest import mock

import pytest

from helpers import ROOT


@pytest.fixture
def toolkit(tmp_path):
    """A CUDA toolkit whose nvcc can compile nothing."""
    nvcc = tmp_path / "cuda" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 12.4, V12.4.0"\n')
    nvcc.chmod(0o755)
    return nvcc.parents[1]


def configure(source, folder, *options, first_on_path=()):
    pytest.importorskip("mesonbuild")
    folders = *first_on_path, Path(sys.executable).parent, os.environ["PATH"]
    return subprocess.run(
        [sys.executable, "-m", "mesonbuild.mesonmain", "setup", folder, source, *options],
        env={**os.environ, "PATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_pip_uses_an_nvcc_that_is_off_path(toolkit, tmp_path, monkeypatch, variable, hook):
    mesonpy = mock.Mock(build_wheel=lambda *_: shutil.which("nvcc"))
    monkeypatch.setitem(sys.modules, "mesonpy", mesonpy)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv(variable, str(toolkit))
    monkeypatch.setenv("PATH", str(tmp_path))
    backend = runpy.run_path(ROOT / "libpace" / "python" / "build_backend.py")
    assert backend[hook]("dist") == str(toolkit / "bin" / "nvcc")


def test_a_broken_nvcc_is_an_error_that_names_the_way_out(toolkit, tmp_path):
    result = configure(ROOT, tmp_path / "build", first_on_path=[toolkit / "bin"])
    assert result.returncode != 0
    assert "-Dcuda=disabled" in result.stdout


def test_no_bytecode_is_installed(tmp_path):
    source, build = tmp_path / "source", tmp_path / "build"
    caches = ["__pycache__", "a/b/__pycache__"]
    for cache in caches:
        (source / "pypace" / cache).mkdir(parents=True)
    for name in ("meson.build", "meson.options", "libpace"):
        (source / name).symlink_to(ROOT / name)
    result = configure(source, build, "-Dpython=true", "-Dcuda=disabled")
    assert result.returncode == 0, result.stdout
    plan = json.loads((build / "meson-info" / "intro-install_plan.json").read_text())
    (package,) = plan["install_subdirs"].values()
    assert sorted(package["exclude_dirs"]) == caches
    assert package["destination"] == "{py_platlib}/pypace"  # a pure wheel would be tagged "any"


def test_the_package_is_marked_as_typed():
    assert files("pypace").joinpath("py.typed").is_file()
