"""The fused path of attention: on a GPU, in Triton's interpreter, and compiled without a GPU."""

# ruff: noqa: E402
import dataclasses
import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", minversion="3.6")

import triton.language as tl

import fixed_cases
import pypace
from attention_cases import additive_mask, boolean_mask, fitted, reference, tensors, with_gradients
from pypace._inline.nodes import argument
from pypace.torch._attention import attention, operator, replays
from pypace.torch._attention.fused import launch, quick_exp, tables, tuning
from triton_kernels import (
    DEVICE,
    IS_INTERPRETING,
    compiling_for,
    not_interpreted,
    run_in_interpreter,
    runs_kernels,
)

# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float16] if IS_INTERPRETING else [torch.float16, torch.bfloat16]


def pretend(monkeypatch, is_hopper):
    """Sends tensors on the CPU down the fused path."""
    monkeypatch.setattr(operator, "_kernels", lambda device: launch)
    monkeypatch.setattr(operator, "_fused", operator._fused.__wrapped__)
    monkeypatch.setattr(launch, "gpu_of", lambda device: tuning.Gpu(is_hopper, 3))


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch):
    replays.REPLAYS.clear()
    monkeypatch.setattr(tuning, "FEWEST_KEYS_TO_SPLIT", 200)
    monkeypatch.setattr(tuning, "FEWEST_SCORES_FOR_DESCRIPTORS", 140 * 140)
    if IS_INTERPRETING:
        pretend(monkeypatch, is_hopper=True)


def _uneven(pieces, degree, dtype="float32"):
    """A reduced exp whose pieces are no copies of each other."""
    definition = fitted(pieces, degree, dtype=dtype)["exp"].definition
    factors = 1 + np.arange(pieces)[:, None] % 3 / 16
    coeffs = (definition.coeffs * factors).astype(dtype)
    exp = pypace.Table.from_definition(dataclasses.replace(definition, coeffs=coeffs))
    return {"exp": exp, "reciprocal": fitted(dtype=dtype)["reciprocal"]}


TABLES = {
    "even": fitted,
    "odd": lambda: fitted(3, 1),
    "uneven": lambda: _uneven(16, 2),
    "many": lambda: _uneven(40, 1),
    "float64": lambda: _uneven(3, 2, "float64"),
    "hardware": lambda: fitted(4, 1, arithmetic="pace", dtype="float16"),
    "fixed": lambda: fitted(4, 1, arithmetic=pypace.hardware.Fixed((7, 4), (14, 12))),
    "fixed cubics": lambda: fitted(5, 3, arithmetic=pypace.hardware.Fixed((9, 5), (10, 8))),
    "bounded": lambda: {
        "exp": pypace.fit(np.exp, (-3, 0), pieces=3, degree=2),
        "reciprocal": pypace.fit(np.reciprocal, (3, 7), pieces=2, degree=1),
    },
}


def shapes(queries, keys, width=16, value_width=16, heads=1, key_heads=1, batch=1):
    sizes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    return [(batch, *size) for size in sizes]


CASES = {
    "odd sizes": (shapes(70, 131, 20, 40, batch=2), None, {}),
    "causal": (shapes(140, 140, 64, 64), None, {"is_causal": True}),
    "grouped": (shapes(70, 67, 128, 128, 4, 2), None, {"is_causal": True, "enable_gqa": True}),
    "wide": (shapes(33, 70, 256, 256), None, {"scale": -0.05}),
    "boolean": (shapes(30, 90, heads=2, batch=2), boolean_mask(2, 1, 30, 90), {}),
    "bias": (shapes(70, 90, batch=2), additive_mask(70, 90).float(), {"is_causal": True}),
    "broadcast": ([(2, 1, 2, 9, 16), (2, 1, 20, 16), (20, 16)], tensors((20,))[0].float(), {}),
}


def assert_near(actual, expected, dtype):
    """Each result is within a few roundings, by its norm and at each element."""
    rounding = torch.finfo(dtype).eps
    for index, (ours, wanted) in enumerate(zip(actual, expected, strict=True)):
        error = ours.cpu().double() - wanted
        assert error.norm() <= 2 * rounding * wanted.norm(), index
        assert error.abs().max() <= 8 * rounding * wanted.abs().max(), index


