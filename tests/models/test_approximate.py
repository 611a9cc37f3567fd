"""pypace.torch.approximate, function by function."""

import copy
import functools
import math
import pickle
import threading

import pytest

import pypace
from torch_cases import assert_equal, gradients, torch
from torch_models import COARSE, FINE, NONE, Calls, HandGELU, data

nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
approximate = pypace.torch.approximate


class ScaledGELU(HandGELU):
    def forward(self, x):
        return 2 * super().forward(x)


def hand_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True) + 1e-6


ACTIVATIONS = {
    **{name: getattr(F, name) for name in ["gelu", "silu", "mish", "elu", "selu", "hardswish"]},
    **{name: getattr(torch, name) for name in ["tanh", "sigmoid", "erf"]},
    "expit": torch.special.expit,
    "method": lambda x: x.tanh(),
    "aten": torch.ops.aten.gelu.default,
    "keyword": lambda x: torch.tanh(input=x),
    "gelu_tanh": nn.GELU("tanh"),
    "elu alpha": nn.ELU(0.3),
    "celu": nn.CELU(2.5),
    "softplus": nn.Softplus(),
    "softplus beta": nn.Softplus(2.5),
    "softplus threshold": nn.Softplus(0.5, 1),
    "logsigmoid": nn.LogSigmoid(),
    "tanhshrink": nn.Tanhshrink(),
    "glu": nn.GLU(1),
    "in place": lambda x: F.silu(x * 1, inplace=True),
    "in-place method": lambda x: (x * 1).sigmoid_(),
    "by hand": HandGELU(),
    "by hand, and not what its name says": ScaledGELU(),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
SOFTMAXES = {
    "module": nn.Softmax(1),
    "made on the fly": lambda x: nn.Softmax(-1)(x),
    "method": lambda x: x.softmax(0),
    "dtype": lambda x: F.softmax(x, dim=-1, dtype=torch.float64),
    "special": lambda x: torch.special.softmax(x, 1),
    "softmin": nn.Softmin(-1),
    "by hand": hand_softmax,
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(1), x),
}
NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, [6], x[0, 0], x[0, 1], eps=0.5),
    "two dimensions": lambda x: F.layer_norm(x, [4, 6], x[0], x[1]),
    "rms_norm": lambda x: F.rms_norm(x, [6], x[0, 0], eps=0.5),
    "rms_norm's default eps": lambda x: F.rms_norm(x / 3000, [6]),
    "group_norm": lambda x: F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]),
    "rsqrt": lambda x: x * torch.rsqrt(mean_square(x)),
    "power": lambda x: x * mean_square(x) ** -0.5,
    "sqrt": lambda x: centred(x) / torch.sqrt(mean_square(centred(x))),
    "one over sqrt": lambda x: x * (1 / mean_square(x).sqrt()),
    "std": lambda x: centred(x) / (x.std(-1, keepdim=True) + 1e-6),
    "normalize": lambda x: F.normalize(x, dim=-1),
}
CASES = [
    pytest.param(kind, function, id=f"{kind}: {name}")
    for kind, cases in {"activation": ACTIVATIONS, "softmax": SOFTMAXES, "norm": NORMS}.items()
    for name, function in cases.items()
]


@pytest.mark.parametrize(("kind", "function"), CASES)
def test_each_spelling_is_replaced_once_and_keeps_its_parameters(torch_library, kind, function):
    model, x = Calls(function), data(device=torch_library.device)
    exact = gradients(model, x)
    with approximate(model, **FINE) as report:
        fine = gradients(model, x)
    assert (report.replaced, report.left_exact) == ({**NONE, kind: 1}, {})
    assert_close(fine[0], exact[0], rtol=1e-4, atol=1e-4)
    assert_close(fine[1], exact[1], rtol=5e-3, atol=5e-3)
    with approximate(model, **COARSE):
        assert (model(x) - exact[0]).abs().max() > 1e-4
    with approximate(model, kinds={*NONE} - {kind}) as report:
        assert_equal(model(x), exact[0])
    assert report.replaced == NONE
    assert report.left_exact


@pytest.mark.parametrize("module", [nn.ReLU(), nn.LeakyReLU(), nn.LeakyReLU(0.3), nn.LeakyReLU(-2)])
def test_piecewise_linear_activations(module):
    with approximate(module) as report:
        results = gradients(module, data())
    assert report.replaced["activation"] == 1
    assert_close(results, gradients(module, data()))


