"""Every private name of PyTorch that pypace uses.

A name that a later PyTorch lacks gets a fallback that is slower but right. Where there is none, it
gets a stand-in that raises an error, so that only the feature that needs it stops.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

if torch.__version__ < "2.4":
    raise ImportError(f"pypace needs PyTorch 2.4 or later, but this is {torch.__version__}")

import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from pypace._runtime.compilers import not_traced

IS_2_4 = torch.__version__ < "2.5"
IS_BEFORE_2_11 = torch.__version__ < "2.11"
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _find(name: str, fallback: Any = None, *, feature: str = "") -> Any:
    """What `name` stands for, given as "module:attribute"."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{feature} needs {name.replace(':', '.')}, which PyTorch {torch.__version__} lacks: "
            "upgrade pypace"
        )

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback or refuse


# ---- Whether anything has to see a call. In doubt it goes to the dispatcher, where all can.

dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", lambda: True)
function_modes = _find("torch:_C._is_torch_function_mode_enabled", lambda: True)
is_transforming = _find("torch:_C._are_functorch_transforms_active", lambda: True)
is_jit_tracing = _find("torch:_C._is_tracing", _find("torch:jit.is_tracing", lambda: False))
_has_storage = _find("torch:_C._has_storage", lambda tensor: False)
is_zero_tensor = _find(
    "torch:Tensor._is_zerotensor",
    lambda tensor: (
        tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    ),
)
"""Autograd's zeros have no memory."""


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_watched() -> bool:
    """Whether a tracer, mode or transform has to see a call."""
    return (
        is_dynamo_compiling()
        or dispatch_modes()
        or function_modes()
        or is_transforming()
        or is_jit_tracing()
        or getattr(forward_ad, "_current_level", 0) >= 0  # It is quicker than calling a helper.
    )


def have_memory(values: Sequence[Any]) -> bool:
    """Whether libpace can read every tensor among `values` as it is."""
    for value in values:
        if type(value) in PLAIN_TYPES:
            if not ((value.is_cuda or value.is_cpu) and _has_storage(value)) or is_zero_tensor(
                value
            ):
                return False
        elif value is not None and isinstance(value, torch.Tensor):
            return False
    return True


# ---- Quicker forms of public calls.

