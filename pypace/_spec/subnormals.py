"""Keep subnormal numbers in NumPy's arithmetic, as libpace does in its own."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

# From its bits, because arithmetic or a literal could give 0 at import.
LEAST_DOUBLE: float = struct.unpack("d", struct.pack("Q", 1))[0]
_ENVIRONMENT_BYTES = 256  # This is more than any fenv_t takes.


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Suspends the flush to zero that PyTorch or a -ffast-math library may have turned on."""
    if LEAST_DOUBLE + LEAST_DOUBLE > 0:
        yield
        return
    import ctypes

    libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(saved)
    libm.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
    try:
        yield
    finally:
        libm.fesetenv(saved)
