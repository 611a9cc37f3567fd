"""`Table.source`: a table as a C function."""

import ctypes
import shutil

import numpy as np
import pytest

import pypace
from helpers import ROOT, assert_same_bits, run, run_python
from inline_cases import CASES, expected, inputs_for, table_of
from pypace._inline.c import function_name

NAMES = {case: function_name(f"table {case}") for case in CASES}
STRICT = ["-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
RELU = pypace.Table([[0, 0], [1, 0]], [-9, 0, 9])


def _dtype(table):
    return "float64" if table.dtype == "float64" else "float32"


def _program(entry, loop):
    """Every table's text, and for each a function `run_NAME(x, y, count)`."""
    parts = []
    for case, name in NAMES.items():
        table = table_of(case)
        kind = "double" if table.dtype == "float64" else "float"
        signature = f"{entry} void run_{name}(const {kind}* x, {kind}* y, int count)"
        parts += [table.source(name), f"{signature} {{ {loop} y[i] = {name}(x[i]); }}\n"]
    return "".join(parts)


ON_HOST = "for (int i = 0; i < count; ++i)"
ON_DEVICE = 'extern "C" __global__', "for (int i = threadIdx.x; i < count; i += blockDim.x)"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Built so that the compiler may fuse whatever it likes, and traps on undefined behaviour."""
    path = tmp_path_factory.mktemp("inline") / "tables.c"
    path.write_text(_program("", ON_HOST))
    options = ["-std=c99", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    traps = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    run(["cc", *options, *traps, *STRICT, path, "-o", path.with_suffix(".so"), "-lm"])
    return ctypes.CDLL(str(path.with_suffix(".so")))


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_the_tables(compiled, case):
    table = table_of(case)
    x = inputs_for(table, _dtype(table))
    y = np.empty_like(x)
    getattr(compiled, f"run_{NAMES[case]}")(x.ctypes, y.ctypes, x.size)
    wanted = expected(table, x)
    assert_same_bits(y, wanted, x)
    if table.arithmetic == "pace":
        assert np.array_equal(np.signbit(y[y == 0]), np.signbit(wanted[y == 0]))


def test_it_compiles_as_cpp_and_twice_in_one_file(tmp_path):
    (path := tmp_path / "tables.cpp").write_text(_program("", ON_HOST) + RELU.source("table_zero"))
    run(["c++", "-std=c++11", "-fsyntax-only", *STRICT, path])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_it_compiles_under_nvcc(tmp_path):
    (path := tmp_path / "tables.cu").write_text(_program(*ON_DEVICE))
    run(["nvcc", "-ptx", "-Werror=all-warnings", path, "-o", tmp_path / "tables.ptx"])


def test_it_compiles_under_nvrtc():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(_program(*ON_DEVICE).encode(), b"tables.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (nvrtc.nvrtcResult.NVRTC_SUCCESS,)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_bits_are_the_tables_on_a_gpu(tmp_path):
    cupy = pytest.importorskip("cupy")
    # CuPy's own compilation would flush subnormal numbers to zero.
    (path := tmp_path / "tables.cu").write_text(_program(*ON_DEVICE))
    run(["nvcc", "-cubin", "-arch=native", path, "-o", path.with_suffix(".cubin")])
    module = cupy.RawModule(path=str(path.with_suffix(".cubin")))
    for case, name in NAMES.items():
        x = inputs_for(table := table_of(case), _dtype(table))
        y = cupy.empty_like(on_gpu := cupy.asarray(x))
        module.get_function(f"run_{name}")((1,), (256,), (on_gpu, y, np.int32(x.size)))
        assert_same_bits(y.get(), expected(table, x), x)


@pytest.mark.parametrize("name", ["", "1a", "a b", "f(){}/*", "a\n", "gelü", "int", "tanh", "expf"])
def test_a_name_that_c_cannot_have_is_refused_or_mended(name):
    with pytest.raises(ValueError, match="expected an identifier"):
        RELU.source(name)
    assert f" {function_name(name)}(" in RELU.source(function_name(name))


def test_other_refusals():
    with pytest.raises(ValueError, match=r"columns of shape \(3,\)"):
        pypace.Table(np.ones((1, 2, 3)), [0, 1]).source("vector")
    with pytest.raises(ValueError, match="language is 'rust'"):
        RELU.source("relu", language="rust")
    with pytest.raises(ValueError, match="the limit is 65536"):
        pypace.Table(np.ones((2**16, 2)), np.arange(2**16 + 1)).source("large")


def test_the_example(tmp_path):
    """It follows the commands in its own comment."""
    shutil.copy(example := ROOT / "examples" / "inline_gelu.c", tmp_path)
    fit, export, build = (line.split()[2:] for line in example.read_text().splitlines()[2:5])
    for command in (fit, export):
        run_python("-m", "pypace", *command, cwd=tmp_path)
    run(["cc", *build], cwd=tmp_path)
    printed = np.array(run([tmp_path / "a.out"]).split(), float)
    assert printed == pytest.approx([-0.0455, -0.1587, 0, 0.8413, 1.9545], abs=0.01)
