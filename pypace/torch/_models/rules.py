"""PyTorch's non-linear functions in terms of tables.

A rule takes a `Call`, then the arguments of the function that it replaces under PyTorch's names.
If they do not fit its signature, or it raises `Exact`, the call is left exact and reported. They
come widened where autocast would widen them. The result has PyTorch's dtype and, so that `view`
works, its layout.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypace._frameworks.torch import _private
from pypace._runtime.compilers import not_traced
from pypace.torch._attention.blocks import noting_bounds
from pypace.torch._models import autocast
from pypace.torch._models.settings import ACTIVATIONS
from pypace.torch._models.tables import Tables, widened

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


class Exact(Exception):
    """A rule's refusal. Its message says why a call is not approximated."""


class Rescaling(NamedTuple):
    """The map `factor * value**power + offset`, which a report applies to its bounds alone."""

    factor: float = 1
    power: int = 1
    offset: float = 0


AS_IT_IS = Rescaling()

Inputs = Iterable[tuple[Tensor, Rescaling]]
"""Tensors that hold a function's inputs, once each is rescaled."""


class Call:
    """One call of a rule: what the rule can use, and what it has to tell the report.

    Attributes:
        exact: The function that the model called.
        function: The call's name in the report, or "" for a step that is not counted.
        inputs: Computes the function's inputs, if the report wants them.
    """

    inputs: Callable[[], Inputs]

    def __init__(self, tables: Tables, exact: Any = None) -> None:
        self.tables, self.exact, self.function = tables, exact, ""

    def saw(self, function: str, x: Tensor) -> None:
        self.function, self.inputs = function, lambda: [(x.detach(), AS_IT_IS)]

    def table(self, name: str, x: Tensor) -> Tensor:
        self.saw(name, x)
        return self.tables.apply(name, x)

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, centred: bool) -> Tensor:
        """As `Tables.normalize`, with a contiguous result."""
        self.function = "layer_norm" if centred else "rms_norm"
        self.inputs = lambda: _root_arguments(x.detach(), eps, centred)
        y: Tensor = autocast.without(self.tables.normalize, x, weight, bias, eps, centred)
        return y.contiguous()


class Rule(NamedTuple):
    kind: str | None
    """None for a step whose kind is that of the step that made its divisor."""
    replace: Callable[..., Tensor]
    is_step: bool = False
    """Whether it is part of something spelled out by hand, rather than a whole operation."""


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested


# Activations


def _named(name: str) -> Callable[..., Tensor]:
    def rule(call: Call, input: Tensor) -> Tensor:
        return call.table(name, input)

    return rule


