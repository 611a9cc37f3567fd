"""torch.compile, torch.export, the tracers, and tensors without memory."""

import io

import numpy as np
import pytest

import pypace
from helpers import run_python
from torch_cases import (
    Recorder,
    arrays,
    assert_equal,
    check_operators,
    gradients,
    table,
    torch,
    values,
)

assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Model(torch.nn.Module):
    """Calls a table in each of the three ways."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.tables = table(1, torch.float32), table(2, torch.float32, outside="clamp")
        self.activation = pypace.torch.PwPA(table(3, torch.float32, outside="periodic"), True)
        coeffs, points = arrays(dtype=torch.float32)
        self.coeffs = torch.nn.Parameter(coeffs)
        self.register_buffer("points", points)
        self.to(device)

    def forward(self, x):
        first, second = self.tables
        terms = first(x), second(x, gate=x), self.activation(x.t()).t()
        return torch.stack([*terms, pypace.pwpa(x, self.coeffs, self.points)])


def results_and_gradients(function, model, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach().clone(), *torch.autograd.grad(y.sum(), [x, *model.parameters()])


def test_opcheck(torch_library):
    device, t = torch_library.device, table()
    (coeffs, points), x = arrays(device), values((3, 5), device).t()
    soa = coeffs.t().flatten()
    checked = check_operators(lambda x, c: pypace.pwpa(x, c, points), x, coeffs)
    checked |= check_operators(lambda c: pypace.pwpa(x, c, points, AoS=False), soa)
    checked |= check_operators(lambda x, gate: t(x[::2], gate=gate), x, values((3, 3), device))
    names = "evaluate", "evaluate_backward", "differentiate", "sum_terms"
    assert checked == {f"pypace::{name}" for name in names}


def test_one_graph_serves_every_shape_and_sees_changed_coefficients(torch_library):
    model = Model(torch_library.device)
    function = compiled(model, "inductor", dynamic=True)
    for call, shape in enumerate([(3, 7), (6, 9), (11, 2)]):
        x = values(shape, torch_library.device, torch.float32)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            results = results_and_gradients(function, model, x)
        expected = results_and_gradients(model, model, x)
        assert_equal(results[0], expected[0])
        assert_close(results, expected, rtol=1e-4, atol=1e-3)
        with torch.no_grad():
            model.coeffs.mul_(2)
            model.activation.coeffs.add_(1)


@pytest.mark.gpu
@pytest.mark.pooled
def test_reduce_overhead():
    model = Model("cuda")
    function = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for seed in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = values((8, 8), "cuda", torch.float32, seed)
        results = results_and_gradients(function, model, x)
        assert_close(results, results_and_gradients(model, model, x), rtol=1e-4, atol=1e-3)
        with torch.no_grad():
            model.coeffs.mul_(2)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_tables_are_not_confused_and_those_of_one_form_share_a_graph(torch_library):
    function, x = compiled(lambda t, x: t(x)), values(50, torch_library.device) * 2
    for seed in range(12):
        with torch._dynamo.config.patch(error_on_recompile=seed > 0):
            assert_equal(function(table(seed), x), table(seed)(x))
    others = table(outside="clamp"), table(origins=[1, 2, 3, 4]), pypace.Table([[1, 2]], [0, 1])
    for t in others:
        assert_equal(function(t, x), t(x))


def test_one_table_in_two_dtypes_and_compiled_on_its_own():
    t, x = table(), values(9)
    assert_equal(compiled(lambda x: (t(x), t(x.half())))(x), (t(x), t(x.half())))
    assert_equal(compiled(table())(x), t(x))


def test_a_compiled_call_may_be_the_very_first():
    script = """
