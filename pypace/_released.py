"""Opens what released versions stored, where it has since moved or changed."""

import importlib
import struct
import sys
import types
from typing import Any

from pypace._spec.definition import Definition
from pypace._spec.description import Description
from pypace._spec.modes import OUTSIDE, REDUCTIONS, Modes


class _Modes020:
    """Version 0.2.0 held the arithmetic by its name."""

    def __new__(cls, *fields: Any) -> Any:
        return Modes.read(dict(zip(Modes._fields, fields, strict=False)))


def _definition_020(coeffs: Any, points: Any, origins: Any, dtype: str, *modes: Any) -> Definition:
    return Definition(coeffs, points, origins, dtype, _Modes020(*modes))


class _Curve020:
    def __new__(cls, *fields: Any) -> Any:
        return importlib.import_module("pypace._io.plot").Curve(*fields)


def description_of_codes(codes: list[Any]) -> Description:
    """The `modes` in a `state_dict` of version 0.2.0: four of pace.h's codes, and two doubles."""
    try:
        dtype, outside, reduction, arithmetic = map(round, codes[:4])
        modes = _Modes020(
            OUTSIDE[outside],
            REDUCTIONS[reduction],
            ("wide", "pace")[arithmetic],
            *struct.unpack("2d", struct.pack("2q", *map(round, codes[4:]))),
        )
        return Description(dtype=("float32", "float64", "float16", "bfloat16")[dtype], modes=modes)
    except (ValueError, IndexError, OverflowError, struct.error):
        raise ValueError(f"a PwPA's modes cannot be read: they are {codes}") from None


for _module, _name, _stand_in in (
    ("pypace._definition", "Definition", _definition_020),
    ("pypace._form", "Modes", _Modes020),
    ("pypace._plot", "Curve", _Curve020),
):
    setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _stand_in)
