"""pypace's build backend: meson-python, with nvcc found or fetched, and a wheel for any Python."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import mesonpy
from mesonpy import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = dict[str, Any] | None

DEFAULT_TOOLKIT = "/usr/local/cuda"
# PyPI has no earlier nvcc, and what this one builds runs on every driver for CUDA 13 or later.
PIP_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"
PIP_TOOLKIT_VERSION = 13000  # as the driver counts


def _system_nvcc() -> str | None:
    """CUDA's installers leave nvcc off PATH, so this also looks where they put it."""
    toolkits = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), DEFAULT_TOOLKIT
    folders = [os.environ["PATH"], *(os.path.join(each, "bin") for each in toolkits if each)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _pip_nvcc() -> Path | None:
    """The nvcc that pip has installed for this build or, failing that, for the user."""
    for folder in [*sys.path, sysconfig.get_path("platlib")]:
        for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc"):
            return nvcc
    return None


def _driver_version() -> int:
    """The latest CUDA that this machine's driver can run, or 0 if it has none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _setup_args(settings: Settings) -> list[str]:
    given = (settings or {}).get("setup-args", [])
    return [given] if isinstance(given, str) else list(given)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """Adds nvcc and its headers where a GPU build is wanted and the machine has no toolkit."""
    required: list[str] = mesonpy.get_requires_for_build_wheel(config_settings)
    options = _setup_args(config_settings)
    if _system_nvcc() or "-Dcuda=disabled" in options:
        return required
    wanted = "-Dcuda=enabled" in options or _pip_nvcc() or _driver_version() >= PIP_TOOLKIT_VERSION
    return [*required, PIP_TOOLKIT] if wanted else required


get_requires_for_build_editable = get_requires_for_build_wheel


def _put_nvcc_on_path() -> None:
    if system_nvcc := _system_nvcc():
        _add_folder("PATH", Path(system_nvcc).parent)
    elif nvcc := _pip_nvcc():
        _add_folder("PATH", nvcc.parent)
        _add_folder("LIBRARY_PATH", nvcc.parents[1] / "lib")  # nvcc itself looks only in lib64


def _add_folder(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(folder)]))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds a wheel that is tagged for this platform, and for any Python.

    meson-python takes every library in a package for a CPython extension. Ours are loaded by cffi.
    """
    _put_nvcc_on_path()
    name = mesonpy.build_wheel(wheel_directory, config_settings, metadata_directory)
    retag = ["-m", "wheel", "tags", "--remove", "--python-tag=py3", "--abi-tag=none"]
    wheel = os.path.join(wheel_directory, name)
    return subprocess.check_output([sys.executable, *retag, wheel], text=True).strip()


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Installs the compiled library, and leaves the Python code in the checkout.

    meson-python's own editable wheel runs ninja at each import, which fails once pip has deleted
    its isolated build environment.
    """
    options = ["-Deditable=true", *_setup_args(config_settings)]
    settings = {**(config_settings or {}), "setup-args": options}
    return build_wheel(wheel_directory, settings, metadata_directory)