import torch, pypace
t = pypace.Table([[0, 0], [1, 0]], [-9, 0, 9])
function = torch.compile(lambda x: t(x) + 1, fullgraph=True, backend="eager")
print(function(torch.tensor([-1.0, 2.0])).tolist())
t([1.0]), t(torch.ones(2))
torch._dynamo.config.error_on_recompile = True
print(function(torch.tensor([3.0, -2.0])).tolist())
"""
    assert run_python("-c", script).splitlines() == ["[1.0, 3.0]", "[4.0, 1.0]"]


def test_other_spellings_compile():
    (coeffs, points), x = arrays(), values(9)
    in_numpy, listed = coeffs.numpy(), [-4, -1, 0.25, 1.5, 4]

    def function(x, out):
        pypace.pwpa(x, coeffs, points, out=out)
        soa = pypace.aos2soa(coeffs)
        return pypace.pwpa_base(x, soa, points, False), pypace.pwpa(x, in_numpy, listed)

    out, expected = torch.empty_like(x), pypace.pwpa(x, coeffs, points)
    assert_equal((*compiled(function)(x, out), out), (expected,) * 3)
    t = table()
    assert_equal(compiled(lambda x: t(x, gate=0.1))(x[0]), t(x[0]) * 0.1)


def test_a_numpy_table_is_exported_with_its_numbers():
    class InNumpy(torch.nn.Module):
        def forward(self, x):
            return pypace.pwpa(x, coeffs, points)

    (coeffs, points), x = (array.numpy() for array in arrays()), values(9)
    assert_equal(torch.export.export(InNumpy(), (x,), strict=False).module()(-x), table()(-x))


def test_a_table_may_be_made_at_a_graph_break():
    def function(x):
        return pypace.Table([[2.0, 0]], [0, 1])(x) + pypace.fit("tanh", pieces=3, degree=1)(x)

    assert_equal(torch.compile(function, backend="eager")(values(9)), function(values(9)))


def test_transforms_inside_a_compiled_function():
    t, x = table(), values((3, 4))

    def function(x):
        slopes = torch.func.vmap(torch.func.grad(lambda row: t(row).sum()))(x)
        return slopes, torch.func.jvp(t, (x,), (torch.ones_like(x),))[1]

    assert_equal(compiled(function)(x), (torch.func.grad(lambda x: t(x).sum())(x),) * 2)


def test_traced_bad_points_give_nan():
    coeffs, points = arrays()
    assert compiled(pypace.pwpa)(values(5), coeffs, points.flip(0)).isnan().all()


@pytest.mark.parametrize("strict", [False, True])
def test_export(torch_library, strict):
    model, x = Model(torch_library.device), values((5, 3), torch_library.device, torch.float32)
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (x,), dynamic_shapes=rows, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.cat([x, 2 * x])
    assert_equal(loaded(x), model(x))
    assert_close(gradients(loaded, x), gradients(model, x))
    assert_close(torch.func.jvp(loaded, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("tracer", ["real", "fake", "symbolic", "pre-dispatch", "jit"])
def test_tracers_see_a_call_that_has_been_made_before(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    t, x, other = table(), values(9), values(9, seed=5)
    expected = t(other)
    if tracer == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this PyTorch has no TorchScript")
        traced = torch.jit.trace(lambda x: t(x), x)
    elif tracer == "pre-dispatch":
        traced = make_fx(lambda x: t(x), pre_dispatch=True)(x)
    else:
        traced = make_fx(lambda x: t(x), tracing_mode=tracer)(x)
    assert_equal(traced(other), expected)


def test_a_traced_table_refuses_the_other_16_bit_dtype():
    from torch.fx.experimental.proxy_tensor import make_fx

    t, x = table(), values(9)
    traced = make_fx(lambda x: t(x))(x.half())
    assert_equal(traced(-x.half()), t(-x.half()))
    with pytest.raises(ValueError, match="prepared for float16"):
        traced(x.bfloat16())


def test_compiled_autograd():
    from torch._dynamo import compiled_autograd

    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    for seed in range(2):
        t, x = table(seed), values(9).requires_grad_()
        loss = t(x).sum()
        with Recorder():  # the operator's rule as well as the eager one
            loss = loss + t(x).sum()
        with enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        assert_equal(x.grad, 2 * torch.autograd.grad(t(x).sum(), x)[0])


def test_a_dispatch_mode_sees_every_call(torch_library):
    t, x = table(), values(9, torch_library.device)
    expected = t(x)
    with Recorder() as recorder:
        y = t(x)
    assert recorder.names() == ["pypace::evaluate"]
    assert_equal(y, expected)


def test_a_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    y = table()(values(3).as_subclass(Tagged))
    assert type(y) is Tagged
    assert_equal(y.as_subclass(torch.Tensor), table()(values(3)))


def test_meta_tensors():
    t, x = table(), torch.empty(2, 3, 4, device="meta").permute(2, 0, 1).requires_grad_()
    module = pypace.torch.PwPA(t, trainable=True).to("meta")
    for y in (t(x), pypace.pwpa(x, np.ones((1, 2)), [0, 1]), module(x)):
        assert (y.device, y.shape, y.stride(), y.dtype) == (x.device, x.shape, x.stride(), x.dtype)
        y.sum().backward()
    assert module.coeffs.grad.shape == (16,)
    with pytest.raises(ValueError, match=r"\(2, 3\)"):
        pypace.pwpa(x, np.ones((2, 3)), [0, 1, 2, 3])
    with pytest.raises(TypeError, match="int64"):
        t(x.long())


def test_fake_tensors_leave_nothing_fake_behind(torch_library):
    from torch._subclasses import FakeTensor, FakeTensorMode

    t, x = table(), values((3, 4), torch_library.device)
    with FakeTensorMode() as mode:
        y = t(mode.from_tensor(x).t())
    assert isinstance(y, FakeTensor)
    assert (y.shape, y.stride(), y.device) == ((4, 3), (1, 4), x.device)
    assert_equal(gradients(t, x), gradients(table(), x))


@pytest.mark.gpu
@pytest.mark.pooled
def test_a_training_step_in_a_cuda_graph():
    model, x = Model("cuda"), values((8, 8), "cuda", torch.float32)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results_and_gradients(model, model, x)
    with torch.cuda.graph(graph, stream=stream):
        results = results_and_gradients(model, model, x)
    x.mul_(0.5)
    model.coeffs.data.add_(1)
    graph.replay()
    assert_close(results, results_and_gradients(model, model, x), rtol=1e-4, atol=1e-3)
