"""PyTorch modules and model tools. Importing this registers the operators `torch.ops.pypace`."""

from pypace.torch._attention import attention
from pypace.torch._models.approximate import approximate
from pypace.torch._models.calibrate import calibrate
from pypace.torch._models.convert import convert, restore
from pypace.torch._models.recipe import Recipe
from pypace.torch._models.report import Report
from pypace.torch._models.sensitivity import Sensitivity, sensitivity
from pypace.torch._models.sweep import Sweep, sweep
from pypace.torch._module import PwPA
from pypace.torch._splines import KANLinear, Spline

__all__ = [
    "KANLinear",
    "PwPA",
    "Recipe",
    "Report",
    "Sensitivity",
    "Spline",
    "Sweep",
    "approximate",
    "attention",
    "calibrate",
    "convert",
    "restore",
    "sensitivity",
    "sweep",
]
