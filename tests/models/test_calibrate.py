"""pypace.torch.calibrate and sensitivity."""

import pytest

import pypace
from torch_cases import assert_equal, torch
from torch_models import Calls, data

nn, F = torch.nn, torch.nn.functional
Recipe, approximate = pypace.torch.Recipe, pypace.torch.approximate


def calibrate(model, batches=None, pieces=4, degree=1, **options):
    batches = [data((200, 6))] if batches is None else batches
    return pypace.torch.calibrate(model, batches, pieces, degree, progress=False, **options)


def network(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(6, 32), nn.GELU(), nn.Dropout(), nn.LayerNorm(32), nn.Linear(32, 32)
    return nn.Sequential(*layers, nn.GELU(), nn.Linear(32, 9)).to(device)


def divergence(model, recipe, x):
    with torch.no_grad():
        exact = model.eval()(x).double().log_softmax(-1)
        with approximate(model, recipe=recipe):
            ours = model(x).double().log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


@pytest.mark.parametrize("options", [{}, {"arithmetic": "pace", "dtype": "float16"}], ids=str)
def test_it_beats_minimax_on_other_data_and_is_safe_beyond_it(torch_library, options):
    model, x, other = (
        network(device := torch_library.device),
        data((200, 6), device),
        data((99, 6), device, 5),
    )
    recipe = calibrate(model, [x], **options)
    assert 3 * divergence(model, recipe, other) < divergence(model, Recipe(4, 1, **options), other)
    table = recipe.table("gelu")
    far = table(torch.tensor([-2000.0, 2000.0], dtype=getattr(torch, table.dtype)))
    assert far.tolist() == pytest.approx([0, 2000], abs=1)
    assert table.max_error < 1


def test_it_repeats_itself_and_leaves_everything_as_it_was(torch_library):
    model, x = network(torch_library.device), data((200, 6), torch_library.device)
    model[0].weight.grad, state = torch.ones_like(model[0].weight), torch.get_rng_state()
    first = calibrate(model, iter([x]))
    assert_equal(torch.get_rng_state(), state)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert [p.grad.sum() for p in model.parameters() if p.grad is not None] == [6 * 32]
    torch.manual_seed(7)
    with torch.inference_mode():
        second = calibrate(model, [x])
    assert_equal(*([r.table(f)(x.abs()) for f in ("gelu", "rsqrt")] for r in (first, second)))


def test_tables_for_each_layer_and_for_overrides():
    recipe = calibrate(network(), per_layer=True)
    assert not torch.equal(*(recipe.table("gelu", module)(data()) for module in "15"))
    recipe = calibrate(network(), overrides={"5": {"pieces": 8}, "3": None})
    tables = [recipe.table("gelu", module) for module in "15"]
    assert [(table.pieces, table.error) for table in tables] == [(4, "l2"), (8, "l2")]
    assert recipe.table("rsqrt", "3") is None


def test_the_exp_inside_attention_gets_the_weights_of_a_plain_softmax():
    x, unit = data((1, 2, 40, 4)), {"arithmetic": "pace", "dtype": "float16"}
    fused = Calls(lambda x: F.scaled_dot_product_attention(x, x.flip(2), x))
    plain = Calls(lambda x: (x @ x.flip(2).mT / 2).softmax(-1) @ x)
    tables = [calibrate(model, [x], **unit).table("exp") for model in (fused, plain)]
    assert tables[0].error == "l2"
    torch.testing.assert_close(
        *(table(-data().abs().half()) for table in tables), rtol=0, atol=0.01
    )


def test_minimax_is_kept_where_it_does_better(monkeypatch):
    monkeypatch.setattr("pypace.torch._models.calibrate._weighted", lambda *_: pypace.fit("tanh"))
    assert calibrate(network(), kinds="activation").table("gelu") is Recipe(4, 1).table("gelu")


def test_a_model_without_logits_needs_a_loss():
    model = Calls(lambda x: {"last_hidden_state": F.gelu(x / 4)})
    with pytest.raises(ValueError, match="no logits: pass a loss"):
        calibrate(model)
    recipe = calibrate(model, loss=lambda output: output["last_hidden_state"].sum())
    assert recipe.table("gelu").error == "l2"


def test_bad_batches_are_named():
    with pytest.raises(ValueError, match="batches is empty"):
        calibrate(network(), [])
    with pytest.raises(ValueError, match="the input of gelu in 1 holds NaN"):
        calibrate(network(), [data() * torch.nan])
    with pytest.raises(ValueError, match="no gradient"):
        calibrate(Calls(lambda x: x.tanh().detach()))


def test_a_sweep_with_calibration():
    options = {"pieces": [4, 8], "degree": 1, "progress": False}
    minimax, calibrated = (
        pypace.torch.sweep(network(), [data((99, 6), seed=5)], calibration=batches, **options)
        for batches in (None, [data((200, 6))])
    )
    assert all(
        c["calibrated"] and c["kl"] < m["kl"] for m, c in zip(minimax, calibrated, strict=True)
    )


def test_sensitivity_approximates_one_function_of_one_module_at_a_time():
    model, x = nn.Sequential(Calls(lambda x: F.gelu(x) + x.tanh()), nn.Softmax(-1)), data()
    records = pypace.torch.sensitivity(model, [x], Recipe(4, 1), progress=False)
    sites = [(record["module"], record["function"]) for record in records]
    assert sites == [("0", "gelu"), ("0", "tanh"), ("1", "softmax")]
    recipe = Recipe(32, 3, tables={"tanh": Recipe(4, 1).table("tanh")})
    assert records[1]["kl"] == pytest.approx(divergence(model, recipe, x), rel=0.01)
    assert len(records.plot().axes[0].patches) == 3
