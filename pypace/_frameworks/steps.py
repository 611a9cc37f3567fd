"""What every framework needs to spell a row operation out, for its derivatives."""

from __future__ import annotations

import dataclasses
import math
import weakref

import numpy as np

from pypace._runtime.plans import Plans

_widened: weakref.WeakKeyDictionary[Plans, Plans] = weakref.WeakKeyDictionary()


def widened(hardware: Plans) -> Plans:
    """A hardware table in float32, where its derivatives neither overflow nor are rounded."""
    if hardware not in _widened:
        _widened[hardware] = Plans(dataclasses.replace(hardware.definition, dtype="float32"))
    return _widened[hardware]


def softmax_cutoff(exp: Plans, dtype: str) -> float:
    """A softmax in this arithmetic dtype gives 0 for differences below it."""
    info = np.finfo(dtype)  # its smallest subnormal would read as 0 under flush-to-zero
    underflow = (info.minexp - info.nmant - 1) * math.log(2)
    return (
        underflow
        if exp.definition.modes.reduction
        else max(underflow, float(exp.definition.points[0]))
    )
