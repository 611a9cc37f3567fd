"""What pypace must survive on the mock GPUs: python -m mock_gpus.scenarios NAME."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mock_gpus.mock_cuda import (
    Device,
    OutOfMemoryError,
    Stream,
    asarray,
    current,
    get_current_stream,
    gpus,
)

# isort: split
import pypace
from producers import CUDA, Handmade

COUNTS = 8, 2**17 + 3


def constant(value):
    return np.float32([[value]]), np.float32([0, 1])


def ones(count=8):
    return asarray(np.ones(count, "float32"))


def ways(value):
    """Functions of x that give `value` for ones."""
    table, on_device = pypace.Table(*constant(value)), [asarray(a) for a in constant(value)]
    return [
        table,
        lambda x, **options: table(x, gate=x, **options),
        lambda x, **options: pypace.pwpa(x, *constant(value), **options),
        lambda x, **options: pypace.pwpa(x, *on_device, **options),
    ]


def x_on_the_gpu_that_is_not_current():
    with Device(1):
        functions, inputs, stream = ways(7), list(map(ones, COUNTS)), Stream()
    for function, x, given in itertools.product(functions, inputs, [None, None, stream.ptr] * 2):
        y = function(x, stream=given)
        assert (y.device.id, current.device) == (1, 0)
        assert (y.get() == 7).all()


def one_table_on_both_gpus():
    table = pypace.Table(*constant(7))
    for device, count in itertools.product([0, 1, 0, 1], COUNTS):
        with Device(device):
            assert (table(ones(count)).get() == 7).all()


def arrays_on_different_gpus():
    table, x = pypace.Table(*constant(7)), ones()
    with Device(1):
        other, coeffs = ones(), asarray(constant(7)[0])
    table(x, gate=x)
    for call in (
        lambda: table(x, gate=other),
        lambda: table(x, out=other),
        lambda: pypace.pwpa(x, coeffs, [0, 1]),
    ):
        with pytest.raises(ValueError, match="GPU 1, but x is on GPU 0"):
            call()
    assert (other.get() == 1).all()
    assert (table(x, gate=x).get() == 7).all()


def tables_dropped_in_flight():
    streams, x, results = [Stream.null, Stream(), Stream()], ones(), []
    for value, (home, other) in enumerate(itertools.product(streams, repeat=2)):
        for successor in range(2):
            table = pypace.Table(*constant(value - successor / 2))
            table(x, stream=home.ptr)
            results.append((table(x, stream=other.ptr), value - successor / 2))
            del table
    assert all((y.get() == value).all() for y, value in results)


def foreign_arrays_dropped_in_flight():
    def foreign(values):
        return Handmade(asarray(values), values.shape, device=CUDA)

    x, stream, table, results = ones(), Stream(), pypace.Table(*constant(1)), []
    for value in range(20):
        y = pypace.pwpa(x, *map(foreign, constant(value)), stream=stream.ptr)
        gated = table(x, gate=foreign(np.full(8, value, "float32")), stream=stream.ptr)
        results += [(y, value), (gated, value)]
    assert gpus[0].queues[stream.ptr], "the host waited"
    assert all((y.get() == value).all() for y, value in results)

    blocks = len(gpus[0].blocks)
    for value in range(100):
        assert (pypace.pwpa(x, *map(foreign, constant(value))).get() == value).all()
    assert len(gpus[0].blocks) < blocks + 5


def a_stream_chosen_with_use_stays_current():
    x, chosen, given = ones(), Stream(), Stream()
    chosen.use()
    for function, stream in itertools.product(ways(7), [given, given.ptr, 0]):
        assert (function(x, stream=stream).get() == 7).all()
        assert get_current_stream() is chosen


def dropped_tables_leak_nothing_and_never_stop_the_device():
    x, stream = ones(), Stream()
    for value in range(200):
        table = pypace.Table(*constant(value))
        table(x)
        assert (table(x, stream=stream.ptr).get() == value).all()
    assert len(gpus[0].blocks) < 10
    assert gpus[0].device_waits == 0


def a_graph_keeps_its_table_until_it_is_gone():
    def blocks_taken_by(value):
        table, blocks = pypace.Table(*constant(value)), len(gpus[0].blocks)
        table(x, out=x)
        return table, len(gpus[0].blocks) - blocks

    with Stream():
        x = ones()
        table = blocks_taken_by(1)[0]
        current.graph = graph = []
        table(x, out=x)
        current.graph = None
        del table
        _successor, new_blocks = blocks_taken_by(2)
        assert new_blocks == 1
        for use in graph:
            use.graphs -= 1
        assert blocks_taken_by(3)[1] == 0


def a_producer_of_unknown_stream_finds_its_result_ready():
    result = ones()
    x, out = (Handmade(array, (8,), device=CUDA) for array in (ones(), result))
    table = [asarray(part) for part in constant(7)]
    pypace.pwpa(x, *table, out=out, stream=0)
    assert (result.values == 1).all(), "the host waited"
    pypace.pwpa(x, *table, out=out)
    assert (result.values == 7).all()


def out_of_memory_at_every_allocation():
    for count, way, allowed in itertools.product(COUNTS, range(4), range(3)):
        function, x = ways(allowed + 2)[way], ones(count)
        for _ in range(2):  # a first call, then a repeated one
            gpus[0].allocations_left = allowed
            try:
                assert (function(x).get() == allowed + 2).all()
                assert allowed > 0
            except OutOfMemoryError:
                assert get_current_stream() is Stream.null
            gpus[0].allocations_left = float("inf")
            assert (function(x).get() == allowed + 2).all()


def threads_on_their_own_streams_and_gpus():
    table = pypace.Table([[2.0, 0.0]], [0, 1])

    def work(index):
        with Device(index % 2), Stream():
            x = asarray(np.full(8, index, "float32"))
            results = [(table(x), table(x, gate=x)) for _ in range(15)]
        assert all((y.get() == 2 * index).all() for y, _ in results)
        assert all((gated.get() == 2 * index**2).all() for _, gated in results)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("survived")
