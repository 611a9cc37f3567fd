"""pypace.torch.PwPA."""

import copy
import io
import pickle

import numpy as np
import pytest

import pypace
from torch_cases import assert_equal, table, torch, values

PwPA = pypace.torch.PwPA


@pytest.fixture(params=[False, True], ids=["frozen", "trainable"])
def trainable(request):
    return request.param


def far_table(dtype=torch.float32, outside="clamp"):
    """Neither its coefficients nor its points nor its origins survive 16 bits."""
    return table(dtype=dtype, origins=np.float32([-2.001, 0.1, 1.003, 3.007]), outside=outside)


def test_it_gives_the_bits_of_its_table(torch_library, dtype, trainable):
    t = far_table(getattr(torch, dtype))
    module = PwPA(t, trainable).to(torch_library.device)
    for x_dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = 2 * values(300, torch_library.device, x_dtype)
        assert_equal(module(x), t(x))
        assert_equal(module(x, gate=x), t(x, gate=x))
    assert [name for name, _ in module.named_parameters()] == ["coeffs"] * trainable
    assert {tensor.device.type for tensor in module.state_dict().values()} == {torch_library.device}


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.to(torch.float16),
        lambda model: model.type(torch.float16),
        lambda model: model.double().half().float(),
    ],
)
@pytest.mark.parametrize("table_dtype", [torch.float32, torch.float64])
def test_casts_do_not_round_the_table(cast, trainable, table_dtype):
    t = far_table(table_dtype)
    model = torch.nn.Sequential(PwPA(t, trainable))
    before = copy.deepcopy(model.state_dict())
    assert_equal(cast(model).state_dict(), before)
    assert_equal(model(values(99).half()), t(values(99).half()))


@pytest.mark.gpu
def test_a_move_with_a_cast_moves(trainable):
    t, x = far_table(), values(99, "cuda", torch.bfloat16)
    module = PwPA(t, trainable).to("cuda", torch.bfloat16)
    assert module.coeffs.is_cuda
    assert_equal(module(x), t(x))


def test_a_half_model_keeps_a_float32_gradient():
    module = PwPA(far_table(), trainable=True)
    module(values(9).float()).sum().backward()
    module.half()(values(9).half()).sum().backward()
    assert module.coeffs.grad.dtype == torch.float32


@pytest.mark.parametrize("saved_dtype", [torch.float32, torch.float64])
def test_a_state_dict_carries_the_whole_function(trainable, saved_dtype):
    t, x = far_table(saved_dtype, "periodic"), 3 * values(99)
    file = io.BytesIO()
    torch.save(PwPA(t, not trainable).state_dict(), file)
    file.seek(0)
    module = PwPA(pypace.Table(np.zeros((4, 4), np.float32), np.arange(5)), trainable)
    assert not module(x).any()
    module.load_state_dict(torch.load(file, weights_only=True))
    assert_equal(module(x), t(x))


def test_a_state_dict_of_another_size_is_refused():
    module, x = PwPA(pypace.Table([[1, 0]], [0, 1])), values(9)
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(PwPA(far_table()).state_dict())
    assert_equal(module(x), x)


def test_a_module_made_on_the_meta_device_can_be_loaded(trainable):
    with torch.device("meta"):
        module = PwPA(pypace.Table(np.zeros((4, 4)), np.arange(5)), trainable)
    module.to_empty(device="cpu").load_state_dict(PwPA(far_table(torch.float64)).state_dict())
    assert_equal(module(values(99)), far_table(torch.float64)(values(99)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(torch_library, clone, trainable):
    t, x = far_table(), values(99, torch_library.device)
    module = PwPA(t, trainable).to(torch_library.device)
    module(x)
    twin = clone(module)
    module.coeffs.data.zero_()
    assert not module(x).any()
    assert_equal(twin(x), t(x))


def test_training_changes_the_module_but_not_its_table(torch_library):
    t = pypace.Table(np.zeros((4, 2), np.float16), [-1, -0.5, 0, 0.5, 1])
    module = PwPA(t, trainable=True).to(torch_library.device)
    x = torch.linspace(-1, 1, 200, device=torch_library.device)
    optimizer = torch.optim.LBFGS(module.parameters(), max_iter=60)

    def closure():
        optimizer.zero_grad()
        loss = (module(x) - x.abs()).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(module(x), x.abs(), rtol=0, atol=1e-2)
    assert_equal(module.to_table()(x), module(x))
    assert not t(x).any()


def test_only_a_table_is_accepted():
    with pytest.raises(TypeError, match="expected a Table"):
        PwPA("gelu")
