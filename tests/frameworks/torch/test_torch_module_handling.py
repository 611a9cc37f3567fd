"""A PwPA is still its table after what training code does to every module."""

import copy
import io

import numpy as np
import pytest

import pypace
from torch_cases import Recorder, assert_equal, torch, values

HARDWARE = {"arithmetic": "pace", "dtype": "float16", "pieces": 8, "degree": 2}
TABLES = {
    "gelu": lambda: pypace.fit("gelu"),
    "half-line": lambda: pypace.Table([[1.0, 0], [2, 0]], [0, 1, np.inf], outside="nan"),
    "hardware": lambda: pypace.fit("rsqrt", **HARDWARE),
}


@pytest.fixture(scope="module", params=TABLES)
def table(request):
    return TABLES[request.param]()


def assert_is(module, table, device="cpu"):
    points = torch.tensor(table.partition_points, dtype=torch.float64)
    x = torch.cat([values(50), points, torch.tensor([torch.inf, -torch.inf])])
    x = x.to(device, getattr(torch, table.dtype))
    torch.testing.assert_close(module(x), table(x), equal_nan=True)
    with Recorder():  # This takes the route that reads the module's tensors.
        torch.testing.assert_close(module(x), table(x), equal_nan=True)


def test_initialising_every_matrix(table):
    activation = pypace.torch.PwPA(table, trainable=True)
    model = torch.nn.Transformer(8, 2, 1, 1, 8, activation=activation, batch_first=True)
    assert_is(model.encoder.layers[0].activation, table)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_meta_device(table, trainable, torch_library):
    with torch.device("meta"):
        module, assigned = (pypace.torch.PwPA(table, trainable) for _ in range(2))
    assert_is(module.to_empty(device=torch_library.device), table, torch_library.device)
    module.to_empty(device="cpu").reset_parameters()
    assert_is(module, table)
    assigned.load_state_dict(module.state_dict(), assign=True)
    assert_is(assigned, table)


def by_formula(averages, currents, count):
    for average, current in zip(averages, currents, strict=True):
        average.copy_(0.997 * average + 0.003 * current)


@pytest.mark.parametrize("rule", ["mean", "moving", "formula"])
def test_averaging_the_buffers(table, rule):
    utils, module = torch.optim.swa_utils, pypace.torch.PwPA(table)
    function = {"moving": utils.get_ema_multi_avg_fn(0.999), "formula": by_formula}.get(rule)
    average = utils.AveragedModel(module, multi_avg_fn=function, use_buffers=True)
    for _ in range(5):
        average.update_parameters(module)
    assert_is(average, table)
    module.load_state_dict(average.module.state_dict())
    assert_is(module.to_table(), table)


def test_averaging_checkpoints(table):
    module = pypace.torch.PwPA(table)
    state = module.state_dict()
    module.load_state_dict({name: torch.stack([t] * 3).mean(0) for name, t in state.items()})
    assert_is(module, table)
    module.load_state_dict({name: 0.3 * t + 0.7 * t for name, t in state.items()})
    assert_is(module, table)


def test_the_average_of_unlike_tables_is_refused():
    modules = [pypace.torch.PwPA(pypace.Table([[1.0]], [0, 1], outside=o)) for o in ("nan", "zero")]
    first, second = (module.state_dict() for module in modules)
    with pytest.raises(RuntimeError, match="modes cannot be read"):
        modules[0].load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    assert modules[0](torch.tensor(2.0)).isnan()


def test_a_frozen_module_follows_every_change(torch_library):
    device = torch_library.device
    line = pypace.torch.PwPA(pypace.Table([[1.0, 0]], [0, 1])).to(device)
    x, changes = (
        torch.ones(3, device=device),
        [
            lambda: line.coeffs.add_(1),
            lambda: line.load_state_dict(
                {"coeffs": torch.tensor([[5.0, 0]]).double()}, strict=False
            ),
            lambda: setattr(line, "coeffs", line.coeffs + 1),
            lambda: setattr(line.coeffs, "data", line.coeffs + 1),
            lambda: line.origins.fill_(1),
            lambda: line.coeffs.data.add_(1),
        ],
    )
    for change in changes:
        for _ in range(400):  # However often it has changed, this is enough to get a plan.
            before = line(x)
        change()
        assert_equal(line(x), line.to_table()(x))
        assert not torch.equal(line(x), before)


def test_a_frozen_module_calls_a_plan_and_does_not_save_it():
    module, x = pypace.torch.PwPA(pypace.fit("gelu")), torch.ones(3, requires_grad=True)
    unused, used = io.BytesIO(), io.BytesIO()
    torch.save(module, unused)
    # With the module's own numbers, these would be saved for the backward pass too.
    y = module(x)
    assert [t is None for t in y.grad_fn.saved_tensors] == [False, True]
    torch.save(module, used)
    assert used.tell() == unused.tell()
    assert_equal(copy.deepcopy(module)(x), module(x))
