"""Fuses a table into a CuPy kernel of your own."""

import cupy as cp

import pypace

silu = pypace.fit("silu", pieces=8, degree=2)

# A bias, the activation and a gate in one pass over memory.
swiglu = cp.ElementwiseKernel(
    "float32 x, float32 bias, float32 gate",
    "float32 y",
    "y = silu(x + bias) * gate",
    "swiglu",
    preamble=silu.source("silu"),
)

x, gate = cp.random.standard_normal((2, 512, 1024), dtype=cp.float32)
bias = cp.linspace(-1, 1, 1024, dtype=cp.float32)
y = swiglu(x, bias, gate)
assert cp.array_equal(y, silu(x + bias, gate=gate))
print(y[0, :4].get())
