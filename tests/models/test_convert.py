"""pypace.torch.convert: a converted model is an ordinary module."""

import copy
import functools
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import pypace
from torch_cases import assert_equal, gradients, torch
from torch_models import COARSE, Calls, HandGELU, HandNorm, data, needs_modes_in_graphs

nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
tools = pypace.torch
approximate, convert, restore, Recipe = (
    tools.approximate,
    tools.convert,
    tools.restore,
    tools.Recipe,
)
RECIPE = Recipe(**COARSE)


class Layer(nn.Module):
    """Has each kind of call, as a module, as a function and by hand."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.act = HandNorm(6), nn.Linear(6, 6), HandGELU()
        self.attention = nn.MultiheadAttention(6, 2)

    def forward(self, x, late=False):
        x = self.act(self.mix(self.norm(x)))
        x = self.attention(x, x, x)[0] + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        weights = x.exp() * (-torch.arange(6.0, device=x.device)).exp()
        x = F.layer_norm(weights / weights.sum(-1, keepdim=True), [6])
        return x.sigmoid() if late else x


def layer(device="cpu"):
    torch.manual_seed(0)
    return Layer().to(device)


def approximated(model, *args, recipe=RECIPE, **kwargs):
    with approximate(model, recipe=recipe):
        return model(*args, **kwargs)


def test_it_computes_what_a_block_does_until_it_is_restored(torch_library):
    model, x = layer(torch_library.device), data(device=torch_library.device)
    before, exact, keys = pickle.dumps(model.cpu()), model.to(x.device)(x), [*model.state_dict()]
    expected = gradients(functools.partial(approximated, model), x)
    late = approximated(model, x, late=True)
    assert convert(model, RECIPE) is model
    assert_equal(gradients(model, x), expected)
    assert_equal(model.forward(x, late=True), late)
    assert (expected[0] - exact).abs().max() > 1e-2
    assert [*model.state_dict()] == keys
    assert [*inspect.signature(model.forward).parameters] == ["x", "late"]
    assert restore(model) is model
    assert_equal(model(x), exact)
    assert vars(model).keys() == vars(pickle.loads(before)).keys()


def test_copies_and_threads_are_converted_too():
    model = convert(layer(), RECIPE)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(2) as pool:
        expected, again = pool.map(model, [data(), data()])
    nn.init.zeros_(restore(model).mix.weight)
    assert_equal([again, *(one(data()) for one in copies)], [expected] * 3)
    assert_equal(restore(copies[0])(data()), layer()(data()))


def test_a_module_that_is_added_later_is_converted():
    model = convert(nn.Sequential(nn.Identity()), RECIPE).append(nn.Tanh())
    assert_equal(model(data()), RECIPE.table("tanh")(data()))


def test_restore_reaches_an_entry_that_another_library_has_wrapped():
    model = convert(nn.Tanh(), RECIPE)
    model.forward = functools.partial(model.forward)
    assert_equal(restore(model)(data()), data().tanh())


def test_overrides_go_by_the_module_that_calls_and_the_last_match_wins():
    model = nn.Sequential(*(nn.Sequential(nn.Tanh()) for _ in range(3)))
    overrides = {"*.0": {"pieces": 16}, "1.*": None, "2.*": {"degree": 3}}
    convert(model, recipe := Recipe(**COARSE, overrides=overrides))
    first, last = pypace.fit("tanh", pieces=16, degree=1), pypace.fit("tanh", pieces=4, degree=3)
    assert_equal(model(data()), last(first(data()).tanh()))
    assert recipe.table("tanh", "1.0") is None
    assert_equal(recipe.table("tanh", module="2.0")(data()), last(data()))


def test_bad_input_leaves_the_model_unchanged():
    model, exact = layer(), layer()(data())
    with pytest.raises(ValueError, match=r"'mlp\.\*' in overrides matches no module"):
        convert(model, Recipe(overrides={"mlp.*": None}))
    with pytest.raises(ValueError, match="needs example="):
        convert(model, RECIPE, trainable=True)
    with pytest.raises(TypeError, match="expected a Recipe"):
        convert(model, 8)
    with approximate(model), pytest.raises(ValueError, match="in an approximate block"):
        convert(model)
    with pytest.raises(ValueError, match="not converted"):
        Recipe.of(model)
    assert_equal(model(data()), exact)
    expected = convert(model, RECIPE)(data())
    for again in convert, lambda model: convert(nn.Sequential(model)), approximated:
        with pytest.raises(ValueError, match="already converted"):
            again(model)
    with pytest.raises(ValueError, match="restore the whole model"):
        restore(model.act)
    assert_equal(model(data()), expected)


def test_a_covered_call_that_stays_exact_is_not_silent():
    model = convert(nn.Sequential(Calls(lambda x: F.layer_norm(x, [6], eps=-1e-9))))
    with pytest.warns(UserWarning, match="layer_norm stays exact in the converted module '0'"):
        model(data())


@needs_modes_in_graphs
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_attention_that_cannot_be_looked_into_is_refused():
    from torch.nn.attention.flex_attention import flex_attention

    model, x = convert(Calls(lambda x: flex_attention(x, x, x))), data((1, 2, 16, 16))
    with pytest.raises(Exception, match="flex_attention, whose softmax cannot be converted"):
        model(x)


@pytest.mark.parametrize("options", [{}, {"arithmetic": "pace", "dtype": "float16"}], ids=str)
def test_trainable_tables_learn_and_come_back_as_a_recipe(torch_library, options, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), HandGELU(), nn.GELU("tanh")).to(x.device)

    x, recipe = data(device=torch_library.device), Recipe(**COARSE, **options)
    model = convert(build().requires_grad_(False), recipe, trainable=True, example=x)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert [*trained] == ["1.pace_gelu_tanh.coeffs", "2.pace_gelu_tanh.coeffs"]
    assert_equal(model(x), convert(build(), recipe)(x))
    optimizer, losses = torch.optim.SGD(trained.values(), 0.05), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(x), build()(x)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    Recipe.of(model).save(tmp_path / "recipe.json")
    assert_equal(convert(build(), Recipe.load(tmp_path / "recipe.json"))(x), model(x))
    assert_equal(copy.deepcopy(model)(x), model(x))
    assert [*restore(model).state_dict()] == [*build().state_dict()]


@needs_modes_in_graphs
@pytest.mark.parametrize("trainable", [False, True])
def test_it_compiles_as_one_graph_with_a_path_that_first_runs_late(torch_library, trainable):
    x, recipe = data(device=torch_library.device), Recipe(5, 1)
    model = convert(layer(x.device), recipe, trainable=trainable, example=x)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    late = functools.partial(compiled, late=True)
    assert_close(gradients(late, x), gradients(functools.partial(model, late=True), x))
    assert_close(torch.compile(restore(model), backend="eager")(x), layer(x.device)(x))
    torch.compiler.reset()


def test_no_version_of_the_compiler_makes_it_exact():
    model = convert(nn.Sequential(Calls(torch.tanh)), RECIPE)
    assert_close(torch.compile(model, backend="aot_eager")(data()), RECIPE.table("tanh")(data()))
    model = convert(Calls(torch.compile(lambda x: x.tanh(), backend="aot_eager")), RECIPE)
    assert_close(model(data()), RECIPE.table("tanh")(data()))


def test_a_function_that_is_kept_from_the_compiler_is_converted():
    kept = torch.compiler.disable(lambda x: x.tanh())
    model = convert(Calls(lambda x: kept(x + 1)), RECIPE)
    assert_close(torch.compile(model, backend="eager")(data()), RECIPE.table("tanh")(data() + 1))


@needs_modes_in_graphs
def test_a_compiled_encoder_does_not_take_its_exact_fast_path():
    model = convert(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), RECIPE)
    with torch.no_grad():
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(data()), model(data()))
    assert torch.backends.mha.get_fastpath_enabled()


@needs_modes_in_graphs
def test_a_compiled_checkpoint_keeps_its_tables():
    from torch.utils.checkpoint import checkpoint

    model = convert(Calls(lambda x: checkpoint(torch.tanh, x, use_reentrant=False)), RECIPE)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(gradients(compiled, data()), gradients(RECIPE.table("tanh"), data()))


@needs_modes_in_graphs
def test_a_compiled_part_is_not_approximated_by_its_caller():
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Tanh()))
    convert(model, Recipe(**COARSE, overrides={"1.*": None}))
    model[1].compile(backend="eager", fullgraph=True)
    assert_equal(model(data()), RECIPE.table("tanh")(data()).tanh())
    torch.compiler.reset()


@needs_modes_in_graphs
@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    model = convert(layer(), RECIPE).eval()
    program = torch.export.export(model, (data(),), strict=strict)
    assert_close(program.module()(data(seed=2)), model(data(seed=2)))


@needs_modes_in_graphs
def test_it_exports_to_onnx():
    for package in "onnxscript", "onnxruntime":
        pytest.importorskip(package)
    model = convert(nn.Sequential(HandNorm(6), HandGELU(), nn.Softmax(-1)), RECIPE).eval()
    program = torch.onnx.export(model, (data(),), verbose=False)
    assert_close(program(data(seed=2))[0], model(data(seed=2)))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it has no fully_shard")
def test_ddp_and_fsdp_keep_the_tables():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    expected, distributed = gradients(convert(layer(), RECIPE), data()), torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for wrap in nn.parallel.DistributedDataParallel, functools.partial(fully_shard, mesh=mesh):
            assert_close(gradients(wrap(convert(layer(), RECIPE)), data()), expected)
    finally:
        distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.pooled
def test_it_runs_in_a_cuda_graph_and_never_waits():
    recipe = Recipe(tables={"gelu_tanh": pypace.fit("gelu_tanh", (-20, 20))})
    model, x = convert(layer("cuda"), recipe), data(device="cuda")
    with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
        expected = model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y = model(x)
        graph.replay()
    stream.synchronize()
    assert_equal(y, expected)
