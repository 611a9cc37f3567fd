"""`PwPA`: a table as an `nn.Module`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from pypace._arrays.torch import dtype_name
from pypace._frameworks.columns import evaluate_columns, flat_columns
from pypace._frameworks.torch import elementwise
from pypace._frameworks.torch._private import have_memory, is_watched, unwatched, unwrapped
from pypace._frameworks.torch.route import run
from pypace._frameworks.torch.sharded import replicated_like, whole
from pypace._ops import DEFAULTS, EVALUATE
from pypace._runtime.sources import Arrays
from pypace._spec.definition import Definition, is_exact_in
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import arithmetic_dtype
from pypace._spec.shapes import TABLE_ARRAYS
from pypace._table import Table
from pypace.torch import _state
from pypace.torch._frozen import FrozenPlans


def _settings_of(description: Description) -> str:
    """The operator's settings. They are equal for modules that treat equal numbers alike."""
    dtype = description.dtype if description.modes.arithmetic.is_hardware else Description().dtype
    return Description(dtype=dtype, modes=description.modes).to_text()


def _least_dtype(description: Description) -> Any:
    """What the coefficients need. The hardware rounds them to its format in any case."""
    return getattr(torch, description.modes.arithmetic.step_dtype(description.dtype))


def _fx_call(module: PwPA, *arguments: Any) -> torch.Tensor:
    """A node of an FX graph, which has the module's hooks and overrides as nodes of their own."""
    return PwPA.forward(module, *arguments)


def _unversioned(tensor: Any) -> Any:
    """DDP rewrites buffers before each call, which autograd would hold against an earlier call."""
    return tensor.data if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor


