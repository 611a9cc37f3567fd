"""`PwPA`: a table as an `nn.Module`."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch import eager, elementwise, evaluate_operands
from pypace._frameworks.torch.operands import Operands, describe_modes, unwatched
from pypace._frameworks.torch.operator import have_memory, is_watched
from pypace._frameworks.torch.sharded import whole
from pypace._runtime.sources import Arrays
from pypace._spec.arithmetics import ARITHMETICS
from pypace._spec.definition import Definition, is_exact_in
from pypace._spec.dtypes import CODES, arithmetic_dtype, round_to
from pypace._spec.modes import OUTSIDE, REDUCTIONS, Modes
from pypace._table import Table

# A state_dict holds only tensors, so the modes go as integers: these codes, then the two floats.
_CODE_BOOKS: tuple[dict[Any, int], ...] = (
    CODES,
    *({v: k for k, v in enumerate(book)} for book in (OUTSIDE, REDUCTIONS, ARITHMETICS.values())),
)
_NUMBERS = ("coeffs", "partition_points", "origins")
_functorch: Any = torch._C._functorch


def _encode(dtype: str, modes: Modes) -> torch.Tensor:
    codes = [book[name] for book, name in zip(_CODE_BOOKS, (dtype, *modes), strict=False)]
    return torch.tensor([*codes, *struct.unpack("2q", struct.pack("2d", *modes[3:5]))])


def _decode(encoded: torch.Tensor) -> tuple[str, Modes]:
    *codes, eps, eps_const = encoded.tolist()
    dtype, *names = (
        {code: name for name, code in book.items()}[code]
        for book, code in zip(_CODE_BOOKS, codes, strict=True)
    )
    return dtype, Modes(*names, *struct.unpack("2d", struct.pack("2q", eps, eps_const)))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return np.array(whole(tensor).detach().cpu().double().numpy())


def _describe(dtype: str, modes: Modes) -> str:
    """The operators' settings. They are equal for modules that treat equal numbers alike."""
    return describe_modes(modes) + (f" dtype={dtype}" if modes.arithmetic.is_hardware else "")


def _least_dtype(dtype: str, modes: Modes) -> Any:
    """What the coefficients need. The hardware rounds them to its format in any case."""
    return getattr(torch, dtype if modes.arithmetic.is_hardware else arithmetic_dtype(dtype))


def _rounding(name: str, tensor: torch.Tensor, needed: torch.dtype) -> str | None:
    """What is wrong with a tensor that has been cast to a dtype too narrow for it."""
    if tensor.dtype == needed or tensor.dtype.itemsize > needed.itemsize:
        return None
    return (
        f"{name} has been cast to {dtype_name(tensor.dtype)}, which rounds the table; expected "
        f"{dtype_name(needed)} or wider"
    )


