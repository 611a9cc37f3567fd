"""`approximate` where PyTorch runs a model's code again, or compiles it."""

import functools
import gc
import weakref

import pytest

import pypace
from torch_cases import assert_equal, gradients, torch
from torch_models import COARSE, FINE, NONE, Calls, data, needs_modes_in_graphs

nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
approximate = pypace.torch.approximate
checkpoints = pytest.importorskip("torch.utils.checkpoint")


class Rematerialized(torch.autograd.Function):
    """A checkpoint as other libraries and reversible layers write it."""

    @staticmethod
    def forward(context, layer, x):
        context.layer = layer
        context.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(context, grad):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(context.layer(x), x, grad)


def composable(layer):
    return pytest.importorskip("torch.distributed._composable").checkpoint(layer)


def selective(layer):
    if not hasattr(checkpoints, "CheckpointPolicy"):
        pytest.skip("it has no selective checkpoints")
    saved = [torch.ops.aten.std.correction, torch.ops.aten.linalg_vector_norm.default]
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, saved)
    return lambda x: checkpoints.checkpoint(layer, x, use_reentrant=False, context_fn=contexts)


def decorated(layer):
    if torch.__version__ < "2.14":
        pytest.skip("its checkpoint is no decorator")
    return checkpoints.checkpoint(use_reentrant=False)(layer)


WRAPPERS = {
    "decorated": decorated,
    "plain": lambda layer: lambda x: checkpoints.checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer: lambda x: checkpoints.checkpoint(layer, x, use_reentrant=True),
    "custom": lambda layer: lambda x: Rematerialized.apply(layer, x),
    "composable": composable,
    "selective": selective,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_recomputation_resumes_nested_blocks_in_their_order(torch_library, name):
    def layer(x):
        x = F.layer_norm(x.tanh(), [6])
        return F.gelu(x / x[..., :3].std(-1, keepdim=True))

    def gradient(wrap):
        model, x = Calls(wrap(Calls(layer))), data(device=torch_library.device).requires_grad_()
        with approximate(model, **COARSE), approximate(model, kinds="norm", **FINE):
            y = model(x)
        y.square().sum().backward()
        return x.grad

    assert_close(gradient(WRAPPERS[name]), gradient(lambda layer: layer))


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("is_module", [False, True])
def test_a_converted_model_recomputes_with_its_tables(torch_library, name, is_module):
    def layer(x):
        return F.gelu(F.layer_norm(x.tanh(), [6]))

    def gradient(wrap):
        inner = Calls(layer) if is_module or name == "composable" else layer
        model, x = Calls(wrap(inner)), data(device=torch_library.device).requires_grad_()
        model.inner = inner
        pypace.torch.convert(model, pypace.torch.Recipe(**COARSE))(x).square().sum().backward()
        return x.grad

    assert_close(gradient(WRAPPERS[name]), gradient(lambda layer: layer))


def test_a_block_inside_a_checkpoint_does_not_spread_in_recomputation():
    def twice(x):
        x = model(x)
        with approximate(model, **COARSE):
            return model(x)

    model = nn.Tanh()
    assert_close(gradients(WRAPPERS["plain"](twice), data()), gradients(twice, data()))


def test_a_checkpoint_around_a_compiled_module_recomputes_after_the_block():
    model, x = Calls(torch.tanh), data().requires_grad_()
    with approximate(model, **COARSE):
        y = WRAPPERS["reentrant"](torch.compile(model, backend="eager"))(x)
    y.sum().backward()
    assert_close(x.grad, pypace.fit("tanh", **COARSE).derivative()(data()))
    torch.compiler.reset()


def test_a_function_that_a_transform_hides_is_named():
    class Squash(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.tanh())
        setup_context = staticmethod(lambda *_: None)

    with approximate(model := Calls(Squash.apply), **COARSE) as report:
        assert_equal(torch.vmap(model)(data()), data().tanh())
    assert (report.replaced, report.left_exact) == (NONE, {"Squash.apply": 1})


def test_a_graph_that_is_dropped_is_freed_at_once():
    model = Calls(lambda x: Rematerialized.apply(torch.tanh, x))
    gc.disable()
    try:
        with approximate(model):
            node = weakref.ref(model(data().requires_grad_()).grad_fn)
        assert node() is None
    finally:
        gc.enable()


@needs_modes_in_graphs
def test_a_compiled_function_is_approximated_and_reported():
    model = Calls(torch.compile(lambda x: F.gelu(x + 1), backend="eager"))
    exact = model(data())
    with approximate(model, **COARSE) as report:
        assert_equal(model(data()), pypace.fit("gelu", **COARSE)(data() + 1))
    assert (report.replaced["activation"], report.left_exact) == (1, {})
    assert_equal(model(data()), exact)
    torch.compiler.reset()


@needs_modes_in_graphs
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs_exact_and_is_named():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def causal(x):
        places = torch.arange(16)
        mask = create_block_mask(lambda b, h, q, k: places[q] >= k, 1, 1, 16, 16, "cpu")
        return flex_attention(x, x, x, block_mask=mask)

    model, x = Calls(causal), data((1, 2, 16, 16))
    with approximate(model, **COARSE) as report:
        y = model(x)
    assert (report.replaced, report.left_exact) == (NONE, {"flex_attention": 1})
    assert_close(y, F.scaled_dot_product_attention(x, x, x, is_causal=True), rtol=1e-4, atol=1e-4)


@needs_modes_in_graphs
def test_a_cond_runs_exact_with_the_gradients_of_what_it_closes_over():
    def branch(x, weight):
        return torch.cond(torch.tensor(True), lambda x: (x * weight).tanh(), torch.sin, (x,))

    inputs = data(), data(seed=2)
    with approximate(model := Calls(branch), **COARSE) as report:
        results = gradients(model, *inputs)
    assert (report.replaced, report.left_exact) == (NONE, {"cond": 1})
    assert_close(results, gradients(lambda x, weight: (x * weight).tanh(), *inputs))
