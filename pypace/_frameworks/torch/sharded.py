"""DTensors: each rank works on its own shard, and the gradients of shared tensors are summed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace._frameworks.torch._private import dtensor_api
from pypace._frameworks.torch.operands import columns_of, type_of
from pypace._frameworks.torch.operator import Operator
from pypace._ops import Options
from pypace._ops.operation import VECTORS
from pypace._runtime.sources import Source, with_numbers


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, without importing them."""
    return isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor"


def run_on_shards(
    operator: Operator,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    options: Options,
) -> Any:
    """The result for an x that is a DTensor. `numbers` are the table's arrays as tensors."""
    operation, x = operator.operation, arrays[0]
    shards = Shards(x, options.axis + x.ndim if operation.has_axis else None)
    tables = with_numbers(tables, [shards.shared(tensor) for tensor in numbers])
    operation.check([type_of(array) for array in arrays], options, columns_of(tables[0]))
    local = [
        shards.shared(arrays[i]) if name in VECTORS else shards.local(arrays[i], name)
        for i, name in enumerate(operation.inputs)
    ]
    return shards.join(operator(tables, local, options))


class Shards:
    """x's layout, but with partial sums completed and the rows along `row_axis` whole."""

    def __init__(self, x: Any, row_axis: int | None = None) -> None:
        self.x = x
        self.placements = [
            dtensor_api().Replicate()
            # `is_shard` denies the strided shards that `flatten` makes.
            if placement.is_partial() or getattr(placement, "dim", "none") == row_axis
            else placement
            for placement in x.placements
        ]

    def local(self, tensor: Any, name: str) -> Any:
        """This rank's part of a tensor of x's shape."""
        if tensor is None:
            return None
        if not is_sharded(tensor):
            raise TypeError(f"x is a DTensor, so {name} must be one too")
        mesh = self.x.device_mesh
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}; expected x's, {mesh}")
        if list(tensor.placements) != self.placements:
            tensor = tensor.redistribute(mesh, self.placements)
        return tensor.to_local()

    def shared(self, tensor: Any) -> Any:
        """All of a tensor that every rank uses. A plain one is taken to be the same on each."""
        if tensor is None or not (is_sharded(tensor) or tensor.requires_grad):
            return tensor
        api, mesh = dtensor_api(), self.x.device_mesh
        everywhere = [api.Replicate() for _ in self.placements]
        # `from_local` would sum the gradient too, but that sum could not be differentiated.
        tensor = replicated_like(tensor, self.x).redistribute(mesh, everywhere)
        partial = [p if p.is_replicate() else api.Partial() for p in self.placements]
        return tensor.to_local(grad_placements=partial)

    def join(self, result: torch.Tensor) -> Any:
        """The DTensor of which this is the rank's part. Shards may be uneven."""
        x, strides, step = self.x, [0] * result.ndim, 1
        shape = torch.Size((*x.shape, *result.shape[x.ndim :]))  # Vector values add an axis.
        for dim in reversed(range(result.ndim) if result.is_contiguous() else result.dim_order()):
            strides[dim] = step
            step = step * shape[dim]
        return dtensor_api().DTensor.from_local(
            result,
            x.device_mesh,
            self.placements,
            run_check=False,
            shape=shape,
            stride=tuple(strides),
        )


def replicated_like(tensor: torch.Tensor, other: Any) -> Any:
    """A tensor that every rank has, as a DTensor on the mesh of `other` if that is one."""
    if not is_sharded(other) or is_sharded(tensor):
        return tensor
    everywhere = [dtensor_api().Replicate() for _ in other.placements]
    return dtensor_api().DTensor.from_local(tensor, other.device_mesh, everywhere, run_check=False)


def whole(tensor: Any) -> Any:
    """A table's tensor for an x that is not sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
