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


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """The build backend on a machine with no nvcc and no driver. Its wheels are empty."""

    def build_wheel(folder, *_):
        name = "pypace-1-cp311-cp311-linux_x86_64.whl"
        with pytest.importorskip("wheel.wheelfile").WheelFile(Path(folder, name), "w") as wheel:
            tag = "Tag: cp311-cp311-linux_x86_64"
            wheel.writestr("pypace-1.dist-info/WHEEL", f"Wheel-Version: 1.0\n{tag}\n")
        return name

    mesonpy = mock.Mock(build_wheel=build_wheel, get_requires_for_build_wheel=lambda _: [])
    monkeypatch.setitem(sys.modules, "mesonpy", mesonpy)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    path = ROOT / "libpace" / "python" / "build_backend.py"
    backend = runpy.run_path(path)["build_wheel"].__globals__
    backend |= {
        "DEFAULT_TOOLKIT": None,
        "_driver_version": lambda: 0,
        "sys": mock.Mock(path=[], executable=sys.executable),
        "sysconfig": mock.Mock(get_path=lambda _: tmp_path),
    }
    return backend


def install_by_pip(toolkit):
    (site := toolkit.parent / "nvidia").mkdir()
    return toolkit.rename(site / "cu13")


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_pip_uses_an_nvcc_that_is_off_path(backend, toolkit, tmp_path, variable, hook):
    os.environ[variable] = str(toolkit)
    assert backend["get_requires_for_build_wheel"]({"setup-args": "-Dcuda=enabled"}) == []
    backend[hook](tmp_path)
    assert shutil.which("nvcc") == str(toolkit / "bin" / "nvcc")


def test_pip_uses_the_nvcc_that_it_installed(backend, toolkit, tmp_path):
    toolkit = install_by_pip(toolkit)
    backend["build_wheel"](tmp_path)
    assert shutil.which("nvcc") == str(toolkit / "bin" / "nvcc")
    assert os.environ["LIBRARY_PATH"] == str(toolkit / "lib")


@pytest.mark.parametrize(
    ("driver", "options", "fetched"),
    [
        (0, [], False),
        (12080, [], False),
        (13000, [], True),
        (0, ["-Dcuda=enabled"], True),
        (13000, ["-Dcuda=disabled"], False),
    ],
)
def test_nvcc_is_fetched_for_a_gpu_or_on_request(backend, driver, options, fetched):
    backend["_driver_version"] = lambda: driver
    required = backend["get_requires_for_build_wheel"]({"setup-args": options})
    assert required == [backend["PIP_TOOLKIT"]] * fetched


def test_the_wheel_is_for_any_python(backend, tmp_path):
    assert backend["build_wheel"](tmp_path) == "pypace-1-py3-none-linux_x86_64.whl"
    assert [path.name for path in tmp_path.iterdir()] == ["pypace-1-py3-none-linux_x86_64.whl"]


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
