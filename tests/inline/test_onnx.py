"""ONNX export, checked with ONNX Runtime."""

# ruff: noqa: E402
import numpy as np
import pytest

torch = pytest.importorskip("torch", minversion="2.9")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

import pypace
from inline_cases import CASES, assert_equal_to_rounding, inputs_for, table_of
from pypace._inline import torch as printer
from pypace._inline.evaluation import Evaluator
from pypace._inline.nodes import argument
from pypace._spec.dtypes import arithmetic_dtype
from pypace.torch import PwPA, attention

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, torch.nn.ModuleList(modules)

    def forward(self, inputs):
        return self.function(*inputs)


def exported(model, *inputs):
    """The model in ONNX Runtime, for inputs of any length along their first axis."""
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in inputs]
    program = torch.onnx.export(
        model.eval(), (list(inputs),), dynamic_shapes=(shapes,), verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_the_printer_of_operators(case, dtype):
    table = table_of(case)
    definition, x = table.definition, inputs_for(table, dtype)
    arrays = definition.coeffs, definition.points, definition.origins
    tensors = [None if array is None else torch.tensor(array) for array in arrays]
    numbers = printer.prepare(definition.description, dtype, "cpu", *tensors)
    y = Evaluator.of(definition).evaluate(argument("x", arithmetic_dtype(dtype)), dtype)
    result = printer.run(y, torch.from_numpy(x), numbers).to(getattr(torch, dtype))
    assert_equal_to_rounding(result.numpy(), table, x)


def test_tables_and_modules():
    cases = ["cubics", "periodic", "float32 exp", "float64 rsqrt", "float16 unit reciprocal"]
    tables = [table_of(case) for case in (*cases, "clamp", "float16 unit")]
    tables.append(pypace.Table(np.float32([[1.000001, 1e-9]]), [0, 1]))
    modules = PwPA(tables[-3], trainable=True), PwPA(tables[-2])
    functions = [*tables[:-3], *modules, tables[-1]]
    xs = [inputs_for(table, table.dtype) for table in tables]
    model = Model(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], *modules)
    results = exported(model, *[torch.from_numpy(x[:5]) for x in xs])(*xs)
    for result, table, x in zip(results, tables, xs, strict=True):
        assert_equal_to_rounding(result, table, x)
    assert results[-1][xs[-1] == 0] == pytest.approx(1e-9, rel=1e-6, abs=0)
    assert results[-1][xs[-1] == 1][0] == np.float32(1.000001)


@pytest.mark.parametrize("kind", ["reduced", "bounded"])
def test_row_operations_and_attention(kind):
    exp, reciprocal, rsqrt = (
        pypace.fit(name, pieces=2, degree=1)
        if kind == "reduced"
        else pypace.fit(function, domain, pieces=2, degree=1)
        for name, function, domain in [
            ("exp", np.exp, (-3, 0)),
            ("reciprocal", np.reciprocal, (3, 7)),
            ("rsqrt", lambda x: x**-0.5, (1, 2)),
        ]
    )
    weight = torch.linspace(1, 2, 6)

    def rows(x):
        return [
            pypace.softmax(x.masked_fill(x < -2, -torch.inf).T, 0, exp=exp, reciprocal=reciprocal),
            pypace.layer_norm(x + 100, weight, -weight, 1e-12, rsqrt=rsqrt),
            pypace.rms_norm(x * 30, weight, rsqrt=rsqrt),
            attention(x, x, x, is_causal=True, exp=exp, reciprocal=reciprocal),
            rsqrt(x, gate=x),
        ]

    x = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    for result, wanted in zip(exported(Model(rows), x[:4])(x), rows(x), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)
