"""`pypace.triton.function`: a table inside a user's kernel."""

# ruff: noqa: E402
import numpy as np
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", minversion="3.6")

import triton.language as tl

import oracle
import pypace
from helpers import assert_same_bits
from inline_cases import CASES, assert_equal_to_rounding, expected, inputs_for, table_of
from pypace.triton import function
from triton_kernels import (
    DEVICE,
    IS_INTERPRETING,
    compiling_for,
    not_interpreted,
    run_in_interpreter,
    runs_kernels,
)

RELU = function(pypace.Table([[0, 0], [1, 0]], [-9, 0, 9]))
SQUARE = function(pypace.Table([[1, 0, 0]], [-9, 9]))


@triton.jit
def apply(x, y, count, F: tl.constexpr, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    result = F(tl.load(x + index, index < count))
    tl.static_assert(result.dtype == x.dtype.element_ty)
    tl.store(y + index, result, index < count)


@triton.jit
def on_a_matrix_and_a_scalar(x):
    index = 4 * tl.arange(0, 2)[:, None] + tl.arange(0, 4)[None, :]
    tl.store(x + index, RELU(tl.load(x + index)) + SQUARE(RELU(tl.load(x + 8))))


@runs_kernels
@pytest.mark.parametrize("case", CASES)
def test_values(case, dtype):
    if IS_INTERPRETING and dtype == "bfloat16":
        pytest.skip("the interpreter's casts to and from bfloat16 are not exact")
    if IS_INTERPRETING and dtype != "float32" and case not in ("clamp", "float64", "float16 unit"):
        pytest.skip("the interpreter is slow")
    x = inputs_for(table := table_of(case), dtype)
    given = torch.from_numpy(oracle.wide(x)).to(DEVICE, getattr(torch, dtype))
    result, size = torch.empty_like(given), 1 << 17 if IS_INTERPRETING else 256
    size = min(size, triton.next_power_of_2(x.size))
    apply[(triton.cdiv(x.size, size),)](given, result, x.size, function(table), size)
    y = oracle.round_to(result.double().cpu().numpy(), dtype)
    if IS_INTERPRETING:
        assert_equal_to_rounding(y, table, x)
    else:
        assert_same_bits(y, expected(table, x), x)


@runs_kernels
def test_two_tables_as_globals_on_any_shape():
    x = torch.arange(-4.0, 5.0, device=DEVICE)
    on_a_matrix_and_a_scalar[(1,)](x)
    assert x.tolist() == [16, 16, 16, 16, 16, 17, 18, 19, 4]


@not_interpreted
def test_in_the_interpreter():
    run_in_interpreter(__file__)


@not_interpreted
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("case", "dtype"),
    [("many pieces", "bfloat16"), ("periodic", "float64"), ("float16 unit reciprocal", "float32")],
)
def test_it_compiles(capability, case, dtype):
    x = torch.empty(1, dtype=getattr(torch, dtype))
    with compiling_for(capability):
        kernel = apply.warmup(x, x, 5, function(table_of(case)), 128, grid=(1,))
    assert f".target sm_{capability}" in kernel.asm["ptx"]


@not_interpreted
def test_refusals():
    with pytest.raises(TypeError, match="expected a Table"):
        function("gelu")
    with pytest.raises(ValueError, match="the limit is 65536"):
        function(pypace.Table(np.ones((2**16, 2)), np.arange(2**16 + 1)))
    x = torch.empty(1, dtype=torch.int32)
    with compiling_for(90), pytest.raises(triton.CompilationError) as error:
        apply.warmup(x, x, 5, RELU, 128, grid=(1,))
    assert "x must be float16" in str(error.value.__cause__)