current_stream = _find(
    "torch:_C._cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)
current_device = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
empty_on_current_gpu = _find(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


def quick_apply(function: Any) -> Any:
    """A `Function`'s `apply`, without the Python that only torch.func needs."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_lazy_clone = _find("torch:_lazy_clone", feature="watching a tensor")
_is_copy_on_write = _find("torch:_C._is_cow_tensor", lambda tensor: False)
_address = _find("torch:_C._data_address", lambda tensor: object())


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Makes its memory copy-on-write. With the clone gone at once, nothing is ever copied.

    A version counter would miss a write through `.data`.
    """
    with contextlib.suppress(RuntimeError):  # Memory that is shared cannot be watched.
        _lazy_clone(tensor)


def unwritten_address(tensor: torch.Tensor) -> object:
    """Its address if it is watched and nothing may have written to it, else a new object."""
    return _address(tensor) if _is_copy_on_write(tensor) else object()


# ---- What an operator's autograd kernel needs.

below_autograd = _find("torch:_C._AutoDispatchBelowAutograd", feature="a traced call")
is_forward_mode_enabled = _find("torch:_C._is_fwd_grad_enabled", feature="torch.func")
set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", feature="forward mode")
one_level = _find(
    "torch._functorch.utils:enable_single_level_autograd_function", feature="torch.func"
)
OneLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
"""A `Function` that is recorded at the innermost level of torch.func alone, within `one_level`."""

_is_key_excluded = _find("torch:_C._dispatch_tls_is_dispatch_key_excluded", lambda key: False)
_AUTOGRAD_KEY = _find("torch:_C.DispatchKey.AutogradFunctionality", object())


def has_tangent(tensor: torch.Tensor) -> bool:
    """Inside an operator's kernel the tangent has been dealt with, and cannot be asked for."""
    if not in_forward_mode() or _is_key_excluded(_AUTOGRAD_KEY):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


# ---- Getting at real tensors under a tracer or transform.

without_function_modes = _find("torch:_C.DisableTorchFunction", feature="a traced Table")
_without_dispatch_modes = _find("torch:_C._DisableTorchDispatch", feature="a traced Table")
_force_keys = _find("torch:_C._ForceDispatchKeyGuard", feature="a traced Table")
_key_set = _find("torch:_C.DispatchKeySet", feature="a traced Table")
_keys = _find("torch:_C.DispatchKey", feature="a traced Table")
_dispatch_mode = _find("torch:_C._get_dispatch_mode", lambda key: None)
_FAKE_MODE = _find("torch:_C._TorchDispatchModeKey.FAKE")
_is_wrapped = _find("torch:_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)
_batch_dim = _find("torch:_C._functorch.maybe_get_bdim", feature="vmap of a PwPA's state")
_unwrap = _find("torch:_C._functorch.get_unwrapped", feature="vmap of a PwPA's state")


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Tensors made here are real and ordinary, whatever traces or transforms the caller."""
    nothing = _key_set(_keys.Undefined)
    with (
        torch.inference_mode(False),
        without_function_modes(),
        _force_keys(nothing | _key_set(_keys.BackendSelect), nothing),
        _without_dispatch_modes(),
    ):
        yield


def fake_mode_of(x: torch.Tensor) -> Any:
    """The mode of fake tensors that is active or that x belongs to, or None."""
    return _dispatch_mode(_FAKE_MODE) or getattr(x, "fake_mode", None)


def unwrapped(vector: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor under torch.func's wrappers, and the vector's axis among those of `vmap`."""
    axis = 0
    while _is_wrapped(vector):
        axis += 0 <= _batch_dim(vector) <= axis
        vector = _unwrap(vector)
    return vector, axis


def inductor() -> SimpleNamespace | None:
    """What it takes to give an operator a loop body of its own. None if a name has gone."""
    missing = object()
    names = ["lowering:register_lowering", "lowering:fallback_handler", "ir:Pointwise", "ir:sympy"]
    names += "virtualized:ops", "virtualized:V"
    found = {name.split(":")[1]: _find(f"torch._inductor.{name}", missing) for name in names}
    return None if any(value is missing for value in found.values()) else SimpleNamespace(**found)


def _register_vmap_in_2_4(operator: Any, rule: Any, lib: Any) -> None:
    def kernel(*arguments: Any) -> Any:
        functorch: Any = torch._C._functorch
        level = functorch.current_level()
        pairs = [
            functorch._unwrap_batched(a, level) if torch.is_tensor(a) else (a, None)
            for a in arguments
        ]
        values, dims = zip(*pairs, strict=True)
        sizes = [value.shape[dim] for value, dim in pairs if dim is not None]
        with torch._C._ExcludeDispatchKeyGuard(_key_set(_keys.FuncTorchBatched)):
            if not sizes:
                return operator(*arguments)
            results, axes = rule(SimpleNamespace(batch_size=sizes[0]), dims, *values)
        if not isinstance(results, tuple):
            return functorch._add_batch_dim(results, axes, level)
        found = zip(results, axes, strict=True)
        return tuple(r if at is None else functorch._add_batch_dim(r, at, level) for r, at in found)

    lib.impl(operator, kernel, "FuncTorchBatched")


register_vmap = getattr(torch.library, "register_vmap", _register_vmap_in_2_4)


def dtensor_api() -> Any:
    if IS_2_4:
        import torch.distributed._tensor as private

        return private
    import torch.distributed.tensor as public

    return public


# ---- What the model tools need.

_MODELS = "putting a model on tables"
_mode_count = _find("torch:_C._len_torch_function_stack", feature=_MODELS)
_mode_at = _find("torch:_C._get_function_stack_at", feature=_MODELS)
_pop_mode = _find("torch:_C._pop_torch_function_stack", feature=_MODELS)
push_function_mode = _find("torch:_C._push_on_torch_function_stack", feature=_MODELS)
backward_pass_id = _find("torch:_C._current_graph_task_id", feature="approximate")
_HIGHER_ORDER = _find("torch:_ops.HigherOrderOperator", type("Gone", (), {}))
_OPERATORS = (
    _find("torch:_ops.OpOverload", _HIGHER_ORDER),
    _find("torch:_ops.OpOverloadPacket", _HIGHER_ORDER),
)
_SCRIPTS = tuple(
    _find(f"torch:jit.Script{name}", type("Gone", (), {})) for name in ("Function", "Module")
)
_has_kernel = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", feature="autocast on tables")
_choose_attention = _find("torch:_fused_sdp_choice")

_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_MODULE_FILE = inspect.getfile(torch.nn.Module)
_CONTRACT = "torch.distributed._composable.contract"
CHECKPOINTING_FILES = frozenset([_CHECKPOINT_FILE, _MODULE_FILE])
"""The files whose frames are worth giving to `checkpoints_in`."""


def innermost_function_mode(kind: type) -> Any:
    """The function mode of this class that will see the next call, or None."""
    index = _mode_count()
    while index:
        index -= 1
        if type(mode := _mode_at(index)) is kind:
            return mode
    return None


def pop_if_innermost(mode: Any) -> bool:
    """Takes a function mode off the stack, unless another is above it."""
    if _mode_at(_mode_count() - 1) is not mode:
        return False
    _pop_mode()
    return True


def break_graph(reason: str) -> None:
    """Ends the graph that `torch.compile` is making. With `fullgraph`, its error has the reason."""
    if _graph_breaks_have_reasons():
        torch._dynamo.graph_break(msg=reason)
    else:
        torch._dynamo.graph_break()


@not_traced
def _graph_breaks_have_reasons() -> bool:
    return "msg" in inspect.signature(torch._dynamo.graph_break).parameters


def off_the_fast_path(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a Transformer layer without its fused kernel, which only eager modes turn off.

    `torch.compile` cannot follow `set_fastpath_enabled`, but it can follow this assignment.
    """
    switches: Any = torch.backends.mha
    was_enabled = switches.get_fastpath_enabled()
    switches._is_fastpath_enabled = False
    try:
        return method(*args, **kwargs)
    finally:
        switches._is_fastpath_enabled = was_enabled


@not_traced
def show_factories_to_modes() -> None:
    """Has `torch.compile` show `arange` and its like to function modes, as 2.11 does not."""
    shown = _find("torch._dynamo.variables.torch:get_overridable_functions", set)
    shown().update([torch.arange, torch.linspace, torch.logspace, torch.tensor])


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return type(module).__module__.startswith("torch._dynamo")


def runs_compiled_graph(frame: FrameType) -> bool:
    """Whether the frame is the one through which compiled code calls its graph."""
    caller = frame.f_back
    if frame.f_code.co_name != "_fn" or caller is None:
        return False
    # Functions that are kept from the compiler are called through the same wrapper.
    names = [name for name in caller.f_code.co_names if name.startswith("__compiled_fn")]
    graphs = [getattr(caller.f_globals.get(name), "__wrapped__", None) for name in names]
    return any(graph is frame.f_locals.get("fn") for graph in graphs)


def operator_namespace(function: Any) -> str | None:
    """The namespace of an operator in `torch.ops`, such as "aten" or "higher_order"; else None."""
    if isinstance(function, _HIGHER_ORDER):
        return "higher_order"
    is_operator = isinstance(function, _OPERATORS)
    return str(function).partition(".")[0] if is_operator else None


def is_script(value: Any) -> bool:
    """Whether it is a TorchScript module or function. Newer PyTorch has neither."""
    return isinstance(value, _SCRIPTS)


@not_traced
def gpu_autocast_widens(operator: str) -> bool:
    """Whether autocast runs this ATen operator in float32. The list grows with each release."""
    return bool(_has_kernel(f"aten::{operator}", "AutocastCUDA"))


def attention_layout(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, _: Any, gqa: bool
) -> tuple[int, ...]:
    """The dimensions of `scaled_dot_product_attention`'s 4-d result in memory, outermost first."""
    kernel = SDPBackend.MATH.value
    # No kernel that is enabled may do, or PyTorch may no longer tell. A contiguous result serves.
    with contextlib.suppress(RuntimeError, TypeError):
        if have_memory([query, key, value, mask]) and not is_transforming():
            options: dict[str, Any] = {"enable_gqa": True} if gqa else {}
            kernel = _choose_attention(query, key, value, mask, dropout, causal, **options)
    if kernel == SDPBackend.MATH.value:
        return 0, 1, 2, 3
    if kernel == SDPBackend.EFFICIENT_ATTENTION.value or (query.is_cpu and IS_2_4):
        return 0, 2, 1, 3
    return (*sorted(range(3), key=query.stride, reverse=True), 3)


def checkpoints_in(frame: FrameType) -> Iterator[Any]:
    """The non-reentrant checkpoints that a frame holds open. Each has a `recompute_fn` to replace.

    Raises:
        RuntimeError: This PyTorch keeps them elsewhere.
    """
    file = frame.f_code.co_filename
    if file == _CHECKPOINT_FILE:
        if not _can_find_checkpoints():
            raise RuntimeError(
                f"pypace cannot follow torch.utils.checkpoint in PyTorch {torch.__version__}, so "
                "the gradients would be wrong: turn checkpointing off, or upgrade pypace"
            )
        yield from _checkpoints_among(frame.f_locals)
    elif file == _MODULE_FILE and (contract := sys.modules.get(_CONTRACT)):
        # The composable checkpoint works through hooks, so it has no frame of its own.
        module = frame.f_locals.get("self")
        for state in getattr(module, "__dict__", {}).get(contract.STATE_KEY, {}).values():
            yield from _checkpoints_among(vars(state))


def _checkpoints_among(variables: Any) -> Iterator[Any]:
    for value in variables.values():
        if inspect.isgenerator(value) and value.gi_frame is not None:
            yield from (v for v in value.gi_frame.f_locals.values() if _is_checkpoint(v))


def _is_checkpoint(value: Any) -> bool:
    return "recompute_fn" in getattr(value, "__dict__", ())


@functools.cache
def _can_find_checkpoints() -> bool:
    found: list[Any] = []

    def look() -> None:
        frame = sys._getframe().f_back
        while frame is not None and frame.f_code is not _can_find_checkpoints.__wrapped__.__code__:
            found.extend(_checkpoints_among(frame.f_locals))
            frame = frame.f_back

    with torch.no_grad():  # Else it would save a tensor in the checkpoint that it runs in.
        torch.utils.checkpoint.checkpoint(look, use_reentrant=False, preserve_rng_state=False)
    return bool(found)
