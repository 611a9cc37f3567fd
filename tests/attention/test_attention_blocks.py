"""The general path of attention, and what all paths share."""

# ruff: noqa: E402
import functools

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close

import pypace
from attention_cases import (
    additive_mask,
    boolean_mask,
    fitted,
    reference,
    tensors,
    with_gradients,
)
from pypace.torch._attention import attention, attention_with, blocks, replays


@pytest.fixture(params=["one block", "many blocks"])
def _blocks(request, monkeypatch):
    replays.REPLAYS.clear()
    if request.param == "many blocks":
        monkeypatch.setitem(blocks.MOST_SCORES, "cpu", 40)
        monkeypatch.setitem(blocks.MOST_QUERIES, "cpu", 3)


PLAIN = (2, 3, 7, 4), (2, 3, 5, 4), (2, 3, 5, 6)
CASES = {
    "plain": (PLAIN, None, {}),
    "causal": (PLAIN, None, {"is_causal": True, "scale": -0.7}),
    "causal with more keys": (((4, 4), (11, 4), (11, 2)), None, {"is_causal": True}),
    "boolean": (PLAIN, boolean_mask(2, 1, 7, 5), {}),
    "padding": (PLAIN, boolean_mask(2, 1, 1, 5), {"is_causal": True}),
    "additive": (PLAIN, additive_mask(3, 7, 5), {"is_causal": True}),
    "bias of keys": (PLAIN, tensors((5,))[0], {}),
    "grouped": (((2, 6, 7, 4), (2, 2, 5, 4), (2, 2, 5, 3)), None, {"enable_gqa": True}),
    "unlike groups": (((6, 7, 4), (2, 5, 4), (3, 5, 3)), None, {"enable_gqa": True}),
    "broadcast": (((3, 1, 7, 4), (2, 1, 2, 5, 4), (5, 3)), None, {}),
}


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    shapes, mask, options = CASES[case]
    inputs = tensors(*shapes) + ([] if mask is None else [mask])
    ours, expected = (
        with_gradients(functools.partial(function, **options, **fitted()), *inputs)
        for function in (attention, reference)
    )
    assert_close(ours, expected)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (9, 4)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_a_causal_bias(queries, keys):
    from torch.nn.attention.bias import causal_lower_right

    inputs = tensors((2, queries, 4), (2, keys, 4), (2, keys, 4))
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    result = attention(*inputs, causal_lower_right(queries, keys), **fitted())
    assert_close(result, reference(*inputs, mask, **fitted()))


@pytest.mark.usefixtures("_blocks")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_higher_derivatives_forward_mode_and_vmap():
    q, k, v = tensors((7, 2), (7, 2), (7, 2))
    results = []
    for function in (attention, reference):

        def loss(q, function=function):
            return function(q, k * q, v, is_causal=True, **fitted(2, 3)).square().sum()

        leaf = q.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        results.append(
            (
                torch.autograd.grad(first.square().sum(), leaf),
                torch.func.jvp(torch.func.grad(loss), (q,), (v,)),
                torch.func.grad(lambda q: torch.func.grad(loss)(q).square().sum())(q),
                torch.func.vmap(torch.func.grad(loss))(torch.stack([q, v])),
            )
        )
    assert_close(*results)


@pytest.mark.usefixtures("_blocks")
def test_dropout_is_the_same_forward_and_backward():
    torch.manual_seed(0)
    zeros, value = torch.zeros(64, 2), torch.eye(64).requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        weights = attention(zeros, zeros, value, dropout_p=0.25, **fitted(8, 3))
        weights.backward(torch.eye(64))
    assert weights.unique().tolist() == pytest.approx([0, 1 / 48], abs=1e-6)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert len((weights == 0).unique(dim=0)) == 64
    assert_close(value.grad, weights.T)
    assert not attention(zeros, zeros, value, dropout_p=1, **fitted()).any()


def test_a_repeated_call_heeds_its_own_tensors_and_settings():
    q, k, v = tensors((1, 4, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4))
    mask = boolean_mask(1, 1, 3, 5)
    for inputs in ([q, k, k, mask], [-q, k, v, ~mask], [q, v, k, mask.double()]):
        for options in (fitted(), fitted(3, 1), {"scale": 2, "is_causal": True, **fitted()}):
            results = (f(*inputs, enable_gqa=True, **options) for f in (attention, reference))
            assert_close(*results)


def test_autograd_keeps_no_scores():
    inputs = [t.requires_grad_() for t in tensors(*[(1500, 2)] * 3, dtype=torch.float32)]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        attention(*inputs, is_causal=True, **fitted())
    assert max(sizes) == 3000


@pytest.mark.usefixtures("_blocks")
def test_the_result_has_the_querys_layout_and_autocasts_dtype():
    q, k, v = (t.transpose(1, 2) for t in tensors(*[(2, 5, 3, 4)] * 3, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        result = attention(q, k, v, **fitted())
    assert result.stride() == q.stride()
    expected = reference(q.bfloat16(), k.bfloat16(), v.bfloat16(), **fitted())
    assert_close(result, expected.bfloat16())


@pytest.mark.parametrize("sizes", [(0, 3, 5, 4), (2, 0, 5, 4), (2, 3, 0, 4), (2, 3, 5, 0)])
def test_empty_dimensions(sizes):
    batch, queries, keys, width = sizes
    inputs = tensors((batch, queries, width), (batch, keys, width), (batch, keys, 2))
    ours = with_gradients(functools.partial(attention, **fitted(8, 3)), *inputs)
    exact = with_gradients(lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v, *inputs)
    assert_close(ours, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("_blocks")
def test_any_softmax_can_be_used():
    inputs = tensors(*PLAIN)
    result = attention_with(lambda scores: scores.softmax(-1), *inputs, is_causal=True)
    assert_close(result, torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": [[1.0]]}, TypeError, "query is a list"),
        ({"key": torch.ones(2, 4, 5, 8).double()}, TypeError, "expected the same one"),
        ({"key": torch.ones(2, 4, 5, 8, device="meta")}, ValueError, "key is on meta"),
        ({"key": torch.ones(2, 4, 5, 7)}, ValueError, r"expected \(..., L, E\)"),
        ({"value": torch.ones(2, 4, 6, 8)}, ValueError, r"expected \(..., L, E\)"),
        ({"query": torch.ones(8)}, ValueError, r"expected \(..., L, E\)"),
        ({"query": torch.ones(2, 8, 3, 8)}, ValueError, "need enable_gqa"),
        ({"query": torch.ones(2, 6, 3, 8), "enable_gqa": True}, ValueError, "a multiple"),
        ({"attn_mask": torch.ones(3, 5, dtype=torch.int64)}, TypeError, "attn_mask has dtype"),
        ({"attn_mask": torch.ones(5, 3)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(2, 2, 4, 3, 5)}, ValueError, "attn_mask has shape"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"exp": pypace.Table([[[1.0, 1.0]]], [-9, 0])}, ValueError, "have shape"),
        ({"exp": torch.exp}, TypeError, "expected a Table"),
    ],
)
def test_bad_arguments(changes, error, message):
    key = torch.ones(2, 4, 5, 8)
    arguments = {"query": torch.ones(2, 4, 3, 8), "key": key, "value": key, **fitted()}
    with pytest.raises(error, match=message):
        attention(**arguments | changes)
