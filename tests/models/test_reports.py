"""The model tools say what they did."""

import pytest

import pypace
from torch_cases import assert_equal, torch
from torch_models import COARSE, FINE, NONE, Calls, HandNorm, data

nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
approximate = pypace.torch.approximate


def sweep(model, pieces=4, degree=1, **options):
    return pypace.torch.sweep(model, [data((50, 6))], pieces, degree, progress=False, **options)


@pytest.mark.parametrize("module", [nn.GELU(), Calls(lambda x: F.gelu(x).sum().long().item() // 0)])
def test_nan_from_beyond_a_domain_is_an_error(module):
    model, tables = nn.Sequential(module), {"gelu": pypace.fit("gelu", (-8, 8))}
    message = r"gelu in 0 got inputs in \[1, 9\], beyond its table's domain \[-8, 8\], and gave NaN"
    with pytest.raises(ValueError, match=message), approximate(model, tables=tables):
        model(torch.tensor([1.0, 9.0]))
    with pytest.raises(ValueError, match="and gave NaN"):
        sweep(nn.GELU(), tables={"gelu": pypace.fit("gelu", (-1, 1))})


def test_inputs_beyond_a_domain_are_named_even_if_a_later_call_sees_nan():
    model, table = nn.LogSigmoid(), pypace.fit("softplus", (-8, 2), outside="clamp")
    with approximate(model, tables={"softplus": table}) as report:
        model(torch.tensor([-3.0, 1.0]))
        model(torch.tensor([torch.nan]))
    ((low, high),) = [(record["min"], record["max"]) for record in report.beyond_domain]
    assert (low, high) == (-1, 3)
    assert "softplus in the model got inputs in [-1, 3]" in str(report)


def test_what_is_left_exact_has_its_module_and_is_not_linear():
    by_keyword = Calls(lambda x: torch.clamp(input=x, min=1) / torch.tensor(2.0))
    norms = (
        nn.BatchNorm1d(4).eval(),
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4, track_running_stats=True).eval(),
    )
    model = nn.Sequential(by_keyword, *norms)
    with approximate(model) as report:
        model(data())
    sites = [(site["module"], site["function"]) for site in report.exact_sites]
    assert sites == [("0", "clamp"), ("2", "batch_norm")]
    assert "batch_norm x 1: there is no rule for it\n    in 2" in str(report)


def test_an_inner_block_does_not_call_exact_what_an_outer_one_replaced():
    model = nn.Sequential(nn.Tanh(), nn.ReLU6())
    with approximate(model) as outer, approximate(model, kinds="norm") as inner:
        model(data())
    assert (inner.replaced, inner.left_exact) == (NONE, {"hardtanh": 1})
    assert (outer.replaced["activation"], outer.left_exact) == (1, {"hardtanh": 1})


def test_a_sweep_in_a_block_still_compares_with_the_exact_model():
    model = nn.GELU()
    with approximate(model, **COARSE) as report:
        inside = sweep(model)
    assert (inside, report.replaced) == (sweep(model), NONE)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its graph breaks have no reasons")
def test_a_strict_export_points_to_convert_and_another_is_approximate():
    model = nn.Sequential(nn.GELU())
    with approximate(model, **COARSE):
        with pytest.raises(Exception, match=r"use pypace\.torch\.convert"):
            torch.export.export(model, (data(),), strict=True)
        expected, program = model(data()), torch.export.export(model, (data(),), strict=False)
    assert_equal(program.module()(data()), expected)


def test_a_sweep_refuses_a_table_that_it_never_used():
    with pytest.raises(ValueError, match=r"tables has gelu, .* needs gelu_tanh"):
        sweep(nn.GELU("tanh"), tables={"gelu": pypace.fit("gelu")})


def test_a_record_holds_the_sizes_that_ran():
    tables = {"gelu": pypace.fit("gelu", pieces=6, degree=3)}
    (own,), (mixed,) = (
        sweep(m, tables=tables) for m in (nn.GELU(), nn.Sequential(nn.GELU(), nn.Tanh()))
    )
    assert (own["pieces"], own["degree"]) == (6, 3)
    assert (mixed["pieces"], mixed["sizes"]) == (4, {"gelu": (6, 3), "tanh": (4, 1)})


def test_a_sweep_over_formats():
    records = sweep(nn.Tanh(), arithmetic=["wide", "pace"], dtype=[None, torch.float16])
    formats = [(record["arithmetic"], record["dtype"]) for record in records]
    assert formats == [(a, d) for a in ("wide", "pace") for d in ("float32", "float16")]
    assert records[0]["kl"] != records[3]["kl"]
    assert len(records.plot().axes[0].lines) == 4


def test_hidden_states_give_no_divergence():
    (record,) = sweep(Calls(lambda x: {"last_hidden_state": x.tanh()}), **FINE)
    assert [*record] == ["pieces", "degree", "kinds", "error"]
    assert 0 < record["error"] < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_spelled_out_norm_is_one_call(dtype):
    model, x = HandNorm(6).to(dtype), data().to(dtype)
    with approximate(model, **COARSE) as report:
        y = model(x)
    assert_equal(y, pypace.rms_norm(x, model.weight, rsqrt=pypace.fit("rsqrt", **COARSE)))
    squares = x.float().square().mean(-1).aminmax()
    assert report.ranges == {"rsqrt": pytest.approx([float(s) for s in squares], rel=1e-5)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
        lambda x: x / x.square().mean(-1, keepdim=True).sqrt(),
        lambda x: x / x.std(-1, keepdim=True),
    ],
)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_root_by_hand_does_not_leave_float16s_range(function, scale):
    with approximate(model := Calls(function), 8, 2, arithmetic="pace", dtype="float16"):
        y = model(scale * data())
    assert_close(y, function(data()), rtol=5e-3, atol=0)


@pytest.mark.parametrize("length", [5, 700])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attentions_range_is_that_of_all_scores_before_any_mask(length, is_causal):
    model = Calls(lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=is_causal))
    query, key = data((1, 3, length, 4)), data((1, 3, length + 2, 4), seed=2)
    query[..., 0, :], key[..., -1, :] = 50, 40  # A causal call hides the greatest score.
    scores = query @ key.mT / 2
    with approximate(model) as report:
        model(query.requires_grad_(), key, key).sum().backward()
    assert report.ranges["softmax"] == pytest.approx([float(s) for s in scores.aminmax()])