def check(inputs, with_backward=True, **options):
    on_device, wide = (
        [t.to(DEVICE) for t in inputs],
        [t.double() if t.is_floating_point() else t for t in inputs],
    )
    ours, exact = (functools.partial(function, **options) for function in (attention, reference))
    assert operator.fused_for(on_device, *(operator.text_of(options[n], n) for n in fitted()))
    if with_backward:
        assert_near(with_gradients(ours, *on_device), with_gradients(exact, *wide), inputs[0].dtype)
    else:
        assert_near([ours(*on_device)], [exact(*wide)], inputs[0].dtype)


def on_a_grid(*shapes, **options):
    """Inputs whose scores are exact, so that no rounding moves one to another piece."""
    return [(tensor * 32).round() / 32 for tensor in tensors(*shapes, **options)]


# A tensor core rounds a score alike in every tile, as the kernels need. NumPy does not.
inputs_of = on_a_grid if IS_INTERPRETING else tensors


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, dtype):
    sizes, mask, options = CASES[case]
    check(
        inputs_of(*sizes, dtype=dtype) + ([] if mask is None else [mask]), **options, **fitted(1, 2)
    )


@runs_kernels
@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table(kind):
    check(on_a_grid(*shapes(40, 40), dtype=torch.float16), is_causal=True, **TABLES[kind]())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["uneven", "fixed cubics"])
def test_an_exp_that_shuffles_with_wide_heads(kind):
    inputs = on_a_grid(*shapes(150, 150, 128, 128), dtype=torch.float16)
    check(inputs, is_causal=True, scale=1 / 8, **TABLES[kind]())


@triton.jit
def _apply_exp(x, y, EXP: tl.constexpr, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(y + places, EXP(tl.load(x + places), 1.0)[0])


@runs_kernels
@pytest.mark.parametrize(
    ("pieces", "degree", "last", "guard"),
    [(1, 1, 0, 0), (7, 2, 9, 3), (40, 3, 0, 3), (3, 0, 0, 3), (3, 2, -9, 3), (3, 2, 0, 13)],
)
def test_a_fixed_point_exp_has_the_hardwares_bits(rng, pieces, degree, last, guard):
    table = fixed_cases.random_table(rng, pieces, degree, ends=(-500, last), guard=guard)
    x = -torch.arange(1024.0, device=DEVICE) / 2**12  # Every code, and the ties between them.
    x[-2], x[-1] = -torch.inf, torch.nan
    _apply_exp[(1,)](x, y := torch.empty_like(x), tables.exp_function(table.definition), 1024)
    expected = np.where(x.cpu() < -500 / 2**11, 0, fixed_cases.expected(table, x.cpu().numpy()))
    np.testing.assert_array_equal(y.cpu(), expected)


@pytest.mark.gpu
def test_a_bfloat16_unit_with_a_bounded_domain():
    options = {"pieces": 4, "degree": 2, "arithmetic": "pace", "dtype": "bfloat16"}
    bounded = fitted(**options) | {"exp": pypace.fit(np.exp, (-3, 0), **options)}
    check(on_a_grid(*shapes(70, 70), dtype=torch.bfloat16), **bounded)


@runs_kernels
def test_any_strides():
    q, k, v = inputs_of((1, 40, 2, 16), (1, 2, 16, 50), (1, 2, 50, 33), dtype=torch.float16)
    check([q.transpose(1, 2), k.mT, v[..., 1::2]], **fitted(1, 2))


@runs_kernels
def test_tied_scores_share_the_gradient_of_the_greatest():
    q, k, v = on_a_grid(*shapes(70, 40), dtype=torch.float16)
    q[..., 3, :] = 0
    check([q, torch.cat([k, k[..., :20, :]], -2), torch.cat([v, -v[..., 20:, :]], -2)], **fitted())


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        (shapes(1, 700, 64, 64, heads=4, key_heads=2), None),
        (shapes(3, 300, 24, 8, heads=6, batch=2), boolean_mask(2, 1, 3, 300)),
    ],
)
def test_decoding(sizes, mask, dtype):
    inputs = tensors(*sizes, dtype=dtype) + ([] if mask is None else [mask])
    check(inputs, with_backward=False, enable_gqa=True, **fitted())


