"""DTensors: each rank works on its own shard, and the gradients of shared tensors are summed."""

from __future__ import annotations

from typing import Any

import torch


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, without importing them."""
    return isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor"


def _api() -> Any:
    if torch.__version__ < "2.5":
        import torch.distributed._tensor as private

        return private
    import torch.distributed.tensor as public

    return public


class Shards:
    """x's layout, but with partial sums completed and the rows along `row_axis` whole."""

    def __init__(self, x: Any, row_axis: int | None = None) -> None:
        self.x = x
        self.placements = [
            _api().Replicate()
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
        api, mesh = _api(), self.x.device_mesh
        everywhere = [api.Replicate() for _ in self.placements]
        if not is_sharded(tensor):
            tensor = api.DTensor.from_local(tensor, mesh, everywhere, run_check=False)
        # `from_local` would sum the gradient too, but that sum could not be differentiated.
        tensor = tensor.redistribute(mesh, everywhere)
        partial = [p if p.is_replicate() else api.Partial() for p in self.placements]
        return tensor.to_local(grad_placements=partial)

    def join(self, result: torch.Tensor) -> Any:
        """The DTensor of which this is the rank's part. Shards may be uneven."""
        x, strides, step = self.x, [0] * result.ndim, 1
        for dim in reversed(range(x.ndim) if result.is_contiguous() else result.dim_order()):
            strides[dim] = step
            step = step * x.shape[dim]
        return _api().DTensor.from_local(
            result,
            x.device_mesh,
            self.placements,
            run_check=False,
            shape=x.shape,
            stride=tuple(strides),
        )


def whole(tensor: Any) -> Any:
    """A table's tensor for an x that is not sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
