"""What a function that reaches a `TorchFunctionMode` is, under any of its spellings."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from pypace._frameworks.torch import _private
from pypace._runtime.compilers import not_traced
from pypace.torch._models.rules import RULES

# The natures of functions. They are strings because torch.compile takes those for constants.
OTHER = "other"
"""Linear, polynomial, or no arithmetic at all."""
CARRIER = "carrier"
"""As `OTHER`, and it may stand between an exp or a root and the division by that."""
FACTORY = "factory"
"""Makes a tensor that does not depend on the model's input."""
PIECEWISE = "piecewise"
"""Has a kink or a jump. It is reported, unless it only guards an exp or a root."""
NON_LINEAR = "non-linear"
OPAQUE = "opaque"
"""An operator that may hold anything, such as `torch.cond` or another library's."""
COMPOSITE = "composite"
"""Written in Python, with non-linear calls inside that a mode does not see by itself."""
CHECKPOINT = "checkpoint"
"""What `torch.compile` makes of a checkpoint. Its first argument is the function to run."""

_NAMES = {
    FACTORY: "arange linspace logspace tensor",
    CARRIER: """
        add radd sum mean mul rmul to float double half bfloat16 type type_as contiguous clone view
        reshape flatten squeeze unsqueeze transpose permute expand expand_as repeat getitem
        masked_fill where tril triu cumsum""",
    PIECEWISE: """
        clamp clamp_min clamp_max clip maximum minimum fmax fmin abs absolute sign sgn heaviside
        floor ceil round trunc fix frac fmod remainder mod floor_divide floordiv copysign max min
        gt ge lt le greater less greater_equal less_equal""",
    NON_LINEAR: """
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
_NATURES.update(dict.fromkeys(RULES, NON_LINEAR))
# PyTorch has dozens of each, and adds more.
_NON_LINEAR_FAMILY = re.compile(
    "(^|_)(attention|softmax|norm|cross_entropy|loss)($|_)(?<!^mse_loss)(?<!^nll_loss)"
)
_ALIASES = {"rtruediv": "rdiv", "iadd": "add", "imul": "mul", "ipow": "pow"}
_ALIASES.update(dict.fromkeys(["truediv", "itruediv", "idiv", "divide", "true_divide"], "div"))
_IN_PLACE = ("__itruediv__", "__idiv__", "__ipow__", "__iadd__", "__imul__", "__setitem__")
_COMPOSITES = "multi_head_attention_forward normalize softmin gumbel_softmax tanhshrink"
_TRANSPARENT_NAMESPACES = re.compile("aten|prims?|profiler|inductor|fsdp|_dtensor|_?c10d.*")


@not_traced
def identify(function: Callable[..., Any]) -> tuple[str, str, bool]:
    """A function's plain name, its nature, and whether it works in place."""
    return _identify(function)


@functools.lru_cache(maxsize=4096)
def _identify(function: Callable[..., Any]) -> tuple[str, str, bool]:
    spelled = getattr(function, "__name__", "").partition(".")[0]
    namespace = _private.operator_namespace(function)
    if namespace == "pypace":
        return spelled, OTHER, False
    if namespace == "higher_order":
        return spelled, CHECKPOINT if "checkpoint" in spelled else OPAQUE, False
    if namespace is not None and not _TRANSPARENT_NAMESPACES.fullmatch(namespace):
        return f"{namespace}::{spelled}", OPAQUE, False
    if spelled in OPENED and inspect.isfunction(function):
        return spelled, COMPOSITE, False
    bare = spelled.strip("_")
    name = bare.removeprefix("special_").removeprefix("linalg_")
    name = _ALIASES.get(name, name)
    is_listed = _NATURES.get(name.removeprefix("foreach_")) == NON_LINEAR
    is_in_family = bare.startswith("special_") or _NON_LINEAR_FAMILY.search(name)
    unlisted = NON_LINEAR if is_listed or is_in_family else OTHER
    in_place = spelled in _IN_PLACE or (spelled.endswith("_") and not spelled.endswith("__"))
    return name, _NATURES.get(name, unlisted), in_place


def _never(*_: Any) -> bool:
    return False


def _opened(function: Any) -> Callable[..., Any]:
    """A composite function that runs its body, where the original would ask the mode again."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(checks, _never)}
    # torch.compile would not look into a function that seems to be PyTorch's own.
    del names["__name__"]
    code = function.__code__.replace(co_filename=f"<opened {function.__name__}>")
    twin = types.FunctionType(code, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


OPENED = {name: _opened(getattr(functional, name)) for name in _COMPOSITES.split()}


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    """An argument that may be given by position or by name, or None."""
    return args[index] if len(args) > index else kwargs.get(name)


def reduced(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...], dict[str, Any]] | None:
    """A call as the function that it amounts to. None for a polynomial or a reduction."""
    if name in ("max", "min", "div"):
        other = argument(args, kwargs, 1, "other")
        if not isinstance(other, torch.Tensor) and kwargs.get("rounding_mode") is None:
            return None
    elif name == "rdiv":
        return "div", args[::-1], kwargs
    elif name == "pow":
        exponent = argument(args, kwargs, 1, "exponent")
        if isinstance(exponent, (int, float)):
            if exponent >= 0 and exponent % 1 == 0:
                return None
            if root := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
                return root, args[:1], {k: v for k, v in kwargs.items() if k != "exponent"}
    elif "batch_norm" in name or name == "instance_norm":
        flag = "use_input_stats" if name == "instance_norm" else "training"
        if name.endswith("no_training") or argument(args, kwargs, 5, flag) is False:
            return None  # With running statistics it is linear.
    elif name == "custom_function_call":  # torch.func hides an autograd.Function's body.
        is_foreign = args[0].__module__.partition(".")[0] not in ("torch", "pypace")
        return (f"{args[0].__name__}.apply", args, kwargs) if is_foreign else None
    return name, args, kwargs
