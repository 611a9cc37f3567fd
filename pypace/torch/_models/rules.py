"""PyTorch's non-linear functions in terms of tables.

A rule takes a `Call`, then the arguments of the function that it replaces under PyTorch's names.
If they do not fit its signature, or it raises `Exact`, the call is left exact and reported. They
come widened where autocast would widen them. The result has PyTorch's dtype and, so that `view`
works, its layout.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from pypace import _functions
from pypace.torch._models import autocast
from pypace.torch._models.report import Squaring, are_plain
from pypace.torch._models.tables import ACTIVATIONS, Tables

_IS_2_4 = torch.__version__ < "2.5"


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
        return self.tables.apply(name, x)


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
    result = -call.table("softplus", -input)
    return result if input.is_cuda else result.contiguous()  # as PyTorch's kernels lay it out


def _glu(call: Call, input: Tensor, dim: int = -1) -> Tensor:
    if input.ndim == 0 or input.shape[dim] % 2:
        raise Exact("its input cannot be halved")
    first, second = input.chunk(2, dim)
    return (first * call.table("sigmoid", _wide(second))).to(input.dtype)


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
    exp, reciprocal = call.tables["exp"], call.tables["reciprocal"]
    with torch._C._DisableAutocast():
        y: Tensor = _functions.softmax(x, dim, exp=exp, reciprocal=reciprocal)
    return y.contiguous()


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
    query, key, value = map(autocast.narrowed, (query, key, value))
    mask = None if attn_mask is None else autocast.narrowed(attn_mask)
    if key.is_nested or value.is_nested or not query.dtype == key.dtype == value.dtype:
        raise Exact("its query, key and value are not alike")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise Exact(f"its mask is {mask.dtype}")
    if not query.shape[-1]:
        raise Exact("its heads are empty")
    order = _storage_order(query, key, value, mask, dropout_p, is_causal, enable_gqa)

    # PyTorch's kernels keep float32 here. 16 bits would blur large scores and small weights.
    q, k, v = map(_wide, (query, key, value))
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    with torch._C._DisableAutocast():
        scores = (q * scale) @ k.transpose(-2, -1)
        masked, blind = _masked(scores, mask, is_causal)
        weights = _softmax(call, masked, -1)
        if dropout_p:
            weights = torch.dropout(weights, dropout_p, train=True)
        y = (weights @ v).to(query.dtype)
    call.saw("softmax", scores)
    y = y if blind is None else torch.where(blind, 0, y)
    return y if order is None else y.permute(order).contiguous().movedim((0, 1, 2, 3), order)


def _storage_order(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> tuple[int, ...] | None:
    """The result's dimensions, outermost first, if PyTorch would pick a fused kernel."""
    if query.ndim != 4 or not are_plain(query, key, value):
        return None
    options: dict[str, Any] = {"enable_gqa": True} if enable_gqa else {}
    kernel = SDPBackend.MATH.value
    with contextlib.suppress(RuntimeError):  # none that is enabled would do
        kernel = torch._fused_sdp_choice(query, key, value, mask, dropout_p, is_causal, **options)
    if kernel == SDPBackend.MATH.value:
        return None
    if kernel == SDPBackend.EFFICIENT_ATTENTION.value or (_IS_2_4 and query.is_cpu):
        return 0, 2, 1, 3
    return (*sorted(range(3), key=query.stride, reverse=True), 3)


def _masked(scores: Tensor, given: Tensor | None, is_causal: bool) -> tuple[Tensor, Tensor | None]:
    """The masked scores, and which rows see nothing. Those stay unmasked, or they would be NaN."""
    mask = _combined_mask(given, is_causal, scores)
    if mask is None:
        return scores, None
    if given is None:
        return torch.where(mask, scores, -math.inf), None
    # The mask is small beside the scores, so all that can be done to it alone is.
    if mask.is_floating_point():
        blind = mask.isneginf().all(-1, keepdim=True)
        return scores + torch.where(blind, 0, mask), blind
    blind = ~mask.any(-1, keepdim=True)
    return torch.where(mask | blind, scores, -math.inf), blind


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
    if not 0 <= eps < math.inf:
        raise Exact(f"its eps is {eps}")
    rows = x.flatten(-len(shape))
    vectors = [None if tensor is None else tensor.flatten() for tensor in affine]

    def sizes() -> Tensor:
        """Their squares give the root's argument, but might overflow float16."""
        if centred:
            return rows.detach().std(-1, correction=0)
        dtype = torch.promote_types(x.dtype, torch.float32)
        return torch.linalg.vector_norm(rows.detach(), dim=-1, dtype=dtype)  # type: ignore[no-any-return]

    norm: Callable[..., Tensor] = _functions.layer_norm if centred else _functions.rms_norm
    call.saw(norm.__name__, sizes if x.numel() else x)
    call.squaring = Squaring(1 if centred else 1 / max(rows.shape[-1], 1), eps)
    with torch._C._DisableAutocast():
        y = norm(rows, *vectors, eps, rsqrt=call.tables["rsqrt"]).contiguous()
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
    default_eps, dtype = _rms_conventions(input.dtype, (input if weight is None else weight).dtype)
    eps = default_eps if eps is None else eps
    if _IS_2_4 and autocast.widens("pow", input):  # which it is made of there
        input, dtype = input.float(), torch.float32
    return _normalize(call, input, normalized_shape, [weight], eps, centred=False).to(dtype)


@functools.cache
def _rms_conventions(x: torch.dtype, weight: torch.dtype) -> tuple[float, torch.dtype]:
    """The default eps and the result's dtype. Both have changed, so PyTorch is asked."""
    with _disable_current_modes(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of mixed dtypes
        probe = torch.full((1,), 2.0**-13, dtype=x, device="cpu")
        y = torch.nn.functional.rms_norm(probe, [1], torch.ones_like(probe, dtype=weight))
        return torch.finfo(_wide(probe).dtype if y.item() > 0.1 else x).eps, y.dtype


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
    groups = _wide(input).reshape(len(input), num_groups, -1)
    y = _layer_norm(call, groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    by_channel = (-1, *[1] * (input.ndim - 2))
    call.function = "group_norm"
    if weight is not None:
        y = y * weight.view(by_channel)
    if bias is not None:
        y = y + bias.view(by_channel)
    if input.is_cpu and input.movedim(1, -1).is_contiguous() and input.ndim in (4, 5):
        y = y.movedim(1, -1).contiguous().movedim(-1, 1)  # channels stay last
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
