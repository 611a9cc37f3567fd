"""JAX arrays that are read as plain data: by `Table`, or as the table for another library's x."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import numpy as np

from pypace._arrays.base import Stream, View
from pypace._arrays.dlpack import DLPack
from pypace._arrays.numpy import LIBRARY as NUMPY


class Jax(DLPack):
    name = "jax"

    def adopt(self, value: Any, name: str) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is traced by JAX, but its values are needed here: for a traced table, "
                "call pypace.pwpa on a JAX array"
            )
        return value

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        if len(self.adopt(array, name).devices()) == 1:
            # The array keeps its memory alive. A capsule that is held would forbid donating it.
            return super().view(array, name, stream)._replace(writable=False, owner=array)
        # DLPack cannot export several devices' memory, and a copy gathered on a GPU could be freed
        # before the kernel has read it.
        return NUMPY.view(np.asarray(array), name)._replace(writable=False)

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def use_stream(self, stream: Stream, like: Any) -> NoReturn:
        raise ValueError("stream= cannot be used with JAX, which runs its work on XLA's stream")


LIBRARY = Jax()
