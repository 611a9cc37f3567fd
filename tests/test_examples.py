"""Every program in examples/ runs. The Python ones check their own results."""

import shutil

import pytest

import pypace
import snippets
from helpers import ROOT, compile_against_libpace, run, run_python

EXAMPLES = ROOT / "examples"
SCRIPTS = [
    case
    for path in sorted(EXAMPLES.glob("*.py"))
    for case in snippets.cases(path, path.read_text())
]
HARDSWISH = "0 -0.375 1.125 4\n"


@pytest.mark.parametrize(("script", "on_gpu"), SCRIPTS)
def test_python_example(script, on_gpu, tmp_path):
    code = script.read_text()
    imported = [EXAMPLES / f"{name}.py" for name in snippets.imported_packages(code)]
    lacks = any(snippets.missing_packages(path.read_text()) for path in imported if path.exists())
    if lacks or not snippets.runnable([code], on_gpu):
        pytest.skip("it needs a GPU or a package that is not here")
    assert run_python(script, cwd=tmp_path, env=snippets.environment(on_gpu))


def test_c_example(tmp_path):
    program = compile_against_libpace(EXAMPLES / "evaluate.c", tmp_path)
    assert run([program]).removeprefix("-") == HARDSWISH


@pytest.fixture
def gpu_program(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    program, library_dir = tmp_path / "evaluate_gpu", pypace.get_library_dir()
    paths = [f"-I{pypace.get_include()}", f"-L{library_dir}", f"-Xlinker=-rpath={library_dir}"]
    run(["nvcc", EXAMPLES / "evaluate_gpu.c", "-o", program, *paths, "-lpace"])
    return program


@pytest.mark.gpu
def test_c_example_on_the_gpu(gpu_program):
    assert run([gpu_program]).removeprefix("-") == HARDSWISH


def test_the_gpu_example_says_why_it_cannot_run(gpu_program):
    with pytest.raises(AssertionError, match=r"\n.*(CUDA|GPU)"):
        run([gpu_program], env=snippets.environment(on_gpu=False))
