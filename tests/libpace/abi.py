"""pace.h as a C caller sees it, bound without pypace's help so that results can meet the oracle."""

import functools
import re
from pathlib import Path

import cffi
import numpy as np

import pypace

HEADER = Path(pypace.get_include(), "pace.h")
LIBRARY = Path(pypace.get_library_dir(), "libpace.so")
DTYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}
OUTSIDE = {"extend": 0, "clamp": 1, "nan": 2, "periodic": 3, "zero": 4}
REDUCTIONS = {None: 0, "exp": 1, "reciprocal": 2, "sqrt": 3, "rsqrt": 4}
ROLES = {None: 0, "exp": 1, "reciprocal": 2, "rsqrt": 3, "activation": 4}


def declarations():
    """The header without its comments and what is there for the preprocessor."""
    noise = r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|^#[^\n]*|PACE_API"
    return re.sub(noise, "", HEADER.read_text(), flags=re.DOTALL | re.MULTILINE)


@functools.cache
def _load():
    ffi = cffi.FFI()
    ffi.cdef(declarations())
    return ffi, ffi.dlopen(str(LIBRARY))


class Caller:
    """Makes structs over NumPy's or CuPy's memory, and keeps what they point to alive."""

    def __init__(self, library):
        self.ffi, self.lib = _load()
        self.library, self._alive = library, []

    def check(self, status):
        assert status == self.lib.PACE_OK, self.ffi.string(self.lib.pace_last_error())

    def pointer(self, array):
        self._alive.append(array)
        on_host = isinstance(array, np.ndarray)
        return self.ffi.cast("void*", array.ctypes.data if on_host else array.data.ptr)

    def array(self, array):
        if array is None:
            return self.ffi.NULL
        vectors = [self.ffi.new("int64_t[]", list(each)) for each in (array.shape, array.strides)]
        self._alive.append(vectors)
        fields = [self.pointer(array), DTYPES[array.dtype.name], array.ndim, *vectors]
        return self.ffi.new("pace_array*", fields)

    def table(self, coeffs, points, origins=None, outside="extend", plan_dtype=None, **fields):
        """A raw table where the calls run, or only its plan for x of `plan_dtype`."""
        place = np.array if plan_dtype else self.library.array
        table = self.ffi.new("pace_table*", fields)
        table.pieces, table.degree = coeffs.shape[0], coeffs.shape[1] - 1
        table.coeffs, table.coeffs_dtype = self.pointer(place(coeffs)), DTYPES[coeffs.dtype.name]
        table.points, table.points_dtype = self.pointer(place(points)), DTYPES[points.dtype.name]
        table.outside = OUTSIDE[outside]
        if origins is not None:
            table.origins = self.pointer(place(origins))
        if plan_dtype:
            size = self.ffi.new("size_t*")
            self.check(self.lib.pace_plan_bytes(table, DTYPES[plan_dtype], size))
            plan = np.empty(size[0], "uint8")
            self.check(
                self.lib.pace_prepare(table, DTYPES[plan_dtype], self.pointer(plan), size[0])
            )
            table.plan, table.plan_dtype = (
                self.pointer(self.library.array(plan)),
                DTYPES[plan_dtype],
            )
            table.coeffs = table.points = table.origins = self.ffi.NULL
        return table

    def fitted(self, table, plan_dtype, domain=None):
        """The plan of one of pypace's tables, with this domain if it is the hardware's."""
        fields = {"reduction": REDUCTIONS[table.reduction]}
        if table.arithmetic == "pace":
            low, high = domain or (0, 0)
            fields |= {"arithmetic": 1, "domain_low": low, "domain_high": high}
        held = table.definition
        if held.modes.fixed:
            fields |= {"arithmetic": 2, **held.modes.fixed._asdict()}
            del fields["x_bits"], fields["y_bits"]
        coeffs = held.coeffs.astype(table.dtype)
        return self.table(coeffs, held.points, held.origins, table.outside, plan_dtype, **fields)

    def in_role(self, table, role, x, order=0):
        """The table in this role, or its derivative, at a NumPy array."""
        table.role, table.derivative = ROLES[role], order
        x, out = (self.library.array(each) for each in (x, np.zeros_like(x)))
        arrays = self.array(x), self.ffi.NULL, self.array(out)
        self.check(self.lib.pace_evaluate(table, *arrays, self.context()))
        table.derivative = 0
        return self.library.numpy(out)

    def context(self, flags=0):
        backend = self.lib.PACE_CUDA if self.library.on_gpu else self.lib.PACE_CPU
        return self.ffi.new("pace_context*", {"backend": backend, "flags": flags})

    def workspace_bytes(self, table, operation, dtype, count, context):
        size = self.ffi.new("size_t*")
        self.check(
            self.lib.pace_workspace_bytes(table, operation, DTYPES[dtype], count, context, size)
        )
        return size[0]

    def give_workspace(self, context, size):
        """Scratch that holds rubbish, as a caller's may."""
        if size:
            scratch = self.library.array(np.full(size, 0xA5, "uint8"))
            context.workspace, context.workspace_bytes = self.pointer(scratch), size
