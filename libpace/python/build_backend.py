"""pypace's build backend: meson-python, which is told where nvcc is and how to be editable."""

import os
import shutil
from typing import Any

import mesonpy
from mesonpy import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

get_requires_for_build_editable = get_requires_for_build_wheel


def _put_nvcc_on_path() -> None:
    """CUDA's installers leave nvcc off PATH, and pip would hide meson's warning about that."""
    if shutil.which("nvcc"):
        return
    for toolkit in os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda":
        if toolkit and shutil.which(os.path.join(toolkit, "bin", "nvcc")):
            os.environ["PATH"] += os.pathsep + os.path.join(toolkit, "bin")
            return


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    _put_nvcc_on_path()
    return mesonpy.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Installs the compiled library, and leaves the Python code in the checkout.

    meson-python's own editable wheel runs ninja at each import, which fails once pip has deleted
    its isolated build environment.
    """
    settings = dict(config_settings or {})
    given = settings.get("setup-args", [])
    settings["setup-args"] = ["-Deditable=true", *([given] if isinstance(given, str) else given)]
    return build_wheel(wheel_directory, settings, metadata_directory)
