"""DLPack producers that pypace has never heard of."""

import ctypes

import numpy as np

CPU, CUDA, OPENCL, MANAGED = 1, 2, 4, 13


class Foreign:
    """Offers DLPack alone, and notes the streams that it is asked for."""

    def __init__(self, inner):
        self.inner, self.streams = inner, []

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **options):
        self.streams.append(stream)
        return self.inner.__dlpack__(stream=stream, **options)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class LegacyTensor(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Handmade:
    """Exports any description of some memory, float32 unless `fields` say otherwise."""

    def __init__(self, memory, shape, strides=None, *, major=1, flags=0, device=CPU, **fields):
        def vector(values):
            return None if values is None else (ctypes.c_int64 * len(values))(*values)

        address = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data.ptr
        fields = {"data": address, "code": 2, "bits": 32, "lanes": 1, **fields}
        self.memory, self.device_type = memory, device
        self.tensor = Tensor(
            device=(device, 0),
            ndim=len(shape),
            shape=vector(shape),
            strides=vector(strides),
            **fields,
        )
        if major == 0:
            self.name, self.managed = b"dltensor", LegacyTensor(self.tensor)
        else:
            self.name = b"dltensor_versioned"
            self.managed = VersionedTensor((major, 0), flags=flags, tensor=self.tensor)

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        return new_capsule(ctypes.addressof(self.managed), self.name, None)
