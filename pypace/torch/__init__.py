"""PyTorch modules and model tools. Importing this registers the operators `torch.ops.pypace`."""

from pypace.torch._approximate import approximate
from pypace.torch._module import PwPA
from pypace.torch._report import Report
from pypace.torch._sweep import Sweep, sweep

__all__ = ["PwPA", "Report", "Sweep", "approximate", "sweep"]
