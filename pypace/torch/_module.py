"""`PwPA`: a table as an `nn.Module`."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pypace._definition import Definition
from pypace._dtypes import CODES, arithmetic_dtype, round_to
from pypace._form import ARITHMETICS, OUTSIDE, REDUCTIONS, Modes
from pypace._operators.torch import _eager, evaluate_operands
from pypace._operators.torch._operands import Operands, describe_modes
from pypace._operators.torch._operator import is_watched
from pypace._operators.torch._sharded import whole
from pypace._sources import Arrays
from pypace._table import Table

# A state_dict holds only tensors, so the modes go as integers: these codes, then the two floats.
_CODE_BOOKS: tuple[dict[Any, int], ...] = (CODES, OUTSIDE, REDUCTIONS, ARITHMETICS)


def _encode(dtype: str, modes: Modes) -> torch.Tensor:
    codes = [book[name] for book, name in zip(_CODE_BOOKS, (dtype, *modes), strict=False)]
    return torch.tensor([*codes, *struct.unpack("2q", struct.pack("2d", *modes[3:]))])


def _decode(encoded: torch.Tensor) -> tuple[str, Modes]:
    *codes, eps, eps_const = encoded.tolist()
    dtype, *names = (
        {code: name for name, code in book.items()}[code]
        for book, code in zip(_CODE_BOOKS, codes, strict=True)
    )
    return dtype, Modes._make([*names, *struct.unpack("2d", struct.pack("2q", eps, eps_const))])


def _unversioned(tensor: Any) -> Any:
    """DDP rewrites buffers before each call, which autograd would hold against an earlier call."""
    return tensor.data if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor


class PwPA(torch.nn.Module):
    """A table as a module, such as an activation function.

    It holds a copy of the table's numbers and reads them afresh on every call. `.half()` and
    `.bfloat16()` leave them as they are, since rounding would spoil the function; x may have any
    dtype. The partition points are never trained.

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

    def __init__(self, table: Table, trainable: bool = False) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(
                f"table is a {type(table).__name__}; expected a Table, such as pypace.fit('gelu')"
            )
        self.trainable = bool(trainable)
        self._set_modes(table.dtype, table.definition.form.modes)
        coeffs = torch.tensor(table.local_coeffs, dtype=self._storage_dtype)
        if trainable:
            self.coeffs = torch.nn.Parameter(coeffs)
        else:
            self.register_buffer("coeffs", coeffs)
        points = torch.tensor(table.partition_points, dtype=torch.float64)
        self.register_buffer("partition_points", points)
        self.register_buffer("origins", torch.tensor(table.origins, dtype=self._storage_dtype))
        self.register_buffer("modes", _encode(self._dtype, self._modes))

    def _set_modes(self, dtype: str, modes: Modes) -> None:
        self._dtype, self._modes, self._settings = dtype, modes, describe_modes(modes)
        self._is_hardware = modes.arithmetic == "pace"
        # 16-bit coefficients give the same bits from float32, where small updates are not lost.
        self._storage_dtype = getattr(torch, arithmetic_dtype(dtype))

    def forward(self, x: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        """The table at each element of x, times `gate` if that is given."""
        coeffs, origins = self.coeffs, self.origins
        if self._is_hardware:
            coeffs = coeffs.to(getattr(torch, self._dtype))
        elif origins.dtype != coeffs.dtype:  # functional_call or FSDP has replaced one of them
            origins = origins.double() if coeffs.dtype == torch.float64 else origins.float()
        points, shifts = self.partition_points, None if self._is_hardware else origins
        if not is_watched():
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                coeffs, points, shifts = map(_unversioned, (coeffs, points, shifts))
            y = _eager.evaluate(Arrays(coeffs, points, True, shifts, self._modes), x, gate)
            if y is not None:
                return y  # type: ignore[no-any-return]
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}; expected a tensor")
        operands = Operands(coeffs, points, shifts, self._settings)
        return evaluate_operands(x, gate, operands)  # type: ignore[no-any-return]

    def to_table(self) -> Table:
        """The function as it is now, such as after training.

        >>> PwPA(Table([[2.0, 1.0]], [0, 1]), trainable=True).to_table().local_coeffs
        array([[2., 1.]])
        """
        coeffs, points, origins = (
            np.array(whole(tensor).detach().cpu().double().numpy())
            for tensor in (self.coeffs, self.partition_points, self.origins)
        )
        dtype = self._dtype
        if not self._is_hardware and not np.array_equal(round_to(coeffs, dtype), coeffs):
            dtype = "float64" if self.coeffs.dtype == torch.float64 else "float32"
        definition = Definition(round_to(coeffs, dtype), points, origins, dtype, *self._modes)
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

        return super()._apply(without_rounding, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes on the saved table's modes and precision too, so that it is the same function."""
        modes, coeffs = state.get(prefix + "modes"), state.get(prefix + "coeffs")
        fits = all(
            isinstance(saved, torch.Tensor) and saved.shape == own.shape and not saved.is_meta
            for saved, own in ((modes, self.modes), (coeffs, self.coeffs))
        )
        if fits:
            self._set_modes(*_decode(whole(modes)))
            if self._storage_dtype == torch.float64:
                self.double()
        super()._load_from_state_dict(state, prefix, *args)
