"""Two pretend GPUs, a CuPy for them, and a libpace that runs their work on the CPU.

They are as unforgiving as real ones may be: queued work runs only when its stream is waited for, a
freed block is the next that its stream allocates, and a pointer or stream of the other GPU fails.
Import this before pypace, in a process of its own.
"""

import collections
import ctypes
import itertools
import sys
import threading
from types import SimpleNamespace

import numpy as np
from _libpace import declarations

ffi = declarations.ffi
WORKSPACE_BYTES = 1024


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams, self.entered = 0, {}, [Stream.null]
        self.graph = None  # A list while this thread captures; it collects the uses.


_handles = itertools.count(16, 16)


class OutOfMemoryError(MemoryError):
    pass


class Gpu:
    def __init__(self):
        self.blocks, self.free = [], collections.defaultdict(list)
        self.queues = {0: collections.deque()}
        self.allocations_left = float("inf")
        self.running = threading.Lock()
        self.device_waits = 0

    def allocate(self, stream, size):
        if self.allocations_left <= 0:
            raise OutOfMemoryError
        self.allocations_left -= 1
        try:
            return self.free[stream, size].pop()
        except IndexError:
            block = np.zeros(size, "uint8")
            self.blocks.append(block)
            return block

    def owns(self, pointer):
        return any(0 <= pointer - block.ctypes.data < block.size for block in self.blocks)

    def wait(self, stream=None):
        with self.running:
            for queue in list(self.queues.values()) if stream is None else [self.queues[stream]]:
                while queue:
                    queue.popleft()()


gpus = Gpu(), Gpu()


class Device:
    def __init__(self, id):
        self.id = id

    def __enter__(self):
        self.previous, current.device = current.device, self.id

    def __exit__(self, *_):
        current.device = self.previous


class Stream:
    def __init__(self, ptr=None):
        self.ptr = next(_handles) if ptr is None else ptr
        if ptr is None:
            gpus[current.device].queues[self.ptr] = collections.deque()

    def use(self):
        current.streams[current.device] = self

    def __enter__(self):
        current.entered.append(self)
        self.use()

    def __exit__(self, *_):
        """As in CuPy, back to the stream of the enclosing block, whatever `use` chose."""
        current.entered.pop()
        current.entered[-1].use()

    def is_capturing(self):
        return False


Stream.null = Stream(0)
current = _Current()


def get_current_stream(device=None):
    return current.streams.get(current.device if device is None else device, Stream.null)


class ndarray:
    """Contiguous, and allocated on the current device and stream, as CuPy's are."""

    _c_contiguous = True
    device = property(lambda self: Device(self.data.device_id))

    def __init__(self, shape, dtype, memptr=None):
        self.shape, self.dtype, self.size = shape, np.dtype(dtype), int(np.prod(shape))
        self.gpu, self.stream = gpus[current.device], get_current_stream().ptr
        self.block = self.gpu.allocate(self.stream, self.size * self.dtype.itemsize)
        self.values = self.block.view(dtype).reshape(shape)
        self.strides = self.values.strides
        self.data = SimpleNamespace(ptr=self.block.ctypes.data, device_id=current.device)

    def __del__(self):
        if hasattr(self, "block"):
            self.gpu.free[self.stream, self.block.size].append(self.block)

    def get(self):
        self.gpu.wait(self.stream)
        return self.values.copy()


def asarray(values):
    array = ndarray(values.shape, values.dtype)
    array.gpu.wait(array.stream)
    array.values[...] = values
    return array


def _copy(kind, struct):
    return ffi.new(f"{kind}*", struct[0]) if struct else ffi.NULL


class Libpace:
    """The real library, but for calls with a CUDA context."""

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)

    def _queue(self, context, pointers, work):
        gpu = gpus[context.device]
        assert all(map(gpu.owns, filter(None, pointers))), "an illegal address"
        gpu.queues[context.stream].append(work)
        return self.real.PACE_OK

    def _launch(self, function, table, arguments, context, pointers):
        def work(table=_copy("pace_table", table)):  # noqa: B008
            assert function(table, *arguments, ffi.NULL) == self.real.PACE_OK

        if not context or context.backend != self.real.PACE_CUDA:
            return function(table, *arguments, context)
        pointers = [*pointers, table.coeffs, table.points, table.plan, context.workspace]
        return self._queue(context, pointers, work)

    def pace_evaluate_contiguous(self, table, dtype, count, x, out, context):
        function = self.real.pace_evaluate_contiguous
        return self._launch(function, table, (dtype, count, x, out), context, [x, out])

    def pace_evaluate(self, table, x, gate, out, context):
        shape = ffi.new("int64_t[]", list(x.shape[0 : x.ndim]))

        def evaluate(table, *arrays):  # it keeps the shape alive
            for array in filter(None, arrays):
                array.shape, array.strides = shape, ffi.NULL
            return self.real.pace_evaluate(table, *arrays)

        if context.backend != self.real.PACE_CUDA:
            return self.real.pace_evaluate(table, x, gate, out, context)
        arrays = [_copy("pace_array", array) for array in (x, gate, out)]
        return self._launch(evaluate, table, arrays, context, [a.data for a in arrays if a])

    def pace_row_workspace_bytes(self, table, operation, dtype, count, width, context, size):
        size[0] = WORKSPACE_BYTES if count >= 2**17 and not table.plan else 0

    def pace_upload(self, destination, source, size, context):
        staged = ctypes.string_at(source, size)
        return self._queue(
            context, [destination], lambda: ctypes.memmove(destination, staged, size)
        )

    def pace_note_use(self, context, use, record):
        """The event is a count of the records that the GPU has yet to reach, plus one."""

        def reach():
            use.event -= 1

        if (graph := current.graph) is not None:
            use.graphs += 1
            graph.append(use)
        elif record:
            use.event = (use.event or 1) + 1
            gpus[context.device].queues[context.stream].append(reach)

    def pace_is_finished(self, context, use, finished):
        finished[0] = use.event <= 1 and not use.graphs

    def pace_synchronize(self, context, whole_device):
        gpus[context.device].device_waits += whole_device
        gpus[context.device].wait(None if whole_device else context.stream)


class _Ffi:
    def __getattr__(self, name):
        return getattr(ffi, name)

    def dlopen(self, path):
        return Libpace(ffi.dlopen(path))


declarations.ffi = _Ffi()
runtime = SimpleNamespace(getDevice=lambda: current.device)
cuda = SimpleNamespace(Stream=Stream, ExternalStream=Stream, get_current_stream=get_current_stream)
cupy = SimpleNamespace(ndarray=ndarray, empty_like=lambda x: ndarray(x.shape, x.dtype), cuda=cuda)
sys.modules.update({"cupy": cupy, "cupy.cuda": cuda, "cupy.cuda.runtime": runtime})
