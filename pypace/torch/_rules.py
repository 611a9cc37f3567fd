"""PyTorch's non-linear functions in terms of tables.

A rule takes a `Call`, then the arguments of the function that it replaces under PyTorch's names.
If they do not fit its signature, or it raises `Exact`, the call is left exact and reported.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypace import _rows
from pypace._operators.torch import as_autocast_would
from pypace.torch._report import Squaring
from pypace.torch._tables import ACTIVATIONS, Tables

_AUTOCAST_WIDENS = ("exp", "rsqrt", "softplus")


class Exact(Exception):
    """Its message says why a call is not approximated."""


class Call:
    """What a rule can use, and what it has to tell."""

    def __init__(self, tables: Tables, exact: Callable[..., Any]) -> None:
        self.tables, self.exact = tables, exact
        self.function = ""
        self.inputs: Callable[[], Tensor] | None = None
        self.squaring: Squaring | None = None

    def saw(self, function: str, inputs: Tensor | Callable[[], Tensor]) -> None:
        """Names the call in the report. Inputs that cost a pass are only computed if wanted."""
        self.function = function
        self.inputs = inputs if callable(inputs) else lambda: inputs

    def table(self, name: str, x: Tensor) -> Tensor:
        self.saw(name, x)
        return self.tables.apply(name, as_autocast_would(x) if name in _AUTOCAST_WIDENS else x)


class Rule(NamedTuple):
    kind: str | None
    """None for a step whose kind is that of the step that made its divisor."""
    replace: Callable[..., Tensor]
    is_step: bool = False
    """Whether it is part of something spelled out by hand, rather than a whole operation."""


def _wide(x: Tensor) -> Tensor:
    """x in the dtype that PyTorch computes in, for rules that take several steps."""
    return x if x.dtype == torch.float64 else x.float()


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
    x = _wide(input)
    y = call.table("elu", x * input_scale)
    return torch.where(x > 0, y * (scale / input_scale), y * (scale * alpha)).to(input.dtype)


def _celu(call: Call, input: Tensor, alpha: float = 1.0) -> Tensor:
    return _elu(call, input, alpha, 1, 1 / alpha if alpha else 0)


def _selu(call: Call, input: Tensor) -> Tensor:
    return _elu(call, input, 1.6732632423543772, 1.0507009873554805)


def _softplus(call: Call, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if beta == 1 and threshold >= 20:  # where softplus is x to within 2e-9
        return call.table("softplus", input)
    x = _wide(input)
    y = torch.where(x * beta > threshold, x, call.table("softplus", x * beta) / beta)
    return y.to(input.dtype)


def _log_sigmoid(call: Call, input: Tensor) -> Tensor:
    return -call.table("softplus", -input)


def _glu(call: Call, input: Tensor, dim: int = -1) -> Tensor:
    if input.ndim == 0 or input.shape[dim] % 2:
        raise Exact("its input cannot be halved")
    first, second = input.chunk(2, dim)
    return first * call.table("sigmoid", second)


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
    if isinstance(dtype, bool):  # aten._softmax's half_to_float
        dtype = torch.float32 if dtype else None
    if not hasattr(dim, "__index__") or input.ndim == 0:
        raise Exact("it has no numbered dimension")
    call.saw("softmax", input)
    x = input if dtype is None else input.to(dtype)
    y: Tensor = _rows.softmax(x, dim, exp=call.tables["exp"], reciprocal=call.tables["reciprocal"])
    return y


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
    if hasattr(attn_mask, "_materialize"):  # torch.nn.attention.bias
        attn_mask = attn_mask._materialize(query.device)  # type: ignore[union-attr]
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = masked = _scores(query, key, scale)

    # The mask is small beside the scores, so all that can be done to it alone is.
    mask, blind = _combined_mask(attn_mask, is_causal, scores), None
    if mask is not None:
        hidden = mask == -math.inf if mask.is_floating_point() else ~mask
        if attn_mask is not None:
            blind = hidden.all(-1, keepdim=True)  # such a row gives 0, and no NaN gradient
        if mask.is_floating_point():
            # Half the most negative float is as good a mask, and adding a score cannot overflow.
            floor = torch.finfo(scores.dtype).min / 2
            bias = torch.where(
                hidden, mask, mask.clamp(min=max(floor, torch.finfo(mask.dtype).min))
            )
            masked = scores + torch.where(hidden.all(-1, keepdim=True), 0, bias).to(scores.dtype)
        else:
            masked = torch.where(mask if blind is None else mask | blind, scores, -math.inf)

    weights = _softmax(call, masked, -1)
    call.saw("softmax", scores)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, train=True)
    y = weights.to(value.dtype) @ value
    return y if blind is None else torch.where(blind, 0, y)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """In float32 at least, as fused attention keeps them: 16 bits overflow or blur large scores.

    On a GPU, bfloat16 stays as it is, as in eager attention, where widening doubles the traffic.
    """
    device = "cuda" if query.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    if query.is_cuda and dtype == torch.bfloat16:
        return (query * scale) @ key.transpose(-2, -1)
    with torch.autocast(device, enabled=False):
        return (_wide(query) * scale) @ _wide(key).transpose(-2, -1)


def _combined_mask(mask: Tensor | None, is_causal: bool, scores: Tensor) -> Tensor | None:
    if not is_causal:
        return mask
    earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return earlier
    return torch.where(earlier, mask, -math.inf) if mask.is_floating_point() else mask & earlier


def _exp(call: Call, input: Tensor) -> Tensor:
    table = call.tables["exp"]
    if table.reduction is not None:
        return call.table("exp", input)
    # The hardware's table, or the user's, may cover only x <= 0.
    x = _wide(input)
    below = -x.abs() < float(table.partition_points[0])
    small = call.tables.apply("exp", torch.where(below, 0, torch.where(x > 0, -x, x)))
    large = call.tables.apply("reciprocal", torch.where(x > 0, small, 1))
    y = torch.where(x > 0, torch.where(below, math.inf, large), torch.where(below, 0, small))
    call.saw("exp", input)
    return y.to(input.dtype)


# Norms


def _normalize(
    call: Call, x: Tensor, shape: Sequence[int], affine: list[Any], eps: float, centred: bool
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if x.shape[-len(shape) :] != shape or any(t is not None and t.shape != shape for t in affine):
        raise Exact("its shapes do not match")
    rows = x.flatten(-len(shape))
    vectors = [None if tensor is None else tensor.flatten() for tensor in affine]

    def sizes() -> Tensor:
        """Their squares give the root's argument, but might overflow float16."""
        if centred:
            return rows.detach().std(-1, correction=0)
        dtype = torch.promote_types(x.dtype, torch.float32)
        return torch.linalg.vector_norm(rows.detach(), dim=-1, dtype=dtype)  # type: ignore[no-any-return]

    norm: Callable[..., Tensor] = _rows.layer_norm if centred else _rows.rms_norm
    call.saw(norm.__name__, sizes if x.numel() else x)
    call.squaring = Squaring(1 if centred else 1 / max(rows.shape[-1], 1), eps)
    y = norm(rows, *vectors, eps, rsqrt=call.tables["rsqrt"])
    return y if len(shape) == 1 else y.unflatten(-1, shape)  # type: ignore[no-untyped-call]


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
    if eps is None:  # PyTorch's default for 16 bits has changed, so it is asked
        probe = torch.full((1,), 2.0**-13, dtype=input.dtype, device="cpu")
        is_wide = torch.nn.functional.rms_norm(probe, [1]).item() > 0.1
        eps = torch.finfo(_wide(probe).dtype if is_wide else input.dtype).eps
    return _normalize(call, input, normalized_shape, [weight], eps, centred=False)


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
    groups = input.reshape(len(input), num_groups, -1)
    y = _layer_norm(call, groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    dtype, by_channel = y.dtype, (-1, *[1] * (input.ndim - 2))
    call.function = "group_norm"
    if weight is not None:
        y = y * weight.view(by_channel)
    return (y if bias is None else y + bias.view(by_channel)).to(dtype)


def _root_of_square(call: Call, exact: Tensor) -> Tensor:
    # The floor keeps the gradient at 0 finite, as it is in PyTorch.
    square = _wide(exact).square()
    root = call.table("sqrt", square.clamp(min=torch.finfo(square.dtype).tiny)).to(exact.dtype)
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
    quotient: Tensor = input * call.tables.apply("reciprocal", _wide(other))
    return quotient.to(torch.result_type(input, other))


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
    "exp": Rule("softmax", _exp, is_step=True),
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
