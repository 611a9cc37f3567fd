"""What a function that reaches a `TorchFunctionMode` is, under any of its spellings."""

from __future__ import annotations

import enum
import functools
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pypace.torch._models.rules import RULES


class Nature(enum.Enum):
    OTHER = enum.auto()
    """Linear, polynomial, or no arithmetic at all."""
    NON_LINEAR = enum.auto()
    COMPOSITE = enum.auto()
    """Written in Python, with non-linear calls inside that a mode does not see by itself."""
    CONSTANT = enum.auto()
    """Makes a tensor that does not depend on the model's input."""
    CARRIER = enum.auto()
    """May stand between an exp or a root and the division by it."""
    PIECEWISE = enum.auto()
    """Has a kink or a jump. It is reported, unless it only guards an exp or a root."""


_NAMES = {
    Nature.COMPOSITE: "multi_head_attention_forward normalize softmin gumbel_softmax tanhshrink",
    Nature.CONSTANT: "arange linspace logspace tensor",
    Nature.CARRIER: """
        add radd sum mean mul rmul to float double half bfloat16 type type_as contiguous clone view
        reshape flatten squeeze unsqueeze transpose permute expand expand_as repeat getitem
        masked_fill where tril triu cumsum""",
    Nature.PIECEWISE: """
        clamp clamp_min clamp_max clip maximum minimum fmax fmin abs absolute sign sgn heaviside
        floor ceil round trunc fix frac fmod remainder mod floor_divide floordiv copysign max min
        gt ge lt le greater less greater_equal less_equal""",
    Nature.NON_LINEAR: """
        pow rpow rdiv float_power hardtanh relu6 hardsigmoid hardshrink softshrink softsign
        threshold prelu rrelu logsumexp logcumsumexp logaddexp logaddexp2 kl_div renorm
        cosine_similarity pairwise_distance cdist pdist dist hypot std_mean lp_pool1d lp_pool2d
        lp_pool3d lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell addcdiv
        transformer_encoder_layer_fwd addmm_activation matrix_exp logdet slogdet angle
        log log2 log10 log1p logit xlogy xlog1py entr exp2 expm1 erfc erfcx erfinv ndtr ndtri
        log_ndtr lgamma gammaln digamma polygamma
        mvlgamma igamma igammac i0 sinc polar sin cos tan sinh cosh asin acos atan atan2
        asinh acosh atanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh""",
}
_NATURES = {name: nature for nature, names in _NAMES.items() for name in names.split()}
_NATURES.update(dict.fromkeys(RULES, Nature.NON_LINEAR))
# PyTorch has dozens of each, and adds more.
_NON_LINEAR_FAMILY = re.compile(
    "(^|_)(attention|softmax|norm|cross_entropy|loss)($|_)(?<!^mse_loss)(?<!^nll_loss)"
)
_ALIASES = {"rtruediv": "rdiv", "iadd": "add", "imul": "mul", "ipow": "pow"}
_ALIASES.update(dict.fromkeys(["truediv", "itruediv", "idiv", "divide", "true_divide"], "div"))
_IN_PLACE = ("__itruediv__", "__idiv__", "__ipow__", "__iadd__", "__imul__", "__setitem__")
_TRANSPARENT_NAMESPACES = (
    "aten",
    "prim",
    "prims",
    "profiler",
    "c10d",
    "_c10d_functional",
)


class Function(NamedTuple):
    name: str
    nature: Nature
    in_place: bool


@functools.lru_cache(maxsize=4096)
def identify(function: Callable[..., Any]) -> Function:
    spelled = getattr(function, "__name__", "").partition(".")[0]
    if isinstance(function, torch._ops.HigherOrderOperator):  # such as flex_attention and cond
        return Function(spelled, Nature.NON_LINEAR, False)
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        namespace = str(function).partition(".")[0]
        if namespace == "pypace":
            return Function(spelled, Nature.OTHER, False)
        if namespace not in _TRANSPARENT_NAMESPACES:  # it may hold anything
            return Function(f"{namespace}::{spelled}", Nature.NON_LINEAR, False)
    bare = spelled.strip("_")
    name = bare.removeprefix("special_").removeprefix("linalg_")
    name = _ALIASES.get(name, name)
    is_listed = _NATURES.get(name.removeprefix("foreach_")) is Nature.NON_LINEAR
    is_in_family = bare.startswith("special_") or _NON_LINEAR_FAMILY.search(name)
    unlisted = Nature.NON_LINEAR if is_listed or is_in_family else Nature.OTHER
    in_place = spelled in _IN_PLACE or (spelled.endswith("_") and not spelled.endswith("__"))
    return Function(name, _NATURES.get(name, unlisted), in_place)


@functools.cache
def opened(function: Any) -> Callable[..., Any]:
    """A composite function that runs its body, where the original would ask the mode again."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    twin = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def reduced(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, Any, Any] | None:
    """A call as the function that it amounts to. None for a polynomial or a reduction."""
    if name in ("max", "min") and not any(map(torch.is_tensor, (*args[1:], kwargs.get("other")))):
        return None
    if name == "custom_function_call":  # torch.func hides an autograd.Function's body from modes
        is_foreign = args[0].__module__.partition(".")[0] not in ("torch", "pypace")
        return (f"{args[0].__name__}.apply", args, kwargs) if is_foreign else None
    if name == "rdiv":
        return "div", args[::-1], kwargs
    if name == "div" and not torch.is_tensor(args[1] if len(args) > 1 else kwargs.get("other")):
        return None
    if name == "pow":
        exponent = args[1] if len(args) > 1 else kwargs.get("exponent")
        if isinstance(exponent, int | float):
            if exponent >= 0 and float(exponent).is_integer():
                return None
            if root := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
                return root, args[:1], {k: v for k, v in kwargs.items() if k != "exponent"}
    return name, args, kwargs