def _gelu(call: Call, input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Exact(f"approximate={approximate!r} is unknown")
    return call.table("gelu" if approximate == "none" else "gelu_tanh", input)


def _leaky_relu(call: Call, input: Tensor, negative_slope: float = 0.01) -> Tensor:
    if negative_slope == 0.01:
        return call.table("leaky_relu", input)
    y = call.table("relu", input)
    call.saw("leaky_relu", input)
    return torch.where(input > 0, y, -negative_slope * call.tables.apply("relu", -input))


def _elu(
    call: Call, input: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0
) -> Tensor:
    if alpha == scale == input_scale == 1:
        return call.table("elu", input)
    if input_scale <= 0:
        raise Exact("its input is scaled by a negative number")
    x = widened(input)
    y = call.table("elu", x * input_scale)
    return torch.where(x > 0, y * (scale / input_scale), y * (scale * alpha)).to(input.dtype)


def _celu(call: Call, input: Tensor, alpha: float = 1.0) -> Tensor:
    return _elu(call, input, alpha, 1, 1 / alpha if alpha else 0)


def _selu(call: Call, input: Tensor) -> Tensor:
    return _elu(call, input, 1.6732632423543772, 1.0507009873554805)


def _softplus(call: Call, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if beta == 1 and threshold >= 20:  # From 20 on, softplus is x to within 2e-9.
        return call.table("softplus", input)
    x = widened(input)
    y = torch.where(x * beta > threshold, x, call.table("softplus", x * beta) / beta)
    return y.to(input.dtype)


def _log_sigmoid(call: Call, input: Tensor) -> Tensor:
    result = -call.table("softplus", -input)
    return result if input.is_cuda else result.contiguous()  # PyTorch's kernels lay it out so.


def _glu(call: Call, input: Tensor, dim: int = -1) -> Tensor:
    if input.ndim == 0 or input.shape[dim] % 2:
        raise Exact("its input cannot be halved")
    first, second = input.chunk(2, dim)
    return (first * call.table("sigmoid", widened(second))).to(input.dtype)


# Softmax


def _softmax(
    call: Call,
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | bool | None = None,
    *,
    axis: int | None = None,
    _stacklevel: int = 3,
) -> Tensor:
    dim = axis if dim is None else dim
    if dim is None:  # PyTorch's deprecated default
        dim = 0 if input.ndim in (0, 1, 3) else 1
    if isinstance(dtype, bool):  # This is aten._softmax's half_to_float.
        dtype = torch.float32 if dtype else None
    if isinstance(dim, str) or input.ndim == 0:
        raise Exact("it has no numbered dimension")
    call.saw("softmax", input)
    x = input if dtype is None else input.to(dtype)
    return autocast.without(call.tables.softmax, x, dim).contiguous()  # type: ignore[no-any-return]


def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    bounds: list[Tensor] = []
    try:
        if call.tables.wants_bounds(query):
            y = noting_bounds(bounds, call.tables.attention, query, key, value, *options)
        else:
            y = call.tables.attention(query, key, value, *options)
    except (TypeError, ValueError) as error:
        call.tables.table("exp"), call.tables.table("reciprocal")  # A failed fit is an error.
        raise Exact(str(error)) from None
    call.function, call.inputs = "softmax", lambda: _scores(query, key, scale, enable_gqa)
    if bounds:
        call.inputs = lambda: [(bound, Rescaling()) for bound in bounds]
    if y.ndim != 4 or torch.compiler.is_compiling() or y.shape[2] == 1:
        return y
    order = _private.attention_layout(query, key, value, *options)
    return y.permute(order).contiguous().movedim((0, 1, 2, 3), order)


def _scores(query: Tensor, key: Tensor, scale: float | None, is_grouped: bool) -> Inputs:
    """The scores of all queries and keys before any mask, a block at a time."""
    rescaling = Rescaling(1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale)
    query, key = query.detach(), key.detach()
    if query.dtype != torch.bfloat16 or query.dtype != key.dtype:  # float16 would overflow.
        query, key = widened(query), widened(key)
    if is_grouped:
        query = query.reshape(*query.shape[:-3], key.shape[-3], -1, query.shape[-1])
    per_row = max(query.shape[:-2].numel(), key.shape[:-2].numel()) * key.shape[-2]
    rows = max(1, _SCORES_AT_ONCE[query.device.type] // max(per_row, 1))
    for block in [query] if rows >= query.shape[-2] else torch.split(query, rows, -2):
        yield autocast.without(torch.matmul, block, key.mT), rescaling


# Norms


def _normalize(
    call: Call, x: Tensor, shape: Sequence[int], affine: list[Any], eps: float, centred: bool
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if x.shape[-len(shape) :] != shape or [t for t in affine if t is not None and t.shape != shape]:
        raise Exact("its shapes do not match")
    if not 0 <= eps < math.inf:
        raise Exact(f"its eps is {eps}")
    weight, bias = [tensor if tensor is None else tensor.flatten() for tensor in affine]
    y = call.normalize(x.flatten(-len(shape)), weight, bias, eps, centred)
    return y if len(shape) == 1 else y.view(x.shape)


def _root_arguments(x: Tensor, eps: float, centred: bool) -> Inputs:
    """The rows' sizes stand for them, since their squares might overflow float16."""
    if x.numel() and centred:
        yield x.std(-1, correction=0), Rescaling(1, 2, eps)
    elif x.numel():
        sizes = torch.linalg.vector_norm(
            x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32)
        )
        yield sizes, Rescaling(1 / x.shape[-1], 2, eps)


def _layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _normalize(call, input, normalized_shape, [weight, bias], eps, centred=True)


def _rms_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    dtype, weight_dtype = input.dtype, (input if weight is None else weight).dtype
    if eps is None or weight_dtype != dtype:
        default_eps, dtype = _rms_conventions(dtype, weight_dtype)
        eps = default_eps if eps is None else eps
    if _private.IS_2_4 and autocast.widens("pow", input):  # There it is made of a power.
        input, dtype = input.float(), torch.float32
    y = _normalize(call, input, normalized_shape, [weight, None], eps, centred=False)
    return y if y.dtype == dtype else y.to(dtype)


@not_traced
def _rms_conventions(x: torch.dtype, weight: torch.dtype) -> tuple[float, torch.dtype]:
    """The default eps and the result's dtype. Both have changed, so PyTorch is asked."""
    return _probe_rms_norm(x, weight)


@functools.cache
def _probe_rms_norm(x: torch.dtype, weight: torch.dtype) -> tuple[float, torch.dtype]:
    with _private.unwatched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of mixed dtypes.
        probe = torch.full((1,), 2.0**-13, dtype=x, device="cpu")
        y = torch.nn.functional.rms_norm(probe, [1], torch.ones_like(probe, dtype=weight))
        return torch.finfo(widened(probe).dtype if y.item() > 0.1 else x).eps, y.dtype


def _group_norm(
    call: Call,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if input.ndim < 2 or input.shape[1] % num_groups or not input.numel():
        raise Exact("its channels cannot be grouped")
    groups = widened(input).reshape(len(input), num_groups, -1)
    y = _layer_norm(call, groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    by_channel = (-1, *[1] * (input.ndim - 2))
    call.function = "group_norm"
    if weight is not None:
        y = y * weight.view(by_channel)
    if bias is not None:
        y = y + bias.view(by_channel)
    if input.is_cpu and input.movedim(1, -1).is_contiguous() and input.ndim in (4, 5):
        y = y.movedim(1, -1).contiguous().movedim(-1, 1)  # The channels stay last in memory.
    return y.to(input.dtype)


def _root_of_square(call: Call, exact: Tensor) -> Tensor:
    # float64 holds the square. Zeros are set aside, so that their gradient is finite.
    square = exact.double().square()
    root = call.table("sqrt", torch.where(exact == 0, 1, square)).to(exact.dtype)
    call.saw("sqrt", square)
    return torch.where(exact == 0, exact, root)


def _std(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _root_of_square(call, call.exact(input, *args, **kwargs))


def _norm(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    order = args[0] if args else kwargs.get("p", kwargs.get("ord", 2))
    if order not in (2, "fro", None):
        raise Exact("it is not the Euclidean norm")
    return _std(call, input, *args, **kwargs)


def _divide(call: Call, input: Any, other: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise Exact("it rounds")
    quotient: Tensor = input * call.tables.apply("reciprocal", widened(other))
    # This is torch.result_type, which torch.compile cannot follow.
    first, second = (t.new_empty([0] * t.ndim) if torch.is_tensor(t) else t for t in (input, other))
    return quotient.to((first * second).dtype)


def _reciprocal(call: Call, input: Tensor) -> Tensor:
    return call.tables.apply("reciprocal", input)


RULES: dict[str, Rule] = {
    **{name: Rule("activation", _named(name)) for name in ACTIVATIONS},
    "expit": Rule("activation", _named("sigmoid")),
    "gelu": Rule("activation", _gelu),
    "leaky_relu": Rule("activation", _leaky_relu),
    "elu": Rule("activation", _elu),
    "celu": Rule("activation", _celu),
    "selu": Rule("activation", _selu),
    "softplus": Rule("activation", _softplus),
    "log_sigmoid": Rule("activation", _log_sigmoid),
    "glu": Rule("activation", _glu),
    "softmax": Rule("softmax", _softmax),
    "scaled_dot_product_attention": Rule("softmax", _attention),
    "exp": Rule("softmax", _named("exp"), is_step=True),
    "layer_norm": Rule("norm", _layer_norm),
    "rms_norm": Rule("norm", _rms_norm),
    "group_norm": Rule("norm", _group_norm),
    "rsqrt": Rule("norm", _named("rsqrt"), is_step=True),
    "sqrt": Rule("norm", _named("sqrt"), is_step=True),
    "std": Rule("norm", _std, is_step=True),
    "norm": Rule("norm", _norm, is_step=True),
    "vector_norm": Rule("norm", _norm, is_step=True),
    "div": Rule(None, _divide, is_step=True),
    "reciprocal": Rule(None, _reciprocal, is_step=True),
}
