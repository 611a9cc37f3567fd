"""What users stored with a released version opens whole. write.py made the files."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import pypace

FOLDER = Path(__file__).parent


def stored(pattern):
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def saved_with(path):
    """The modules that hold the same table, and the results that it gave."""
    torch = pytest.importorskip("torch")
    return torch.load(path.with_name("modules.pt"), weights_only=False)[path.stem]


def assert_same_results(function, saved):
    import torch

    torch.testing.assert_close(function(saved["x"]), saved["y"], rtol=0, atol=0, equal_nan=True)


@stored("*.json")
def test_a_table_file_is_written_back_unchanged(path, tmp_path):
    pypace.load(path).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


@stored("*.pickle")
def test_a_pickled_table_has_every_field(path, tmp_path):
    table = pickle.loads(path.read_bytes())
    pickle.loads(pickle.dumps(table)).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.with_suffix(".json").read_text()


@stored("gelu.pickle")
def test_a_pickled_table_still_plots_its_error(path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = pickle.loads(path.read_bytes()).plot()
    assert len(figure.axes) == 2
    pyplot.close(figure)


@stored("*.json")
def test_a_table_gives_the_same_results(path):
    assert_same_results(pypace.load(path), saved_with(path))


@stored("*.json")
@pytest.mark.parametrize("kind", ["frozen", "trainable", "traced"])
def test_a_saved_module_gives_the_same_results(path, kind):
    saved = saved_with(path)
    assert_same_results(saved[kind], saved)
    assert_same_results(pickle.loads(pickle.dumps(saved[kind])), saved)
    table, expected = saved[kind].get_submodule("0").to_table(), pypace.load(path)
    np.testing.assert_array_equal(table.local_coeffs, expected.local_coeffs)
    assert (table.outside, table.dtype) == (expected.outside, expected.dtype)
    assert len(list(saved[kind].parameters())) == (kind == "trainable")


@stored("*.json")
@pytest.mark.parametrize("trainable", [False, True])
def test_a_state_dict_replaces_another_table(path, trainable):
    saved, sizes = saved_with(path), json.loads(path.read_text())
    import torch

    shape = sizes["pieces"], sizes["degree"] + 1
    other = pypace.Table(np.ones(shape, "f"), np.arange(shape[0] + 1.0))
    model = torch.nn.Sequential(pypace.torch.PwPA(other, trainable))
    model.load_state_dict(saved["state"])
    assert_same_results(model, saved)


@stored("*.pt2")
def test_an_exported_module_gives_the_same_results(path):
    saved = saved_with(path)
    import torch

    if torch.__version__ < "2.13":
        pytest.skip("PyTorch 2.13 wrote the file")
    assert_same_results(torch.export.load(path).module(), saved)
