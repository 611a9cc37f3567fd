"""Opens the pickles of released versions, which name modules that have since moved."""

import sys
import types

from pypace._io.plot import Curve
from pypace._spec.definition import Definition
from pypace._spec.form import Modes

for _name, _class in {"_definition": Definition, "_form": Modes, "_plot": Curve}.items():
    _module = sys.modules[f"pypace.{_name}"] = types.ModuleType(f"pypace.{_name}")
    setattr(_module, _class.__name__, _class)