def _fx_call(module: PwPA, x: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
    """A node of an FX graph, which has the module's hooks and overrides as nodes of their own."""
    return PwPA.forward(module, x, gate)


def _unversioned(tensor: Any) -> Any:
    """DDP rewrites buffers before each call, which autograd would hold against an earlier call."""
    return tensor.data if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor


class PwPA(torch.nn.Module):
    """A table as a module, such as an activation function.

    It holds a copy of the table's numbers and reads them afresh on every call. `.half()` and
    `.bfloat16()` leave them as they are, since rounding would spoil the function; x may have any
    dtype. If something else rounds them, such as FSDP's mixed precision, a call raises
    `ValueError`. The partition points are never trained.

    Args:
        table: A `pypace.Table`.
        trainable: Whether `coeffs`, of shape (P, D+1), is a parameter rather than a buffer.

    >>> relu = PwPA(Table([[0, 0], [1, 0]], [-9, 0, 9]))
    >>> relu(torch.tensor([-2.0, 3.0]))
    tensor([0., 3.])
    """

    coeffs: torch.Tensor
    partition_points: torch.Tensor
    origins: torch.Tensor
    modes: torch.Tensor
    _points_dtype = torch.float64
    """The narrower of float32 and float64 that holds the points exactly."""

    def __init__(self, table: Table, trainable: bool = False) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(
                f"table is a {type(table).__name__}; expected a Table, such as pypace.fit('gelu')"
            )
        self.trainable = bool(trainable)
        self._set_modes(table.dtype, table.definition.description.modes)
        coeffs = torch.tensor(table.local_coeffs, dtype=self._storage_dtype)
        if trainable:
            self.coeffs = torch.nn.Parameter(coeffs)
        else:
            self.register_buffer("coeffs", coeffs)
        points = torch.tensor(table.partition_points, dtype=torch.float64)
        self.register_buffer("partition_points", points)
        self.register_buffer("origins", torch.tensor(table.origins, dtype=self._storage_dtype))
        self.register_buffer("modes", _encode(self._dtype, self._modes))
        self._note_points(table.partition_points)
        self._vouch_for(self.modes)

    def _set_modes(self, dtype: str, modes: Modes) -> None:
        self._dtype, self._modes, self._settings = dtype, modes, _describe(dtype, modes)
        self._is_hardware = modes.arithmetic.is_hardware
        # 16-bit coefficients give the same bits from float32, where small updates are not lost.
        self._storage_dtype = getattr(torch, arithmetic_dtype(dtype))

    def _note_points(self, points: np.ndarray[Any, Any]) -> None:
        self._points_dtype = torch.float32 if is_exact_in(points, "float32") else torch.float64

    def _vouch_for(self, modes: Any) -> None:
        """Marks a tensor as standing for this module's modes, so that calls need not read it."""
        modes.pace_settings = self._settings

    def _is_vouched_for(self, modes: Any) -> bool:
        return getattr(modes, "pace_settings", None) == self._settings

    def forward(self, x: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        """The table at each element of x, times `gate` if that is given."""
        if isinstance(x, Proxy) or isinstance(gate, Proxy):
            return self._trace(x, gate, x if isinstance(x, Proxy) else gate)
        coeffs, points, origins = self.coeffs, self.partition_points, self.origins
        if isinstance(coeffs, Proxy):
            return self._trace(x, gate, coeffs)
        # FSDP, DDP and functional_call replace tensors without `_apply` or `load_state_dict`.
        wide = self._storage_dtype, torch.float64
        if not (origins.dtype == coeffs.dtype in wide and points.dtype == torch.float64):
            self._refuse_rounded(coeffs, points, origins)
            origins = origins.to(coeffs.dtype)
        if not (is_dynamo_compiling() or self._is_vouched_for(self._buffers["modes"])):
            self._refuse_other_modes(self.modes)
        coeffs, shifts = self._for_arithmetic(coeffs, origins)
        if not is_watched():
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                coeffs, points, shifts = map(_unversioned, (coeffs, points, shifts))
            y = eager.evaluate(Arrays(coeffs, points, True, shifts, self._modes), x, gate)
            if y is not None:
                return y  # type: ignore[no-any-return]
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}; expected a tensor")
        operands = Operands(coeffs, points, shifts, self._settings)
        return evaluate_operands(x, gate, operands)  # type: ignore[no-any-return]

    def _for_arithmetic(self, coeffs: Any, origins: Any) -> tuple[Any, Any]:
        if self._is_hardware:
            return coeffs.to(getattr(torch, self._dtype)), None
        return coeffs, origins

    def _trace(self, x: Any, gate: Any, proxy: Any) -> Any:
        """Under `torch.fx.symbolic_trace`. The module stays whole, unless it is the root."""
        if proxy.tracer.root is self:
            coeffs, shifts = self._for_arithmetic(self.coeffs, self.origins)
            table = coeffs, self.partition_points, shifts, self._settings
            return elementwise.evaluate.overload(x, gate, *table, 0)
        return proxy.tracer.create_proxy("call_function", _fx_call, (self, x, gate), {})

    def _refuse_rounded(self, *numbers: torch.Tensor) -> None:
        least = _least_dtype(self._dtype, self._modes)
        needs = least, self._points_dtype, least
        for name, tensor, needed in zip(_NUMBERS, numbers, needs, strict=True):
            if fault := _rounding(f"this PwPA's {name}", tensor, needed):
                raise ValueError(
                    f"{fault}. Under FSDP, wrap the PwPA on its own first, without mixed precision"
                )

    def _refuse_other_modes(self, modes: torch.Tensor) -> None:
        """For a tensor that has been put in place of `modes`. It is read once, if it can be."""
        axis = 0  # of the codes, among the dimensions that `vmap` hides
        while _functorch.is_functorch_wrapped_tensor(modes):
            axis += 0 <= _functorch.maybe_get_bdim(modes) <= axis
            modes = _functorch.get_unwrapped(modes)
        if self._is_vouched_for(modes) or not have_memory([modes]):
            return
        if modes.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        with unwatched():
            rows = modes.movedim(axis, -1).reshape(-1, modes.shape[axis]).cpu()
            others = {_describe(*_decode(row)) for row in rows}
        others.discard(_describe(self._dtype, self._modes))
        if others:
            raise ValueError(
                f"this PwPA has {self._settings or 'the default modes'}, but was given a state "
                f"with {min(others) or 'the default modes'}: only load_state_dict can change them"
            )
        self._vouch_for(modes)

    def to_table(self) -> Table:
        """The function as it is now, such as after training.

        >>> PwPA(Table([[2.0, 1.0]], [0, 1]), trainable=True).to_table().local_coeffs
        array([[2., 1.]])
        """
        numbers = [getattr(self, name) for name in _NUMBERS]
        self._refuse_rounded(*numbers)
        coeffs, points, origins = map(_to_numpy, numbers)
        dtype = self._dtype
        if not self._is_hardware and not np.array_equal(round_to(coeffs, dtype), coeffs):
            dtype = "float64" if self.coeffs.dtype == torch.float64 else "float32"
        definition = Definition(round_to(coeffs, dtype), points, origins, dtype, self._modes)
        return Table.from_definition(definition)

    def extra_repr(self) -> str:
        pieces, terms = self.coeffs.shape
        return f"pieces={pieces}, degree={terms - 1}, trainable={self.trainable}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Every move and cast goes through here. Only `.double()` may change a dtype."""

        def without_rounding(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype:
                return converted
            if tensor is self.partition_points or tensor is self.modes or self._is_hardware:
                return tensor.to(converted.device)
            widened = converted.dtype == torch.float64
            return tensor.to(converted.device, torch.float64 if widened else self._storage_dtype)

        vouched = self._is_vouched_for(self.modes)
        super()._apply(without_rounding, recurse)  # type: ignore[no-untyped-call]
        if vouched:
            self._vouch_for(self.modes)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Encodes the modes afresh: a moving average of the buffers truncates their codes."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars and self._is_vouched_for(self.modes) and have_memory([self.modes]):
            with unwatched():
                modes = _encode(self._dtype, self._modes)
                state[prefix + "modes"] = modes.to(self.modes.device, non_blocking=True)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes on the saved table's modes and precision too, so that it is the same function."""
        saved = {
            name: tensor
            for name in (*_NUMBERS, "modes")
            if isinstance(tensor := state.get(prefix + name), torch.Tensor) and not tensor.is_meta
        }
        if all(tensor.shape == getattr(self, name).shape for name, tensor in saved.items()):
            dtype, modes = self._dtype, self._modes
            if "modes" in saved:
                dtype, modes = _decode(whole(saved.pop("modes")))
            for name, tensor in saved.items():
                if fault := _rounding(prefix + name, tensor, _least_dtype(dtype, modes)):
                    errors: list[str] = args[-1]
                    errors.append(fault)
                    return
            self._set_modes(dtype, modes)
            if "partition_points" in saved:
                self._note_points(_to_numpy(saved["partition_points"]))
            if self._storage_dtype == torch.float64:
                self.double()
        super()._load_from_state_dict(state, prefix, *args)
        self._vouch_for(self.modes)
