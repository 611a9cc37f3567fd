"""Decides which examples and blocks of documentation can run on this machine."""

import ast
import importlib.metadata
import importlib.util
import re
import symtable

import pytest
from packaging.version import Version

OPTIONAL_PACKAGES = {
    *("cupy", "cupyx", "dask", "distributed", "jax", "matplotlib", "ml_dtypes"),
    *("onnx", "onnxruntime", "onnxscript", "pandas", "torch", "transformers", "triton", "xarray"),
}


def imported_packages(code):
    """`pypace.torch` counts as torch too."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return {part for name in names for part in name.removeprefix("pypace.").split(".")[:1]}


def missing_packages(code):
    wanted = imported_packages(code) & OPTIONAL_PACKAGES
    return sorted(name for name in wanted if not is_usable(name))


def is_usable(package):
    if importlib.util.find_spec(package) is None:
        return False
    # An old PyTorch brings an old Triton with it.
    return package != "triton" or Version(importlib.metadata.version("triton")) >= Version("3.6")


def uses_gpu(code):
    return "cupy" in imported_packages(code) or re.search(r"""["'.]cuda\b""", code) is not None


def needs_gpu(code):
    return uses_gpu(code) and "is_available()" not in code


def cases(path, code):
    """Parameters (path, on_gpu): a run without a GPU, and one with it if that adds anything."""
    yield pytest.param(path, False, id=path.name)
    if uses_gpu(code):
        yield pytest.param(path, True, id=f"{path.name}-gpu", marks=pytest.mark.gpu)


def environment(on_gpu):
    return {} if on_gpu else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def python_blocks(page):
    """Each ```python block, padded so that its line numbers are the page's."""
    text = page.read_text()
    matches = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def runnable(blocks, on_gpu):
    """Leaves out blocks that cannot run, and those that use a name that only such a one binds."""
    kept, defined, lost = [], set(), set()
    for block in blocks:
        symbols = symtable.symtable(block, "block", "exec").get_symbols()
        bound = {each.get_name() for each in symbols if each.is_local()}
        used = {node.id for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Name)}
        if missing_packages(block) or (needs_gpu(block) and not on_gpu) or (used - bound) & lost:
            lost |= bound - defined
        else:
            kept.append(block)
            defined |= bound
            lost -= bound
    return kept