def test_in_place_calls_write_to_their_input_and_out_is_honoured():
    model, x, out = nn.ELU(inplace=True), data(), torch.empty(0)
    with approximate(model, **FINE), torch.no_grad():
        assert model(x) is x
    assert_close(x, F.elu(data()), rtol=0, atol=1e-4)
    model = Calls(lambda x: torch.tanh(x, out=out))
    with approximate(model, **COARSE):
        assert model(x) is out
    assert_equal(out, pypace.fit("tanh", **COARSE)(x))


def test_a_spelled_out_gelu_becomes_one_table():
    model = nn.Sequential(HandGELU())
    with approximate(model, **COARSE) as report:
        assert_equal(model(data()), pypace.fit("gelu_tanh", **COARSE)(data()))
    low, high = (float(bound) for bound in data().aminmax())
    assert report.ranges == {"gelu_tanh": (low, high)}
    site = {"module": "0", "kind": "activation", "function": "gelu_tanh"}
    assert report.sites == [{**site, "calls": 1, "min": low, "max": high}]
    assert f"gelu_tanh (activation) x 1, inputs in [{low:.4g}, {high:.4g}]" in str(report)


def test_ranges_cover_many_calls_and_give_the_argument_of_a_norms_root():
    model = nn.Sequential(nn.Tanh(), nn.LayerNorm(2, eps=0.25))
    with approximate(model, **FINE) as report:
        for step in (*range(200), 0):
            model(torch.tensor([-step, 2.0 * step]))
    assert report.ranges["tanh"] == (-199, 398)
    assert report.ranges["layer_norm"] == pytest.approx((0.25, 1.25), abs=1e-3)


def boolean_mask():
    mask = data((2, 1, 5, 7), seed=4) > -1
    mask[0, 0, 2] = False
    return mask


def additive_mask(hidden):
    return torch.where(boolean_mask(), data((5, 7)), hidden)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"scale": 0.05},
        {"attn_mask": boolean_mask()},
        {"attn_mask": additive_mask(-math.inf)},
        {"attn_mask": additive_mask(torch.finfo(torch.float32).min)},
        {"enable_gqa": True},
    ],
    ids=["causal", "scale", "boolean", "-inf", "most negative", "grouped"],
)
@pytest.mark.skipif(torch.__version__ < "2.5", reason="its attention gives NaN for masked rows")
def test_attention(torch_library, options):
    def attention(device):
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        return Calls(functools.partial(F.scaled_dot_product_attention, **moved))

    heads, device = 2 if "enable_gqa" in options else 4, torch_library.device
    inputs = data((2, 4, 5, 8)) / 2, data((2, heads, 7, 8), seed=2), data((2, heads, 7, 3), seed=3)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = gradients(attention("cpu"), *inputs)
    with approximate(model := attention(device), **FINE) as report:
        results = gradients(model, *[tensor.to(device) for tensor in inputs])
    assert report.replaced["softmax"] == 1
    assert_close(results, exact, rtol=1e-3, atol=1e-3, check_device=False)
    assert report.ranges["softmax"][0] > -100


def test_a_half_precision_mask_does_not_overflow_into_nan():
    model, query = Calls(F.scaled_dot_product_attention), torch.full((1, 2, 4), 4.0).half()
    with approximate(model, **FINE):
        y = model(query, -query, query, torch.full((2, 2), torch.finfo(torch.half).min).half())
    assert_close(y, query)


@pytest.mark.parametrize(("name", "size"), [("float16", 200), ("bfloat16", 8)])
@pytest.mark.parametrize("autocast", [False, True])
def test_large_attention_scores_are_not_rounded_to_16_bits(torch_library, name, size, autocast):
    model, dtype = Calls(F.scaled_dot_product_attention), getattr(torch, name)
    query = torch.full((1, 3, 16), size, dtype=dtype)
    key, value = query + (data((1, 3, 16)) / 40).to(dtype), data((1, 3, 16), seed=2).to(dtype)
    exact, device = model(query.double(), key.double(), value.double()), torch_library.device
    with approximate(model, **FINE), torch.autocast(device, dtype, enabled=autocast):
        y = model(query.to(device), key.to(device), value.to(device))
    assert_close(y.cpu(), exact.to(dtype), rtol=0.02, atol=0.02)


