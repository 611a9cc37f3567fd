"""PyTorch's and JAX's private names stand in one file each, and one that has gone does no harm."""

import ast
import re
from pathlib import Path

import pytest

import pypace
from helpers import run_python

SOURCES = sorted(Path(pypace.__file__).parent.rglob("*.py"))
FRAMEWORK_PATH = re.compile(r"(torch|jax)\b.*[.:]_(?!_)|jaxlib")
# These are documented: NamedTuple's methods, Dask's `_meta`, CuPy's flag, and the methods and
# registries that a subclass of `nn.Module` is meant to use.
DOCUMENTED = {
    "_asdict",
    "_fields",
    "_field_defaults",
    "_make",
    "_replace",
    "_meta",
    "_c_contiguous",
}
DOCUMENTED |= {"_apply", "_load_from_state_dict", "_getframe"}


def our_own_names():
    names = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(getattr(node, "id", None) or node.attr)
    return names


def private_names_in(source, allowed):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_foreign = re.match("_(?!_)", node.attr) and node.attr not in allowed
            if is_foreign or FRAMEWORK_PATH.match(ast.unparse(node).partition("(")[0]):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(FRAMEWORK_PATH.match, (module + each.name for each in node.names))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            yield from filter(FRAMEWORK_PATH.match, [str(node.value)])


def test_the_search_finds_every_spelling():
    source = "import jax._src\nfrom torch import _C\ntorch._C.f\nx._version\nget('torch._dynamo')"
    found = set(private_names_in(source, set()))
    assert found >= {"jax._src", "torch._C", "torch._C.f", "x._version", "torch._dynamo"}


def test_no_other_file_uses_one():
    allowed = DOCUMENTED | our_own_names()
    found = {
        (path.name, name)
        for path in SOURCES
        if path.name != "_private.py"
        for name in private_names_in(path.read_text(), allowed)
    }
    # This file asks whether the compiler has been imported, and must not import PyTorch itself.
    assert found == {("compilers.py", "torch._dynamo")}


WITHOUT = """
import pkgutil, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_gone" * name.endswith({gone!r}))
import pypace
x = torch.tensor([3.0], requires_grad=True)
square = pypace.Table([[1.0, 0, 0]], [0, 9])
square(x).backward()
print(x.grad.item())
try:
    print(torch.func.grad(square)(x[0].detach()).item())
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("gone", "under_func"),
    [
        (("_has_storage", "_len_torch_dispatch_stack", "_is_tracing", "_is_zerotensor"), "6.0"),
        (("enable_single_level_autograd_function",), "torch.func needs torch._functorch"),
    ],
    ids=["fallback", "error"],
)
def test_a_name_that_has_gone_stops_only_its_feature(gone, under_func):
    pytest.importorskip("torch")
    plain, transformed = run_python("-c", WITHOUT.format(gone=gone)).splitlines()
    assert plain == "6.0"
    assert transformed.startswith(under_func)


@pytest.mark.parametrize(
    ("module", "setting", "sentence"),
    [
        ("torch", "__version__ = type(torch.__version__)('2.3.1')", "PyTorch 2.4 or later"),
        ("jax", "__version_info__ = (0, 9, 2)", "JAX 0.10 or later"),
    ],
    ids=["torch", "jax"],
)
def test_a_framework_that_is_too_old_says_so(module, setting, sentence):
    pytest.importorskip(module)
    ones = "torch.ones(1)" if module == "torch" else "jax.numpy.ones(1)"
    program = f"import {module}, pypace\nx = {ones}\n{module}.{setting}\n"
    program += "try: pypace.pwpa(x, [[1.0]], [0, 1])\nexcept ImportError as error: print(error)"
    assert run_python("-c", program).startswith(f"pypace needs {sentence}, but this is")
