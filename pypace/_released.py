"""Opens the pickles of released versions, which name classes that have since moved or changed."""

import importlib
import sys
import types
from typing import Any

from pypace._spec.definition import Definition
from pypace._spec.modes import Modes


class _Modes020:
    """Version 0.2.0 held the arithmetic by its name."""

    def __new__(cls, *fields: Any) -> Any:
        return Modes.read(dict(zip(Modes._fields, fields, strict=False)))


def _definition_020(coeffs: Any, points: Any, origins: Any, dtype: str, *modes: Any) -> Definition:
    return Definition(coeffs, points, origins, dtype, _Modes020(*modes))


class _Curve020:
    def __new__(cls, *fields: Any) -> Any:
        return importlib.import_module("pypace._io.plot").Curve(*fields)


for _module, _name, _stand_in in (
    ("pypace._definition", "Definition", _definition_020),
    ("pypace._form", "Modes", _Modes020),
    ("pypace._plot", "Curve", _Curve020),
):
    setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _stand_in)
