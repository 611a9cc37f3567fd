"""torch.compile fuses a small table, with the operator's bits."""

# ruff: noqa: E402
import pytest

torch = pytest.importorskip("torch", minversion="2.11")

from torch._inductor.utils import run_and_get_code

import oracle
import pypace
from helpers import assert_same_bits
from inline_cases import inputs_for, table_of
from pypace.torch import PwPA

ON_CPU = ["clamp", "steps", "float32 unit"]
ON_GPU = [
    *ON_CPU,
    "one constant",
    "cubics",
    "zero",
    "float16",
    "nan",
    "float32 exp",
    "float32 reciprocal",
    "float32 rsqrt",
]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("nothing is fused on this CPU")


def assert_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*(tensor.detach().cpu().double().numpy() for tensor in pair))


def values_and_gradients(function, x):
    x = x.detach().requires_grad_()
    results = function(x)
    return [*results, *torch.autograd.grad(results, x, [torch.ones_like(y) for y in results])]


@pytest.mark.parametrize(
    ("device", "dtype", "cases"),
    [
        ("cpu", "float32", ON_CPU),
        pytest.param("cuda", "float32", ON_GPU, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", ["clamp", "cubics", "float32 exp"], marks=pytest.mark.gpu),
    ],
)
def test_forward_and_backward_have_the_operators_bits(device, dtype, cases):
    tables = [table_of(case) for case in cases]
    functions = [
        *tables,
        PwPA(table_of("clamp")).to(device),
        lambda x: tables[0](x, gate=x.detach()),
    ]
    rows = [inputs_for(table, dtype)[: 1 << 16 if dtype != "float32" else 4500] for table in tables]
    rows += [rows[0], rows[0]]
    x = torch.stack([torch.from_numpy(oracle.wide(row)) for row in rows])

    def model(x):
        # A table needs a neighbour to be fused with. Triton's own negation would lose a -0.
        return [function(row * -1) for function, row in zip(functions, x, strict=True)]

    x = -x.to(device, getattr(torch, dtype))
    results, codes = run_and_get_code(values_and_gradients, torch.compile(model, fullgraph=True), x)
    assert len(codes) == 2
    assert not any("= torch.ops.pypace" in code for code in codes)
    assert_same(results, values_and_gradients(model, x))


def test_one_kernel_serves_all_tables_of_a_size_and_a_large_or_lone_one_stays_an_operator(rng):
    def model(table, x):
        return table(x + 1) * 2 + x

    def table_with(pieces, origins=None):
        return pypace.Table(
            rng.normal(size=(pieces, 3)).astype("f"),
            sorted(rng.normal(size=pieces + 1)),
            origins=origins,
        )

    compiled, x = torch.compile(model, fullgraph=True), torch.linspace(-3, 3, 100)
    with torch.inference_mode():
        _, (code,) = run_and_get_code(compiled, table_with(4), x)
        assert (code.count("async_compile.cpp"), code.count("= torch.ops.pypace")) == (1, 0)
        assert "in_out_ptr" not in code  # Inductor's tuner cannot time a kernel that has one.
        with torch.compiler.set_stance("fail_on_recompile"):
            for table in (table_with(4), table_with(4, [1, 2, 3, 4])):
                assert_same([compiled(table, x)], [model(table, x)])
        for function, table in [(model, table_with(500)), (lambda t, x: t(x.T), table_with(4))]:
            x = x.reshape(10, 10)
            y, (code,) = run_and_get_code(torch.compile(function, dynamic=False), table, x)
            assert "= torch.ops.pypace.evaluate.default" in code
            assert_same([y], [function(table, x)])


def test_a_modules_numbers_are_read_afresh_and_trained():
    module, x = PwPA(table_of("cubics"), trainable=True), torch.linspace(-3, 3, 100)
    compiled = torch.compile(lambda x: module(x + 0.5), fullgraph=True)
    for _ in range(2):
        results = [
            (y := f(x), *torch.autograd.grad(y.sum(), module.coeffs))
            for f in (compiled, lambda x: module(x + 0.5))
        ]
        torch.testing.assert_close(*results)
        module.coeffs.data += 1
    module.partition_points[3] = torch.nan
    assert compiled(x).isnan().all()
