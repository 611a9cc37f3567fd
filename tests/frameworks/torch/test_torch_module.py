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


@pytest.mark.parametrize("name", ["coeffs", "partition_points", "origins"])
def test_a_table_that_was_rounded_behind_its_back_is_refused(trainable, name):
    module, x = PwPA(far_table(), trainable), values(9)
    state = {**module.state_dict(), name: getattr(module, name).detach().bfloat16()}
    with pytest.raises(RuntimeError, match=f"{name} has been cast to bfloat16"):
        module.load_state_dict(state)
    assert_equal(module(x), far_table()(x))
    getattr(module, name).data = state[name]  # as FSDP and DDP cast
    for use in (lambda: module(x), module.to_table):
        with pytest.raises(ValueError, match=f"{name} has been cast to bfloat16"):
            use()


def test_float32_buffers_serve_only_where_they_are_exact():
    def in_float32(module):
        buffers = {
            name: module.get_buffer(name).float() for name in ("partition_points", "origins")
        }
        return torch.func.functional_call(module, buffers, x)

    x, module = values(9), PwPA(far_table())
    assert_equal(in_float32(module), far_table()(x))
    assert_equal(in_float32(module.double()), module(x))
    inexact = PwPA(pypace.Table(np.ones((4, 4), np.float32), [0, 0.1, 0.2, 0.3, 1]))
    module.load_state_dict(inexact.state_dict())
    for each in (inexact, module):
        with pytest.raises(ValueError, match="partition_points has been cast to float32"):
            in_float32(each)


def test_functional_calls_cannot_mix_modes(torch_library):
    x = 3 * values(9, torch_library.device)
    tables = table(0, outside="clamp"), table(1, outside="clamp"), table(2)
    modules = [PwPA(t).to(torch_library.device) for t in tables]

    def call(state):
        return torch.func.functional_call(modules[0], state, x)

    def ensemble(members):
        return torch.func.vmap(call)(torch.func.stack_module_state(members)[1])

    assert_equal(call(modules[1].state_dict()), tables[1](x))
    assert_equal(ensemble(modules[:2]), torch.stack([t(x) for t in tables[:2]]))
    for mixed in (lambda: call(modules[2].state_dict()), lambda: ensemble(modules)):
        with pytest.raises(ValueError, match="only load_state_dict can change"):
            mixed()


@pytest.mark.gpu
def test_a_moved_module_does_not_synchronise():
    t, x = far_table(), values(9, "cuda")
    module = PwPA(t).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y, state = module(x), module.state_dict()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal((y, state["modes"]), (t(x), module.modes))


def test_a_parametrized_module_loads_the_modes():
    t, x = far_table(outside="periodic"), 3 * values(99)
    module, saved = PwPA(far_table(), trainable=True), PwPA(t, trainable=True)
    for each in (module, saved):
        torch.nn.utils.parametrize.register_parametrization(each, "coeffs", torch.nn.Identity())
    module.load_state_dict(saved.state_dict())
    assert_equal(module(x), t(x))


def test_a_moving_average_saves_the_right_modes():
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    module, loaded, x = PwPA(far_table(outside="periodic"), True), PwPA(table()), 3 * values(99)
    average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        average.update_parameters(module)
    loaded.load_state_dict(average.module.state_dict())
    torch.testing.assert_close(loaded(x), module(x))


def test_symbolic_tracing_keeps_the_module_whole(trainable):
    t, other, x = far_table(), far_table(outside="periodic"), 3 * values(99)
    model = torch.nn.Sequential(PwPA(t, trainable))
    model[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    traced = torch.fx.symbolic_trace(model)
    assert_equal(traced.half()(x), 2 * t(x))
    traced.load_state_dict(torch.nn.Sequential(PwPA(other)).state_dict())
    assert_equal(traced(x), 2 * other(x))
    assert traced(x).requires_grad == trainable


def test_symbolic_tracing_of_the_module_alone_and_of_a_gate(trainable):
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = PwPA(t, trainable)

        def forward(self, gate):
            return self.activation(x, gate=gate) + self.activation(x)

    t, x, gate = far_table(), values(9), values(9, seed=2)
    alone = torch.fx.symbolic_trace(PwPA(t, trainable))
    assert_equal((alone(x), alone(x, gate)), (t(x), t(x, gate=gate)))
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Gated())))
    assert_equal(traced(gate), t(x, gate=gate) + t(x))