class PwPA(torch.nn.Module):
    """A table as a module, such as an activation function.

    It holds a copy of the table's numbers. `.half()` and `.bfloat16()` leave them as they are,
    since rounding would spoil the function; x may have any dtype. If something else rounds them,
    such as FSDP's mixed precision, a call raises `ValueError`. The partition points are never
    trained.

    Args:
        table: A `pypace.Table`.
        trainable: Whether `coeffs`, the coefficients as one flat tensor, is a parameter
            rather than a buffer.

    >>> relu = PwPA(Table([[0, 0], [1, 0]], [-9, 0, 9]))
    >>> relu(torch.tensor([-2.0, 3.0]))
    tensor([0., 3.])
    """

    coeffs: torch.Tensor
    partition_points: torch.Tensor
    origins: torch.Tensor
    modes: torch.Tensor
    _initial: Definition | None = None
    _terms: int = -1
    _value_shape: tuple[int, ...] = ()
    _points_dtype = torch.float64
    """The narrower of float32 and float64 that holds the points exactly."""

    def __init__(self, table: Table, trainable: bool = False) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(
                f"table is a {type(table).__name__}; expected a Table, such as pypace.fit('gelu')"
            )
        self.trainable = bool(trainable)
        self._initial, self._frozen = table.definition, FrozenPlans()
        self._terms, self._value_shape = table.degree + 1, table.value_shape
        self._adopt(table.definition.description, table.partition_points)
        for name, tensor in _state.tensors_of(table.definition, self._storage_dtype).items():
            if trainable and name == "coeffs":
                self.coeffs = torch.nn.Parameter(tensor)
            else:
                self.register_buffer(name, tensor)
        self._mark_as_checked(self.modes)

    def _adopt(self, description: Description, points: Any = None) -> None:
        """Takes on a table's modes, as plain values that torch.compile and pickles can hold."""
        self._dtype, self._settings = description.dtype, _settings_of(description)
        self._is_hardware = description.modes.arithmetic.is_hardware
        self._is_extended = description.modes.outside == "extend"
        self._least_dtype = _least_dtype(description)
        # 16-bit coefficients give the same bits from float32, where small updates are not lost.
        self._storage_dtype = getattr(torch, arithmetic_dtype(description.dtype))
        if points is not None:
            finite = points[abs(points.astype(float)) < _state.FAR / 2]
            is_narrow = is_exact_in(finite, "float32")
            self._points_dtype = torch.float32 if is_narrow else torch.float64

    @property
    def _description(self) -> Description:
        return from_text(self._settings)._replace(dtype=self._dtype)

    def _mark_as_checked(self, modes: Any) -> None:
        """Marks a tensor as holding this module's modes, so that calls need not read it."""
        modes.pace_settings = self._settings

    def _is_checked(self, modes: Any) -> bool:
        return getattr(modes, "pace_settings", None) == self._settings

    def forward(
        self, x: torch.Tensor, gate: torch.Tensor | None = None, axis: int | None = None
    ) -> torch.Tensor:
        """The table at each element of x. `gate` and `axis` are as for a `Table`."""
        if isinstance(x, Proxy) or isinstance(gate, Proxy):
            return self._trace(x, gate, axis, x if isinstance(x, Proxy) else gate)
        numbers = coeffs, points, origins = self.coeffs, self.partition_points, self.origins
        if isinstance(coeffs, Proxy):
            return self._trace(x, gate, axis, coeffs)
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}; expected a tensor")
        if not (is_dynamo_compiling() or self._is_checked(self.modes)):
            self._refuse_other_modes(self.modes)
        # FSDP, DDP and functional_call replace tensors without `_apply` or `load_state_dict`.
        watched, has_columns = is_watched(), bool(self._value_shape) or axis is not None
        if not self._is_in_storage_dtypes(coeffs, points, origins):
            self._refuse_rounded(*numbers)
            origins = origins.to(coeffs.dtype)
        elif not (watched or has_columns) and (
            plans := self._frozen.find(x, numbers, self._settings)
        ):
            return run(EVALUATE, (plans,), (x, gate), DEFAULTS)  # type: ignore[no-any-return]
        operands = self._operands(coeffs, points, origins, x.dtype == torch.float64)
        if not watched and torch.distributed.is_available() and torch.distributed.is_initialized():
            operands = tuple(map(_unversioned, operands))
        if has_columns:
            source = Arrays(
                (flat_columns(self._shaped(operands[0]))[0], *operands[1:]), self._settings
            )
            return evaluate_columns(source, self._value_shape, x, axis, gate, None, None)  # type: ignore[no-any-return]
        return run(EVALUATE, (Arrays(operands, self._settings),), (x, gate), DEFAULTS)  # type: ignore[no-any-return]

    def _shaped(self, coeffs: torch.Tensor) -> torch.Tensor:
        """The flat coefficients as (P, D+1, *V)."""
        return coeffs.reshape(len(self.origins), self._terms, *self._value_shape)

    def _is_in_storage_dtypes(self, coeffs: Any, points: Any, origins: Any) -> bool:
        wide = self._storage_dtype, torch.float64
        return bool(origins.dtype == coeffs.dtype in wide and points.dtype == torch.float64)

    def _operands(self, coeffs: Any, points: Any, origins: Any, is_wide_x: bool) -> tuple[Any, ...]:
        """The numbers as libpace takes them."""
        if self._is_hardware:
            return coeffs.to(self._least_dtype), points.to(self._least_dtype), None
        if is_wide_x and not self._is_extended:  # Only such an x can lie beyond a far point.
            points = _state.with_infinities(points)
        return coeffs, points, origins

    def _trace(self, x: Any, gate: Any, axis: Any, proxy: Any) -> Any:
        """Under `torch.fx.symbolic_trace`. The module stays whole, unless it is the root."""
        if proxy.tracer.root is self:
            if self._value_shape:
                raise TypeError(
                    "torch.fx cannot trace into a PwPA with columns: wrap it in a module"
                )
            operands = self._operands(self.coeffs, self.partition_points, self.origins, True)
            return elementwise.evaluate.overload(x, gate, *operands, self._settings, 0)
        return proxy.tracer.create_proxy("call_function", _fx_call, (self, x, gate, axis), {})

    def _refuse_rounded(self, *numbers: torch.Tensor) -> None:
        needs = self._least_dtype, self._points_dtype, self._least_dtype
        for name, tensor, needed in zip(TABLE_ARRAYS, numbers, needs, strict=True):
            if fault := _state.rounding_fault(f"this PwPA's {name}", tensor, needed):
                raise ValueError(
                    f"{fault}. Under FSDP, wrap the PwPA on its own first, without mixed precision"
                )

    def _refuse_other_modes(self, modes: torch.Tensor) -> None:
        """Checks a tensor that has been put in place of `modes`. It is read once, if it can be."""
        modes, axis = unwrapped(modes)
        if self._is_checked(modes) or not have_memory([modes]):
            return
        if modes.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        with unwatched():
            rows = modes.movedim(axis, -1).reshape(-1, modes.shape[axis]).cpu()
            others = {_settings_of(_state.decode_modes(row)) for row in rows} - {self._settings}
        if others:
            raise ValueError(
                f"this PwPA has {self._settings or 'the default modes'}, but was given a state "
                f"with {min(others) or 'the default modes'}: only load_state_dict can change them"
            )
        self._mark_as_checked(modes)

    def to_table(self) -> Table:
        """The function as it is now, such as after training.

        >>> PwPA(Table([[2.0, 1.0]], [0, 1]), trainable=True).to_table().local_coeffs
        array([[2., 1.]])
        """
        numbers = [getattr(self, name) for name in TABLE_ARRAYS]
        self._refuse_rounded(*numbers)
        description = self._description
        if not (self._is_hardware or is_exact_in(_state.to_numpy(numbers[0]), self._dtype)):
            description = description._replace(dtype=arithmetic_dtype(dtype_name(numbers[0].dtype)))
        numbers[0] = self._shaped(whole(numbers[0]))
        return Table.from_definition(_state.definition_of(numbers, description))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Goes back to the table that the module was made from."""
        if self._initial is not None:
            self._adopt(self._initial.description, self._initial.points)
            with torch.device(self.origins.device):
                initial = _state.tensors_of(self._initial, self.origins.dtype)
            for name, values in initial.items():
                tensor = getattr(self, name)
                tensor.copy_(replicated_like(values, tensor))
            self._mark_as_checked(self.modes)

    def extra_repr(self) -> str:
        pieces, terms = self._shaped(torch.empty(self.coeffs.shape, device="meta")).shape[:2]
        return f"pieces={pieces}, degree={terms - 1}, trainable={self.trainable}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        modes = state.pop("_modes", None)  # Only version 0.2.0 pickled them.
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._frozen = FrozenPlans()
        if modes is not None:
            self._adopt(Description(dtype=self._dtype, modes=modes))
            self.modes = _state.encode_modes(self._description).to(self.modes.device)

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

        was_checked, was_meta = self._is_checked(self.modes), self.modes.is_meta
        super()._apply(without_rounding, recurse)  # type: ignore[no-untyped-call]
        if was_meta and not self.modes.is_meta:
            self.reset_parameters()
        elif was_checked:
            self._mark_as_checked(self.modes)
        self._plan_now()
        return self

    def _plan_now(self) -> None:
        """Reads new tensors at once, so that the next call need not wait for a GPU to do it."""
        self._frozen, numbers = FrozenPlans(), [getattr(self, name) for name in TABLE_ARRAYS]
        if self._is_in_storage_dtypes(*numbers) and not (self._value_shape or is_watched()):
            with contextlib.suppress(ValueError):  # `to_empty` leaves arbitrary numbers.
                self._frozen.find(self.origins, numbers, self._settings)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes on the saved table's modes and precision too, so that it is the same function."""
        saved = {
            name: tensor
            for name in (*TABLE_ARRAYS, "modes")
            if isinstance(tensor := state.get(prefix + name), torch.Tensor) and not tensor.is_meta
        }
        errors, modes = args[-1], saved.pop("modes", None)
        # With other sizes, PyTorch's own check says so, and nothing may have been changed.
        if all(tensor.numel() == getattr(self, name).numel() for name, tensor in saved.items()):
            try:
                description = (
                    self._description if modes is None else _state.decode_modes(whole(modes))
                )
                for name, tensor in saved.items():
                    if fault := _state.rounding_fault(name, tensor, _least_dtype(description)):
                        raise ValueError(fault)
            except ValueError as error:
                errors.append(f"{prefix}{error}")
                return
            points = saved.get("partition_points")
            self._adopt(description, None if points is None else _state.to_numpy(points))
            if self._storage_dtype == torch.float64:
                self.double()
            if points is not None:
                state[prefix + "partition_points"] = points.double().clamp(-_state.FAR, _state.FAR)
            if "coeffs" in saved and saved["coeffs"].shape != self.coeffs.shape:
                state[prefix + "coeffs"] = saved["coeffs"].reshape(self.coeffs.shape)
        if modes is not None:
            state[prefix + "modes"] = _state.encode_modes(self._description).to(modes.device)
        super()._load_from_state_dict(state, prefix, *args)
        self._mark_as_checked(self.modes)
        self._plan_now()
