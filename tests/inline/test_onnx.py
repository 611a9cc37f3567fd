"""ONNX export, checked with ONNX Runtime. As it is slow, most cases run only its operators."""

# ruff: noqa: E402
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import pypace
from fixed_cases import fitted
from inline_cases import CASES, assert_equal_to_rounding, inputs_for, table_of
from pypace._frameworks.torch import onnx
from pypace._functions import in_role
from pypace._ops import DEFAULTS, EVALUATE, LAYER_NORM, RMS_NORM, Options
from pypace._runtime.sources import Arrays
from pypace.torch import PwPA, attention

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

FUNCTIONS = {"exp": np.exp, "reciprocal": np.reciprocal, "rsqrt": lambda x: x**-0.5}


def coarse(role, domain=None, **options):
    return pypace.fit(FUNCTIONS[role] if domain else role, domain, pieces=2, degree=1, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_the_operators_of_a_table_in_tensors(case, dtype):
    table = table_of(case)
    definition, x = table.definition, inputs_for(table, dtype)
    arrays = definition.coeffs, definition.points, definition.origins
    coeffs, *others = (None if array is None else torch.tensor(array) for array in arrays)
    source = Arrays(
        (coeffs.to(getattr(torch, table.dtype)), *others), definition.description.to_text()
    )
    y = onnx.spell_out(EVALUATE, [source], [torch.from_numpy(x), None], DEFAULTS)
    assert_equal_to_rounding(y.numpy(), table, x)


@pytest.mark.parametrize(
    ("role", "table"),
    [
        *[(role, lambda role=role: coarse(role)) for role in FUNCTIONS],
        ("exp", lambda: coarse("exp", (-3, 0))),
        ("exp", lambda: coarse("exp", arithmetic="pace", dtype="float16")),
        ("reciprocal", lambda: coarse("reciprocal", (3, 7))),
        ("reciprocal", lambda: coarse("reciprocal", arithmetic="pace", dtype="float16")),
        ("rsqrt", lambda: coarse("rsqrt", (1, 2))),
        *[(role, lambda role=role: fitted(role)) for role in FUNCTIONS],
        ("rsqrt", lambda: coarse("rsqrt", (0.01, 0.3))),
    ],
)
def test_the_operators_of_a_role(role, table, rng):
    table = table()
    x = torch.tensor([*2.0 ** rng.uniform(-20, 20, 500), 1, 3, np.nan]).float()
    x = torch.cat([-x, torch.tensor([0, 1, -torch.inf])]) if role == "exp" else x
    y = onnx.spell_out(EVALUATE, [table._plans], [x, None], Options(role=role))
    torch.testing.assert_close(y, in_role(table, role, x), rtol=1e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("pieces", [1, 3])
def test_the_operators_of_columns(pieces, rng, monkeypatch):
    coeffs, points = rng.normal(size=(pieces, 3, 4)), np.linspace(-1, 1, pieces + 1)
    table, x = pypace.Table(coeffs, points), torch.from_numpy(rng.normal(size=(5, 4, 2)))
    matrices = pypace.Table(coeffs.reshape(pieces, 3, 2, 2), points)
    soa = torch.from_numpy(coeffs).transpose(0, 1), torch.from_numpy(points)

    def calls():
        return matrices(x), table(x, axis=1, gate=x), pypace.pwpa(x, *soa, AoS=False, axis=-2)

    expected = calls()
    monkeypatch.setattr(onnx, "is_exporting_to_onnx", lambda: True)
    with torch.overrides.BaseTorchFunctionMode():  # It makes the calls watched ones.
        torch.testing.assert_close(calls(), expected)


def test_the_operators_of_the_norms():
    rsqrt, weight = coarse("rsqrt"), torch.linspace(1, 2, 6)
    x = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)) + 1000
    for operation, norm, vectors in [
        (LAYER_NORM, pypace.layer_norm, [weight, -weight]),
        (RMS_NORM, pypace.rms_norm, [weight]),
    ]:
        y = onnx.spell_out(operation, [rsqrt._plans], [x, *vectors], Options(eps=0.1))
        torch.testing.assert_close(y, norm(x, *vectors, 0.1, rsqrt=rsqrt))


def test_an_export_in_onnx_runtime():
    pytest.importorskip("torch", minversion="2.9")
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    clamped, periodic = table_of("clamp"), table_of("periodic")
    nearly_identity = pypace.Table(np.float32([[1.000001, 1e-9]]), [0, 1])
    exp, reciprocal, rsqrt = coarse("exp"), coarse("reciprocal"), coarse("rsqrt")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.clamped = PwPA(clamped, trainable=True)

        def forward(self, x, rows):
            return (
                self.clamped(x),
                periodic(x),
                nearly_identity(rows, gate=rows + 1),
                pypace.layer_norm(rows, eps=1e-12, rsqrt=rsqrt),
                attention(rows, rows, rows, is_causal=True, exp=exp, reciprocal=reciprocal),
            )

    x = torch.from_numpy(inputs_for(clamped, "float32"))
    rows = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    rows[0] = 0
    model, shapes = Model().eval(), [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.onnx.export(model, (x[:5], rows[:4]), dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    results = session.run(None, {"x": x.numpy(), "rows": rows.numpy()})
    for result, wanted in zip(results, model(x, rows), strict=True):
        np.testing.assert_allclose(result, wanted.detach(), rtol=1e-5, atol=1e-5)
    assert results[2][0, 0] == np.float32(1e-9)
