"""Writes what a user may have stored, with the pypace that is installed: write.py FOLDER.

Run it once for each release, and commit the folder. test_released.py opens every such folder.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import pypace
from pypace.torch import PwPA


def tables():
    hardware = {"pieces": 4, "degree": 2, "arithmetic": "pace"}
    numbers = [[1, 0, 0], [0, 2, 1]], [0.1, 1, 3]
    return {
        "gelu": pypace.fit("gelu", pieces=4, degree=2),
        "exp": pypace.fit("exp", pieces=2, degree=2),
        "clamped": pypace.Table(*numbers, origins=[0, 1], outside="clamp"),
        "periodic": pypace.Table(np.float16(numbers[0]), numbers[1], outside="periodic"),
        "hardware-tanh": pypace.fit("tanh", dtype="bfloat16", **hardware),
        "hardware-rsqrt": pypace.fit("rsqrt", dtype="float16", **hardware),
    }


def write(folder):
    everything = {}
    for name, table in tables().items():
        dtype = getattr(torch, table.dtype) if table.arithmetic == "pace" else torch.float32
        x = torch.linspace(-5, 5, 41).to(dtype)
        table.save(folder / f"{name}.json")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(table))
        frozen, trainable = (torch.nn.Sequential(PwPA(table, flag)) for flag in (False, True))
        frozen(x)
        everything[name] = {
            "x": x,
            "y": table(x),
            "frozen": frozen,
            "trainable": trainable,
            "state": trainable.state_dict(),
            "traced": torch.fx.symbolic_trace(frozen),
        }
        if name in ("clamped", "hardware-rsqrt"):
            program = torch.export.export(trainable, (x,))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds this machine's paths.
            torch.export.save(program, folder / f"{name}.pt2")
    torch.save(everything, folder / "modules.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
