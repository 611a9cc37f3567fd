"""Attention under torch.compile and torch.export, where it is one operator."""

# ruff: noqa: E402
import functools

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close

from attention_cases import additive_mask, fitted, tensors, with_gradients
from pypace.torch import attention
from pypace.torch._attention import operator


def model(q, k, v, mask, tables):
    return attention(q.transpose(1, 2), k, v, mask, enable_gqa=True, is_causal=True, **tables) * 2


def inputs(length, **options):
    shapes = (2, length, 4, 16), (2, 2, length + 1, 16), (2, 2, length + 1, 16)
    return [*tensors(*shapes, **options), additive_mask(length, length + 1).to(**options)]


@pytest.mark.parametrize(
    ("device", "dtype", "options"),
    [
        ("cpu", torch.float32, {"backend": "aot_eager", "dynamic": True}),
        pytest.param(
            "cuda",
            torch.bfloat16,
            {"mode": "reduce-overhead"},
            marks=[pytest.mark.gpu, pytest.mark.pooled],
        ),
    ],
)
def test_compiled_for_any_length_and_table(device, dtype, options):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    for length, tables in [(5, fitted())] * 3 + [(9, fitted()), (9, fitted(3, 1))]:
        given = inputs(length, dtype=dtype, device=device)
        results = [
            with_gradients(functools.partial(function, tables=tables), *given)
            for function in (compiled, model)
        ]
        assert_close(*results)


def test_a_transform_inside_a_compiled_function():
    pytest.importorskip("torch", minversion="2.11")
    (q, *others), tables = inputs(5, dtype=torch.float32), fitted()

    def tangent(q):
        return torch.func.jvp(lambda q: model(q, *others, tables), (q,), (q,))[1]

    assert_close(torch.compile(tangent, fullgraph=True, backend="aot_eager")(q), tangent(q))


def test_an_exported_program_holds_its_tables_and_can_be_trained(tmp_path):
    tables = fitted()

    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return model(q, k, v, mask, tables)

    given = inputs(5, dtype=torch.float32)
    torch.export.save(torch.export.export(Model(), tuple(given)), path := tmp_path / "model.pt2")
    loaded = torch.export.load(path).module()
    assert_close(with_gradients(loaded, *given), with_gradients(Model(), *given))


def test_the_operator_keeps_pytorchs_rules():
    q, k, v, mask = (tensor.requires_grad_() for tensor in inputs(5, dtype=torch.float32))
    texts = [operator.text_of(table, role) for role, table in fitted().items()]
    operands = (
        q.detach().transpose(1, 2).requires_grad_(),
        k,
        v,
        mask[None, None].detach(),
        None,
        None,
    )
    torch.library.opcheck(
        torch.ops.pypace.attention.default, (*operands, *texts, 0.3, 0.0, 0, True)
    )