def test_the_norm_of_zeros_is_zero():
    model = Calls(lambda x: x.norm(dim=-1))
    with approximate(model, **COARSE):
        y, gradient = gradients(model, torch.zeros(2, 3))
    assert (y.count_nonzero(), gradient.count_nonzero()) == (0, 0)


def test_the_division_of_a_masked_softmax_is_replaced_too():
    def masked_softmax(x):
        weights = x.exp().masked_fill(torch.arange(6) > 3, 0)
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)

    model = Calls(masked_softmax)
    with approximate(model, **FINE) as report:
        y = model(data())
    assert (report.replaced["softmax"], report.left_exact) == (1, {})
    assert_close(y, model(data()))


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it has gone")


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_named_behind_helpers_and_methods():
    scripted = torch.jit.script(hand_softmax)

    def helper(x):
        return scripted(x)

    class Indirect(nn.Module):
        def forward(self, x):
            return self.weigh(x)

        def weigh(self, x):
            return helper(x)

    for model in (Indirect(), Calls(functools.partial(helper))):
        with approximate(model) as report:
            model(data())
        assert report.left_exact == {"hand_softmax": 1}


def test_attention_dropout():
    model = Calls(functools.partial(F.scaled_dot_product_attention, dropout_p=0.5))
    with approximate(model, **FINE):
        weights = model(torch.zeros(1, 64, 2), torch.zeros(1, 64, 2), torch.eye(64)[None])
    assert weights.unique().tolist() == pytest.approx([0, 2 / 64], abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_encoders_fast_path_is_replaced(torch_library):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval().to(torch_library.device)
    x = data((2, 5, 8), torch_library.device)
    padding = torch.arange(5, device=x.device) >= torch.tensor([[5], [3]], device=x.device)
    with torch.inference_mode():
        exact = model(x, src_key_padding_mask=padding)
        with approximate(model, **FINE) as report:
            y = model(x, src_key_padding_mask=padding)
    assert (report.replaced, report.left_exact) == ({"activation": 2, "softmax": 2, "norm": 4}, {})
    assert_close(y[~padding], exact[~padding], rtol=1e-3, atol=1e-3)


def test_multi_head_attention_that_returns_its_weights():
    model, x = nn.MultiheadAttention(6, 2), data()
    with approximate(model, **FINE) as report:
        results = model(x, x, x)
    assert report.replaced["softmax"] == 1
    assert_close(results, model(x, x, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("log_softmax", nn.LogSoftmax(-1)),
        ("hardtanh", nn.ReLU6()),
        ("prelu", nn.PReLU()),
        ("lstm", lambda x, lstm=nn.LSTM(6, 3): lstm(x)[0]),  # noqa: B008
        ("sin", torch.sin),
        ("pow", lambda x: (x * x) ** 1.5),
        ("div", lambda x: x / (1 + x * x)),
        ("clamp", lambda x: x.clamp(min=0)),
        ("maximum", lambda x: torch.maximum(torch.tensor(0.0), x)),
        ("gt", lambda x: torch.where(x > 0, x, x / 10)),
        ("abs", abs),
        ("max", lambda x: torch.max(x, x.max(-1, keepdim=True).values / 2)),
        ("floordiv", lambda x: x // 2),
        ("soft_margin_loss", lambda x: F.soft_margin_loss(x, torch.ones_like(x))),
        ("layer_norm", lambda x: F.layer_norm(x, [6], eps=-1e-9)),
        ("exp", lambda x: x * torch.exp(torch.arange(6).type_as(x) * torch.tensor(-0.5))),
        ("bessel_j0", torch.special.bessel_j0),
        ("foreach_sigmoid", lambda x: torch._foreach_sigmoid([x])[0]),
        ("tanh", lambda x: x.long().tanh()),
        ("exp", lambda x: x * torch.exp(torch.arange(6.0) * -0.5)),
        ("sqrt", lambda x: x * torch.tensor(6.0).sqrt()),
    ],
)
def test_what_is_left_exact_is_named(name, function):
    model = Calls(function)
    with approximate(model, **COARSE) as report:
        y = model(data())
    assert (report.replaced, report.left_exact) == (NONE, {name: 1})
    assert f"{name} x 1: " in str(report)
    assert_equal(y, model(data()))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_torchscript_is_named():
    model = nn.Sequential(torch.jit.script(nn.GELU()), Calls(torch.jit.script(hand_softmax)))
    with approximate(model) as report:
        model(data())
    assert report.left_exact == {"0": 1, "hand_softmax": 1}
    assert "TorchScript" in str(report)
    with pytest.raises(ValueError, match="TorchScript cannot be converted, and 0 runs"):
        pypace.torch.convert(model)


def test_only_the_model_is_approximated_however_it_is_entered():
    class Model(nn.Module):
        def forward(self, x):
            return x.tanh()

        def encode(self, x):
            return x.tanh()

    model, other, x = Model(), Model(), data()
    exact, expected = x.tanh(), pypace.fit("tanh", **COARSE)(x)
    with approximate(model, **COARSE) as report:
        assert_equal([model(x), model.forward(x), model.encode(x)], [expected] * 3)
        assert_equal([other(x), x.tanh()], [exact] * 2)
    assert (report.replaced["activation"], report.left_exact) == (3, {})


def test_own_tables():
    tables = {"gelu": pypace.Table([[2, 0]], [0, 1]), "rsqrt": pypace.Table([[0.5]], [0, 999])}
    model, x = nn.Sequential(nn.GELU(), nn.LayerNorm(6)), data()
    with approximate(model, tables=tables):
        assert_close(model(x), centred(x))


@pytest.mark.parametrize("unit", [torch.float16, "bfloat16"])
def test_the_hardwares_arithmetic(torch_library, unit):
    x, options = data(device=torch_library.device), {"pieces": 16, "arithmetic": "pace"}
    name = str(unit).removeprefix("torch.")
    model, table = nn.GELU(), pypace.fit("gelu", degree=2, dtype=name, **options)
    with approximate(model, dtype=unit, **options):
        y = model(x.requires_grad_())
    assert_equal(y, table(x.to(getattr(torch, name))).float())
    (grad,) = torch.autograd.grad(1e-12 * y.sum(), x)
    assert_close(1e12 * grad, torch.autograd.grad(model(x).sum(), x)[0], rtol=0, atol=0.2)

    model = Calls(lambda x: hand_softmax(F.layer_norm(x, [6])) + x.softmax(-1) + (x / 4).exp())
    with approximate(model, dtype=unit, **options) as report:
        y = model(x)
    assert report.replaced == {"activation": 0, "softmax": 3, "norm": 1}
    assert_close(y, model(x), rtol=0.1, atol=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpoints_recompute_the_approximation(torch_library, reentrant, backward_inside):
    from torch.utils.checkpoint import checkpoint

    def run(wrap):
        inner = nn.Sequential(nn.LayerNorm(6), HandGELU()).to(torch_library.device)
        model = Calls(lambda x: wrap(lambda x: wrap(inner, x).softmax(-1), x))
        model.inner = inner
        x = data(device=torch_library.device).requires_grad_()
        with approximate(model, **COARSE) as report:
            loss = wrap(lambda x: model(x).tanh(), x).square().sum()  # this tanh is not the model's
            if backward_inside:
                torch.autograd.backward(loss)
        if not backward_inside:
            loss.backward()
        assert "forward" not in vars(inner[1])
        return x.grad, report.replaced

    grad, replaced = run(functools.partial(checkpoint, use_reentrant=reentrant))
    assert_close(grad, run(lambda function, x: function(x))[0])
    assert replaced == {"activation": 1, "softmax": 1, "norm": 1}


def test_an_exact_checkpoint_stays_exact_inside_a_block():
    from torch.utils.checkpoint import checkpoint

    model, x = nn.Sequential(HandGELU(), nn.Tanh()), data().requires_grad_()
    loss = checkpoint(model, x, use_reentrant=True).sum()
    with approximate(model, **COARSE):
        torch.autograd.backward(loss)
    assert_equal(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


def test_the_model_is_as_it_was_after_an_exception_and_so_are_copies():
    model, x = nn.Sequential(HandGELU(), nn.LayerNorm(6)), data()
    before, exact, copies = pickle.dumps(model), model(x), []

    def fail():
        with approximate(model, **COARSE):
            copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])
            model(x[..., :5])

    with pytest.raises(RuntimeError, match="normalized_shape"):
        fail()
    assert pickle.dumps(model) == before
    assert_equal([one(x) for one in (model, *copies)], [exact] * 3)


def test_threads_do_not_affect_each_other():
    model, x, results = nn.Sequential(HandGELU(), nn.Softmax(-1)), data(), {}

    def elsewhere():
        results["exact"] = model(x)
        with approximate(model, **FINE):
            results["fine"] = model(x)

    with approximate(model, **COARSE) as report:
        coarse = model(x)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert_equal(model(x), coarse)
    assert report.replaced == {"activation": 2, "softmax": 2, "norm": 0}
    assert_equal(results["exact"], model(x))
    with approximate(model, **FINE):
        assert_equal(results["fine"], model(x))


def test_blocks_nest():
    model, x = nn.Sequential(nn.Tanh(), nn.LayerNorm(6, elementwise_affine=False)), data()
    with approximate(model, **COARSE) as outer, approximate(model, kinds="norm", **FINE) as inner:
        y = model(x)
    expected = pypace.layer_norm(pypace.fit("tanh", **COARSE)(x), rsqrt=pypace.fit("rsqrt", **FINE))
    assert_equal(y, expected)
    assert not outer.left_exact
    assert (outer.replaced, inner.replaced) == ({**NONE, "activation": 1}, {**NONE, "norm": 1})


@pytest.mark.parametrize("passed", ["compiled", "original"])
def test_a_compiled_model_is_approximated_too(passed):
    if passed == "original" and torch.__version__ < "2.5":
        pytest.skip("its compiled graphs do not notice a function mode")
    model, x = nn.Sequential(nn.LayerNorm(6), HandGELU(), nn.Softmax(-1)), data()
    with approximate(model, **COARSE):
        expected = model(x)
    compiled = torch.compile(model, backend="eager")
    exact = compiled(x)
    with approximate(compiled if passed == "compiled" else model, **COARSE) as report:
        assert_equal(compiled(x), expected)
    assert report.replaced == {"activation": 1, "softmax": 1, "norm": 1}
    assert_equal(compiled(x), exact)
    torch.compiler.reset()


def test_transforms_of_an_approximated_model():
    model, x = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Softmax(-1)), data((3, 6))
    with approximate(model, **COARSE) as report:
        slopes = torch.func.vmap(torch.func.grad(lambda row: model(row)[0]))(x)
        assert_close(slopes, torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x)[0])
    assert set(report.ranges) == {"layer_norm", "gelu", "softmax"}


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu():
    model = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu").cuda()
    x = data((2, 5, 8), "cuda")
    with approximate(model) as report:
        model(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert report.replaced["norm"] == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kinds": ["norms"]}, ValueError, "'norms'"),
        ({"pieces": 0}, ValueError, "pieces is 0"),
        ({"degree": 1.5}, TypeError, "degree is 1.5"),
        ({"pieces": 1}, ValueError, "a table for gelu"),
        ({"arithmetic": "fast"}, ValueError, "'fast'"),
        ({"tables": {"GELU": None}}, ValueError, "'GELU'"),
        ({"tables": {"gelu": F.gelu}}, TypeError, "expected a Table"),
        ({"tables": {"exp": pypace.Table([[-1, 0]], [1, 2])}}, ValueError, "cannot serve as exp"),
    ],
)
def test_bad_options_are_named(options, error, message):
    model = nn.GELU()
    with pytest.raises(error, match=message), approximate(model, **options):
        model(data())


def test_own_tables_that_are_unused_or_for_another_function_are_named():
    model, own = HandGELU(), {name: pypace.fit(name) for name in ("gelu", "gelu_tanh")}
    with approximate(model, tables=own) as report:
        model(data())
    assert report.unused_tables == ["gelu"]
    assert "not used: gelu" in str(report)
    with pytest.raises(ValueError, match="is a table for rsqrt"):
        approximate(model, tables={"gelu": pypace.fit("rsqrt")}).__enter__()


def test_a_sweep_leaves_its_batches_alone_when_the_model_works_in_place():
    batch = data()
    [record] = pypace.torch.sweep(nn.SiLU(inplace=True), [batch], 4, 1, progress=False)
    assert [record] == pypace.torch.sweep(nn.SiLU(), [data()], 4, 1, progress=False)
    assert_equal(batch, data())


def test_a_decomposed_softmax_is_replaced_whatever_forward_calls_its_module():
    class Decomposed(nn.Module):
        def forward(this, x):
            return torch.ops.aten._softmax(x, -1, False)

    with approximate(model := Decomposed(), **FINE) as report:
        y = model.forward(data())
    assert report.replaced["softmax"] == 1
    assert_close(y, data().softmax(-1))
