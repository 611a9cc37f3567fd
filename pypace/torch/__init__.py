"""PyTorch modules and model tools. Importing this registers the operators `torch.ops.pypace`."""

from pypace.torch._models.approximate import approximate
from pypace.torch._models.report import Report
from pypace.torch._models.sweep import Sweep, sweep
from pypace.torch._module import PwPA

__all__ = ["PwPA", "Report", "Sweep", "approximate", "sweep"]
