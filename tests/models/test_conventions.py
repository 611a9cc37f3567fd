"""What `approximate` keeps of PyTorch's own operators: dtypes, layouts and rounding."""

import pytest

import pypace
from torch_cases import assert_equal, torch
from torch_models import COARSE, FINE, NONE, Calls, HandGELU, data

nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
approximate, attention = pypace.torch.approximate, F.scaled_dot_product_attention

CALLS = {
    "softmax": lambda x: x.softmax(-1),
    "softmax with a dtype": lambda x: x.softmax(-1, dtype=x.dtype),
    "layer_norm": lambda x: F.layer_norm(x, [8]),
    "rms_norm": lambda x: F.rms_norm(x, [8], eps=0.1),
    "group_norm": lambda x: F.group_norm(x, 2),
    "logsigmoid": F.logsigmoid,
    "softplus": lambda x: F.softplus(x, 2),
    "gelu": F.gelu,
    "glu": F.glu,
    "exp": torch.exp,
    "exp in place": lambda x: x.clone().exp_(),
    "power": lambda x: (x * x) ** 0.5,
    "one over sqrt": lambda x: 1 / (x * x + 1).sqrt(),
    "reciprocal": lambda x: (x * x + 1).sqrt().reciprocal(),
    "norm": lambda x: x.norm(dim=-1),
    "attention": lambda x: attention(x, x, x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_pytorchs_dtype(name):
    model, x = Calls(CALLS[name]), data((2, 4, 6, 8), "cuda").half()
    with torch.autocast("cuda", torch.float16):
        with approximate(model, **FINE):
            y = model(x)
        assert_close(y, model(x), rtol=1e-2, atol=1e-2)


def test_autocast_rounds_attentions_inputs_and_mask():
    x, mask = data((1, 2, 5, 8)), 1000 + data((5, 5))
    with approximate(model := Calls(attention), **FINE):
        expected = model(*(t.bfloat16() for t in (x, x, x, mask)))
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(model(x, x, x, mask), expected)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "group_norm", "logsigmoid", "attention"])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 2, 0, 3), (0, 3, 1, 2)], ids=str)
def test_results_have_pytorchs_layout_so_that_view_works(torch_library, name, order):
    model, x = Calls(CALLS[name]), data((2, 8, 8, 8), torch_library.device).permute(order)
    with approximate(model, **FINE):
        y = model(x)
    assert_close(y, model(x), rtol=1e-3, atol=1e-3, check_stride=True)


@pytest.mark.parametrize(
    "function",
    [
        F.glu,
        lambda x: F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]),
        lambda x: attention(x / 4, x / 4, x),
    ],
    ids=["glu", "group_norm", "attention"],
)
def test_16_bit_results_are_rounded_once(torch_library, function, request):
    if torch_library.device == "cuda" and "attention" in request.node.name:
        pytest.skip("the fused kernel rounds the weights too")
    model, x = Calls(function), data((2, 16, 32), torch_library.device).bfloat16()
    with approximate(model, **FINE):
        assert_equal(model(x), model(x.float()).bfloat16())


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_wider_weight():
    model, x = nn.RMSNorm(6), data().bfloat16()
    with approximate(model, **FINE):
        y = model(x)
    assert_close(y, model(x), rtol=1e-2, atol=0)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_deviation_whose_square_float32_cannot_hold(scale):
    model, x = Calls(lambda x: x.std(-1)), scale * data()
    with approximate(model, **FINE):
        y = model(x)
    assert_close(y, x.double().std(-1).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("wrong", [{"value": torch.float64}, {"attn_mask": torch.int64}], ids=str)
def test_attention_refuses_what_pytorch_refuses(wrong):
    x = data((1, 4, 4))
    options = {"value": x, **{name: x.to(dtype) for name, dtype in wrong.items()}}
    with (
        approximate(model := Calls(lambda x: attention(x, x, **options))),
        pytest.raises(RuntimeError, match=r"Expected .*dtype"),
    ):
        model(x)


def test_what_follows_a_spelled_out_norm_is_an_activation_again():
    def normalized_softsign(x):
        x = x * x.square().mean(-1, keepdim=True).rsqrt()
        return x / (1 + x.abs())

    with approximate(model := Calls(normalized_softsign)) as report:
        model(data())
    assert report.left_exact == {"abs": 1, "div": 1}


def test_a_constant_that_the_input_indexes_is_no_constant():
    model = Calls(lambda index: torch.arange(6.0).view(3, 2)[index, 0].exp())
    with approximate(model) as report:
        model(torch.tensor([2, 0]))
    assert report.replaced["softmax"] == 1


def test_an_activation_keeps_the_dropout_inside_it():
    class DroppingGELU(HandGELU):
        def forward(self, x):
            return F.dropout(super().forward(x), 1.0, self.training)

    with approximate(model := DroppingGELU().eval()):
        assert not model.train()(data()).any()


def test_a_mixins_method_is_the_models_but_sampling_is_not():
    class Encoder:
        def encode(self, x):
            return x.softmax(-1)

    class Model(Encoder, nn.Module):
        def generate(self, x):
            return self.encode(x).softmax(-1)

    with approximate(model := Model(), **COARSE) as report:
        assert_equal(model.generate(data()), model.encode(data()).softmax(-1))
    assert (report.replaced["softmax"], report.left_exact) == (2, {"softmax": 1})


def test_an_outer_block_does_not_take_an_inner_ones_steps_for_the_models():
    model = Calls(lambda x: F.leaky_relu(x, 0.3) / x.std(-1, keepdim=True))
    with approximate(model, **FINE):
        expected = model(data())
    with approximate(model, **COARSE) as outer, approximate(model, **FINE):
        assert_equal(model(data()), expected)
    assert (outer.replaced, outer.left_exact) == (NONE, {})
