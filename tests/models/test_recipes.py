"""pypace.torch.Recipe and its files."""

import json
import os
import pathlib

import pytest

import pypace
from torch_cases import assert_equal, torch
from torch_models import data

Recipe = pypace.torch.Recipe
OWN = pypace.Table([[2.0, 0]], [-9, 9], outside="clamp")


@pytest.fixture
def path(tmp_path):
    overrides = {"a.*": None, "b[[]é\n": {"pieces": 6}, "c": {"tables": {"tanh": OWN}}}
    Recipe(4, 1, tables={"gelu": OWN}, overrides=overrides).save(path := tmp_path / "recipe.json")
    return path


def test_a_file_holds_every_table_and_nothing_is_fitted_again(path, monkeypatch):
    expected = [pypace.fit("silu", pieces=pieces, degree=1)(data()) for pieces in (4, 6)]
    monkeypatch.setattr("pypace.torch._models.settings.uncalibrated", None)
    recipe = Recipe.load(path)
    assert_equal([recipe.table("silu", module)(data()) for module in ("", "b[é\n")], expected)
    assert_equal([recipe.table(f, "c")(data()) for f in ("gelu", "tanh")], [OWN(data())] * 2)
    assert recipe.table("gelu", "a.b") is None
    recipe.save(again := path.with_name("again.json"))
    assert again.read_bytes() == path.read_bytes()


def test_the_first_version_of_the_format_still_opens():
    recipe = Recipe.load(pathlib.Path(__file__).with_name("recipe-version-1.json"))
    assert (recipe.pieces, recipe.degree, recipe.kinds) == (2, 0, ("softmax",))
    assert recipe.table("tanh", "head")(torch.tensor(3.0)) == 6
    assert recipe.table("exp", "layers.0.attention") is None


def test_sorting_a_files_fields_does_not_change_which_pattern_wins(path):
    Recipe(4, 1, kinds="norm", overrides={"b*": {}, "*": None}).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert Recipe.load(path).table("rsqrt", "b") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_edited_and_saved_on_windows(path, encoding):
    text = path.read_text().replace('"pieces": 4', '"pieces": 8', 1)
    path.write_text(text, encoding, newline="\r\n")
    assert Recipe.load(path).table("silu").pieces == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "file version 2.*upgrade pypace"),
        ({"format": "pypace table"}, "not a recipe"),
        ({"peices": 8}, "'peices'"),
        ({"pieces": 2.5}, "pieces is 2.5"),
        ({"kinds": None}, "kinds is null"),
        ({"dtype": "int8"}, "int8"),
        ({"arithmetic": {"x": 16}}, "expected x, y and coeff_bits"),
        (
            {"arithmetic": {"x": [16, 0.5], "y": 8, "coeff_bits": None}},
            "in arithmetic, x's fraction",
        ),
        ({"overrides": [{"pattern": "a", "settings": {"degree": "x"}}]}, r"\[0\].settings.degree"),
        ({"overrides": {}}, "expected a list"),
        ({"tables": {"gelu": {}}}, r"in tables\['gelu'\], it is not a table"),
        ({"fitted": [{}]}, r"lacks the field 'fitted\[0\].pieces'"),
    ],
)
def test_a_damaged_file_names_its_fault(path, change, message):
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(ValueError, match=f"cannot load .*recipe.json: .*{message}"):
        Recipe.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        Recipe(4, 1).save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"a": {"peices": 4}}, ValueError, r"in overrides\['a'\], a key is 'peices'"),
        ({"a": {"pieces": 0}}, ValueError, "pieces is 0"),
        ({"a": 16}, TypeError, "expected a dict or None"),
        (["a"], TypeError, "expected a dict"),
    ],
)
def test_bad_overrides_are_named(overrides, error, message):
    with pytest.raises(error, match=message):
        Recipe(overrides=overrides)
