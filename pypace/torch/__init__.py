"""PyTorch modules and model tools. Importing this registers the operators `torch.ops.pypace`."""

from pypace.torch._module import PwPA

__all__ = ["PwPA"]
