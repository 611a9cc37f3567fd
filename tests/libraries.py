"""One face for the array libraries: tests make their data in NumPy and move it with these."""

import contextlib
import ctypes
import functools

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import pytest


@functools.cache
def gpu_count():
    """Asks the driver, so that a fault in pypace cannot turn GPU tests into skips."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def _bytes_of(values):
    return np.array(values, order="C").reshape(-1).view(np.uint8)


class Library:
    """An array library on one device."""

    on_gpu = False

    def array(self, values):
        """A contiguous copy of a NumPy array, bit for bit."""
        values = np.array(values, order="C")
        return self.view(self.buffer(values), values.dtype, values.shape, values.strides, 0)

    def mirror(self, view):
        """A copy of a NumPy view with the same strides and offset, and of the memory behind it.

        Returns the array and that memory, as bytes.
        """
        owner = view if view.base is None else view.base
        offset = view.ctypes.data - owner.ctypes.data
        memory = self.buffer(owner)
        return self.view(memory, view.dtype, view.shape, view.strides, offset), memory

    def buffer(self, values):
        """The bytes of a NumPy array, as a new uint8 array."""
        raise NotImplementedError

    def view(self, memory, dtype, shape, strides, offset):
        """A view of `memory`, in byte units. Skips the test if the library cannot express it."""
        raise NotImplementedError

    def numpy(self, array):
        """The array on the host, bit for bit. Fails if it is another library's or device's."""
        raise NotImplementedError

    def synchronize(self):
        pass

    def reserved_bytes(self):
        """The GPU memory that the library's pool holds."""
        return 0


class NumPy(Library):
    def buffer(self, values):
        return _bytes_of(values)

    def view(self, memory, dtype, shape, strides, offset):
        return np.ndarray(shape, dtype, memory, offset, strides)

    def numpy(self, array):
        assert type(array) is np.ndarray
        return array


class Torch(Library):
    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        self.device = device
        self.on_gpu = device == "cuda"
        if self.on_gpu and not self.torch.cuda.is_available():
            pytest.skip("PyTorch was built without CUDA")

    def buffer(self, values):
        source = _bytes_of(values)
        memory = self.torch.empty(source.size, dtype=self.torch.uint8, device=self.device)
        return memory.copy_(self.torch.from_numpy(source))

    def view(self, memory, dtype, shape, strides, offset):
        size = np.dtype(dtype).itemsize
        if any(step < 0 or step % size for step in (*strides, offset)):
            pytest.skip("PyTorch has no negative strides or misaligned data")
        typed = memory.view(getattr(self.torch, np.dtype(dtype).name))
        return typed.as_strided(shape, [step // size for step in strides], offset // size)

    def numpy(self, array):
        assert type(array) is self.torch.Tensor
        assert array.device.type == self.device
        array = array.detach().cpu()
        if array.dtype == self.torch.bfloat16:
            return array.view(self.torch.int16).numpy().view("bfloat16")
        return array.numpy()

    def synchronize(self):
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def reserved_bytes(self):
        return self.torch.cuda.memory_reserved() if self.on_gpu else 0

    @contextlib.contextmanager
    def without_pool(self):
        self.torch.cuda.init()
        self.torch.cuda.caching_allocator_enable(False)
        try:
            yield
        finally:
            self.torch.cuda.caching_allocator_enable(True)

    def new_stream(self):
        """A stream that does not wait for the default one, and its integer handle."""
        stream = self.torch.cuda.Stream()
        return stream, stream.cuda_stream

    def use(self, stream):
        return self.torch.cuda.stream(stream)

    def assign(self, destination, source):
        """Queues a copy on the current stream."""
        destination.copy_(source)

    def stall(self, cycles):
        """Keeps the current stream busy."""
        self.torch.cuda._sleep(cycles)

    def is_idle(self, stream):
        return stream.query()

    @contextlib.contextmanager
    def capture(self, stream):
        """Records the block's work on `stream`. Yields a function that replays it and waits."""
        graph = self.torch.cuda.CUDAGraph()

        def replay():
            graph.replay()
            self.synchronize()

        with self.torch.cuda.graph(graph, stream=stream):
            yield replay


class CuPy(Library):
    on_gpu = True

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def buffer(self, values):
        memory = self.cupy.asarray(_bytes_of(values))
        self.cupy.cuda.get_current_stream().synchronize()
        return memory

    def view(self, memory, dtype, shape, strides, offset):
        # The constructor refuses negative strides, so those axes are reversed afterwards.
        axes = zip(shape, strides, strict=True)
        start = offset + sum(step * (length - 1) for length, step in axes if step < 0)
        forwards = tuple(map(abs, strides))
        array = self.cupy.ndarray(shape, np.dtype(dtype), memory.data + start, forwards)
        return array[(..., *(slice(None, None, -1 if step < 0 else 1) for step in strides))]

    def numpy(self, array):
        assert type(array) is self.cupy.ndarray
        return array.get(order="A")

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def reserved_bytes(self):
        return self.cupy.get_default_memory_pool().total_bytes()

    def without_pool(self):
        return self.cupy.cuda.using_allocator(None)

    def new_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        return stream, stream.ptr

    def use(self, stream):
        return stream

    def assign(self, destination, source):
        destination.data.copy_from_device_async(source.data, source.nbytes)

    @functools.cached_property
    def _spin(self):
        source = """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        return self.cupy.RawKernel(source, "spin")

    def stall(self, cycles):
        self._spin((1,), (1,), (np.int64(cycles),))

    def is_idle(self, stream):
        return stream.done

    @contextlib.contextmanager
    def capture(self, stream):
        def replay():
            graph.launch(stream)
            stream.synchronize()

        self.synchronize()
        with stream:
            stream.begin_capture()
            try:
                yield replay
            finally:
                graph = stream.end_capture()


@functools.cache
def get(name):
    """The library of that name. Skips the test if it is not installed."""
    if name.startswith("torch-"):
        return Torch(name.removeprefix("torch-"))
    return {"numpy": NumPy, "cupy": CuPy}[name]()


def params(*names):
    """Parameters for pytest, with the GPU's marked."""
    on_gpu = ("torch-cuda", "cupy")
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in on_gpu)) for name in names]
