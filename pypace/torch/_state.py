"""A table as the tensors of a `state_dict`, in a form that averaging and initialising leave whole.

The coefficients are flat, since code that initialises every matrix would take them for weights.
Nothing is infinite or an integer, since a moving average would make that NaN or truncate it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch.sharded import whole
from pypace._released import description_of_codes
from pypace._spec.circuit import sum_places
from pypace._spec.definition import Definition
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import round_to

FAR = 1e300
"""What an infinite outer point is held as. It still rounds to infinity in float32."""

_MODES_LENGTH = 256  # It is fixed, so that one table's state fits another's module.


def with_infinities(points: torch.Tensor) -> torch.Tensor:
    return torch.where(points.abs() > FAR / 2, points * torch.inf, points)


def encode_modes(description: Description) -> torch.Tensor:
    """The dtype and modes as the codes of their text, which every float dtype holds exactly."""
    text = Description(dtype=description.dtype, modes=description.modes).to_text()
    return torch.tensor(list(text.ljust(_MODES_LENGTH).encode()), dtype=torch.float64)


def decode_modes(encoded: torch.Tensor) -> Description:
    values = encoded.tolist()
    if len(values) < _MODES_LENGTH:
        return description_of_codes(values)
    try:
        if not all(abs(value - round(value)) < 0.01 for value in values):
            raise ValueError("they are not whole numbers, as after averaging unlike tables")
        return from_text(bytes(map(round, values)).decode())
    except (ValueError, OverflowError) as error:
        raise ValueError(f"a PwPA's modes cannot be read: {error}") from None


def tensors_of(definition: Definition, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The state on the default device, with the coefficients and origins in this dtype."""
    origins = np.zeros(len(definition.coeffs)) if definition.origins is None else definition.origins
    return {
        "coeffs": torch.tensor(definition.coeffs.ravel(), dtype=dtype),
        "partition_points": torch.tensor(definition.points.astype(np.float64).clip(-FAR, FAR)),
        "origins": torch.tensor(origins, dtype=dtype),
        "modes": encode_modes(definition.description),
    }


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return np.array(whole(tensor).detach().cpu().double().numpy())


def definition_of(numbers: Any, description: Description) -> Definition:
    """The inverse of `tensors_of`. The coefficients are rounded to the description's dtype."""
    coeffs, points, origins = numbers
    dtype, points = description.dtype, to_numpy(with_infinities(whole(points).double()))
    if description.modes.arithmetic.is_hardware:  # Averaging may have moved them by a last place.
        points = round_to(points, dtype).astype(np.float64)
    coeffs, origins = round_to(to_numpy(coeffs), dtype), to_numpy(origins)
    if path := description.modes.fixed:  # Training and averaging move them off their grids.
        rows = coeffs.reshape(origins.size, -1)
        places = sum_places(path, rows.shape[1] - 1)
        coeffs = np.rint(rows / places) * places
        points = np.rint(points / path.x.place) * path.x.place
        origins = points[:-1]
    return Definition(coeffs, points, origins, dtype, description.modes)


def rounding_fault(name: str, tensor: torch.Tensor, needed: torch.dtype) -> str | None:
    """What is wrong with a tensor that has been cast to a dtype too narrow for it, or None."""
    if tensor.dtype == needed or tensor.dtype.itemsize > needed.itemsize:
        return None
    return (
        f"{name} has been cast to {dtype_name(tensor.dtype)}, which rounds the table; expected "
        f"{dtype_name(needed)} or wider"
    )