@runs_kernels
def test_a_row_of_the_least_float_is_uniform_and_nan_stays_in_its_row():
    q, k, v = tensors(*shapes(4, 20), dtype=torch.float16, device=DEVICE)
    mask = torch.zeros(4, 20, device=DEVICE)
    mask[0], mask[1, 5] = torch.finfo(torch.float32).min, torch.nan
    for kind in ("even", "uneven", "hardware", "fixed"):
        result = attention(q, k, v, mask, **TABLES[kind]())[0, 0]
        torch.testing.assert_close(result[0], v[0, 0].mean(0), rtol=0.1, atol=0.01)
        assert result.isnan().sum(-1).tolist() == [0, 16, 0, 0]


@runs_kernels
def test_the_general_path_gives_higher_derivatives_with_the_same_dropout():
    inputs = [
        t.requires_grad_() for t in inputs_of(*shapes(70, 70), dtype=torch.float16, device=DEVICE)
    ]
    result = attention(*inputs, dropout_p=0.3, **fitted(1, 2))
    fused = torch.autograd.grad(result, inputs, inputs[0].detach(), retain_graph=True)
    general = torch.autograd.grad(result, inputs, inputs[0].detach(), create_graph=True)
    assert_near(fused, [grad.detach().cpu().double() for grad in general], torch.float16)
    assert torch.autograd.grad(general[0].square().sum(), inputs[1])[0].any()
    # The result is linear in the values.
    dots = (result * inputs[0]).double().sum(), (fused[2] * inputs[2]).double().sum()
    torch.testing.assert_close(*dots, rtol=0, atol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [50, 300])
def test_a_repeated_call_reads_its_own_tensors(keys):
    q, k, v = tensors(*shapes(1, keys, 64, 64, 4, 2), dtype=torch.bfloat16)
    mask = boolean_mask(1, 1, 1, keys)
    for inputs in ([q, k, k, mask], [-q, k, v, ~mask], [q, v, k, mask]):
        check(inputs, with_backward=False, enable_gqa=True, **fitted())
    assert replays.REPLAYS


@pytest.mark.gpu
@pytest.mark.pooled
@pytest.mark.parametrize("queries", [1, 100])
def test_in_a_cuda_graph(queries):
    inputs = tensors(*shapes(queries, 300, 64, 64), dtype=torch.bfloat16, device="cuda")
    attention(*inputs, **fitted())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = attention(*inputs, **fitted())
    for _ in range(2):
        inputs[1].normal_()
        graph.replay()
        assert torch.equal(result, attention(*inputs, **fitted()))


@not_interpreted
def test_in_the_interpreter():
    pytest.importorskip(
        "triton", minversion="3.7", reason="its interpreter's loops fail in NumPy 2.4"
    )
    run_in_interpreter(__file__)


@not_interpreted
@pytest.mark.parametrize(("pieces", "degree"), [(1, 3), (3, 0), (4, 1), (8, 2), (16, 3)])
def test_a_fitted_exp_needs_no_search(pieces, degree):
    gap, uneven = argument("gap", "float32"), _uneven(pieces, degree)["exp"].definition
    assert quick_exp.repeated_piece(fitted(pieces, degree)["exp"].definition, gap, gap)
    assert pieces == 1 or not quick_exp.repeated_piece(uneven, gap, gap)
    assert quick_exp.even_cells(uneven, gap, gap)


@not_interpreted
@pytest.mark.parametrize(("capability", "kind"), [(80, "hardware"), (90, "even"), (90, "fixed")])
def test_the_kernels_compile(capability, kind, monkeypatch):
    compiled = []

    def warm_up(kernel, grid, tiling, *arguments):
        compiled.append(kernel.warmup(*arguments, *tiling[:2], grid=grid, **tiling.options()))

    pretend(monkeypatch, is_hopper=capability == 90)
    monkeypatch.setattr(launch, "run", warm_up)
    q, k, v, mask = tensors(*shapes(16, 4096, 64, 64), (16, 4096), dtype=torch.bfloat16)
    with compiling_for(capability):
        attention(q, k, v, mask > 0, **TABLES[kind]())
        with_gradients(functools.partial(attention, dropout_p=0.1, **TABLES[kind]()), q, k, v, mask)
    assert [kernel.name for kernel in compiled] == [
        "score",
        "weigh",
        "attend",
        "for_queries",
        "for_keys",
    ]
    assert (
        max(kernel.metadata.shared for kernel in compiled)
        <= (99 if capability == 80 else 227) << 10
    )
