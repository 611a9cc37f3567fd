"""JAX arrays that are read as plain data: by `Table`, or as the table for another library's x."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import numpy as np

from pypace._arrays.base import View
from pypace._arrays.dlpack import DLPack


class Jax(DLPack):
    name = "jax"

    def adopt(self, value: Any, name: str) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is traced by JAX, but its values are needed here: for a traced table, "
                "call pypace.pwpa on a JAX array"
            )
        if len(value.devices()) == 1:
            return value
        with jax.ensure_compile_time_eval():  # DLPack cannot export several devices' memory
            return jax.device_put(np.asarray(value), value.addressable_shards[0].device)

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        return super().view(self.adopt(array, name), name, stream)._replace(writable=False)

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def use_stream(self, handle: int, like: Any) -> NoReturn:
        raise ValueError("stream= cannot be used with JAX, which runs its work on XLA's stream")


LIBRARY = Jax()
