"""Models on fixed-point tables."""

import pytest

import pypace
from pypace.hardware import Fixed
from torch_cases import assert_equal, torch
from torch_models import Calls, data

nn, F = torch.nn, torch.nn.functional
Recipe, convert, sweep = pypace.torch.Recipe, pypace.torch.convert, pypace.torch.sweep
SMALL, OPEN = Fixed((11, 7), (11, 7)), Fixed(11, 11)


def network(device="cpu"):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(6, 2, 16, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.ReLU(), nn.Linear(6, 9)).to(device).eval()


def calibrate(model, x, **options):
    return pypace.torch.calibrate(model, [x], 4, 2, progress=False, **options)


def test_each_call_gives_its_tables_bits(torch_library):
    recipe, x = Recipe(4, 2, arithmetic=SMALL), data((5, 40), torch_library.device)
    exp, reciprocal, rsqrt = map(recipe.table, ("exp", "reciprocal", "rsqrt"))
    for function, expected in [
        (F.gelu, recipe.table("gelu")(x)),
        (lambda x: x.softmax(-1), pypace.softmax(x, exp=exp, reciprocal=reciprocal)),
        (lambda x: F.layer_norm(x, [40]), pypace.layer_norm(x, rsqrt=rsqrt)),
    ]:
        assert_equal(convert(Calls(function), recipe)(x), expected)
        assert 0 < (expected - function(x)).abs().max() < 2


def test_long_rows_keep_their_sum():
    recipe, x = Recipe(8, 2, arithmetic=Fixed((12, 7), 16)), data((3, 4096)) * 3
    y = convert(Calls(lambda x: x.softmax(-1)), recipe)(x)
    assert y.min() >= 0
    assert (y - x.softmax(-1)).abs().sum(-1).max() < 0.03


@pytest.mark.parametrize("per_layer", [False, True])
def test_calibration_chooses_the_fraction_bits(per_layer, torch_library, tmp_path):
    model, x = network(torch_library.device), data((9, 20, 6), torch_library.device)
    recipe = calibrate(model, x, arithmetic=OPEN, per_layer=per_layer)
    assert recipe.table("reciprocal", "0.self_attn").fixed.x == (11, 9)
    recipe.save(path := tmp_path / "recipe.json")
    again, exact = Recipe.load(path), model(x)
    assert again.arithmetic == OPEN
    y = convert(model, recipe)(x)
    assert 0 < (y - exact).abs().max() < 0.05
    assert_equal(convert(network(torch_library.device), again)(x), y)


def test_the_fraction_bits_follow_the_range_of_the_inputs():
    x = data((500, 6)).clamp(-2.5, 2.5)
    tables = (calibrate(Calls(F.silu), x * s, arithmetic=OPEN).table("silu") for s in (1, 8))
    assert [table.fixed.x for table in tables] == [(11, 8), (11, 5)]
    assert calibrate(Calls(F.silu), x, arithmetic=SMALL).table("silu").fixed.x == SMALL.x
    with pytest.raises(ValueError, match=r"needs a table for silu.*calibrate"):
        convert(Calls(F.silu), Recipe(arithmetic=OPEN))(x)


def test_a_sweep_sets_it_beside_the_pace_unit():
    x, options = data((9, 20, 6)), {"arithmetic": ["pace", SMALL], "dtype": "float16"}
    records = sweep(network(), [x], 4, 2, progress=False, **options)
    assert [(r["arithmetic"], r["dtype"]) for r in records] == [
        ("pace", "float16"),
        (str(SMALL), None),
    ]
    (calibrated,) = sweep(network(), [x], 4, 2, arithmetic=OPEN, calibration=[x], progress=False)
    assert 0 < calibrated["kl"] < records[1]["kl"] < 0.01
    assert len(records.plot().axes[0].lines) == 2


def test_an_activation_can_be_trained_and_exported():
    x, recipe = data((200, 6)), Recipe(4, 1, arithmetic=SMALL)
    model = convert(Calls(torch.tanh), recipe, trainable=True, example=x)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), model(x).mean()
    for _ in range(20):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    table = Recipe.of(model).table("tanh")
    assert model(x).mean() < before - 0.05
    assert_equal(table(x), model(x).detach())
    assert "module trained" in pypace.hardware.verilog(table, "trained")
