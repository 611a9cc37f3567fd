"""Arrays that offer DLPack and little else."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import MEDIUM, STEPS, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values
from producers import CPU, CUDA, MANAGED, OPENCL, Foreign, Handmade

NUMPY = libraries.get("numpy")
READ_ONLY = 1


class OldForeign(Foreign):
    """From before DLPack 1.0, which added keywords."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class HalfUpdatedForeign(Foreign):
    """Knows DLPack 1.0's keywords and refuses them, as array-api-strict does over NumPy 1."""

    def __dlpack__(self, *, stream=None, **options):
        if options:
            raise NotImplementedError
        return super().__dlpack__(stream=stream)


class WithNamespace(Foreign):
    """The part of the array API standard that makes arrays, over NumPy or CuPy."""

    shape = property(lambda self: self.inner.shape)
    dtype = property(lambda self: self.inner.dtype)
    device = property(lambda self: self.inner.device)

    def __array_namespace__(self, api_version=None):
        module = np if isinstance(self.inner, np.ndarray) else libraries.get("cupy").cupy

        def wrapped(function):
            def make(first, /, *, dtype=None, device=None):
                return WithNamespace(function(getattr(first, "inner", first), dtype=dtype))

            return make

        makers = {
            name: wrapped(getattr(module, name)) for name in ("empty", "empty_like", "asarray")
        }
        return SimpleNamespace(**makers, uint8=np.uint8, float32=np.float32, float64=np.float64)


@main_ways
@pytest.mark.parametrize("producer", [Foreign, OldForeign, HalfUpdatedForeign])
def test_without_a_namespace_the_result_is_numpy(way, producer):
    x = producer(np.float32([0.5, 2.5]))
    assert_same_bits(NUMPY.numpy(evaluator(way, NUMPY, *STEPS)(x)), np.float32([10, 30]))
    assert set(x.streams) == {None}


@pytest.mark.parametrize("producer", [Foreign, OldForeign])
def test_foreign_tables(library, producer):
    table = [producer(library.array(part)) for part in STEPS]
    x = library.array(np.float32([0.5, 2.5]))
    assert library.numpy(pypace.pwpa(x, *table)).tolist() == [10, 30]


def test_a_table_made_from_foreign_arrays(library):
    table = pypace.Table(*(Foreign(library.array(part)) for part in STEPS))
    assert table([0.5, 2.5]).tolist() == [10, 30]


def test_a_table_asks_a_gpu_producer_for_a_host_copy():
    coeffs, fields = STEPS[0].astype("bfloat16"), {"code": 4, "bits": 16}
    on_host = Handmade(coeffs, (3, 1), **fields)

    class Copying(Handmade):
        def __dlpack__(self, dl_device=None, **options):
            return on_host.__dlpack__() if dl_device == (CPU, 0) else super().__dlpack__()

    table = pypace.Table(Copying(np.zeros_like(coeffs), (3, 1), device=CUDA, **fields), STEPS[1])
    assert (table.dtype, table([0.5, 2.5]).tolist()) == ("bfloat16", [10, 30])
    with pytest.raises(TypeError, match="copy it to the host"):
        pypace.Table(Handmade(coeffs, (3, 1), device=CUDA, **fields), STEPS[1])


@pytest.mark.parametrize("way", ["aos", "host", "table"])
def test_the_result_comes_from_the_namespace(backend, rng, way):
    table, x = random_table(rng, 9, 2), random_values(rng, (7, MEDIUM // 7))
    y = evaluator(way, backend, *table)(WithNamespace(backend.array(x)))
    assert type(y) is WithNamespace
    assert_same_bits(backend.numpy(y.inner), oracle.evaluate(x, *table))


def test_the_reference_implementation_of_the_array_api():
    strict = pytest.importorskip("array_api_strict")
    x, coeffs, points = map(strict.asarray, (np.float32([[0.5], [2.5]]), *STEPS))
    for y in (pypace.pwpa(x, coeffs, points), pypace.Table(coeffs, points)(x)):
        assert (type(y), y.dtype, y.device) == (type(x), x.dtype, x.device)
        assert np.from_dlpack(y).tolist() == [[10], [30]]
    soa = pypace.aos2soa(coeffs)
    assert (type(soa), soa.shape) == (type(x), (1, 3))


@pytest.mark.parametrize("major", [0, 1], ids=["legacy", "versioned"])
@pytest.mark.parametrize(
    ("shape", "strides", "byte_offset"),
    [
        ((2, 3), None, 0),
        ((2, 3), None, 8),
        ((5,), (-1,), 20),
        ((2, 3), (0, 2), 4),
        ((4,), (1,), 1),
        ((), None, 12),
        ((0, 3), None, 0),
    ],
    ids=str,
)
def test_offsets_and_strides_are_honoured(backend, rng, major, shape, strides, byte_offset):
    table, memory = random_table(rng, 9, 2), random_values(rng, 16)
    x = np.ndarray(shape, "float32", memory, byte_offset, strides and np.multiply(strides, 4))
    options = {"major": major, "device": CUDA if backend.on_gpu else CPU}
    producer = Handmade(backend.array(memory), shape, strides, byte_offset=byte_offset, **options)
    out = backend.array(np.zeros(shape, "float32"))
    pypace.pwpa(producer, *map(backend.array, table), out=Handmade(out, shape, **options))
    assert_same_bits(backend.numpy(out), oracle.evaluate(x, *table))


def test_foreign_bfloat16():
    x, out = np.array([0.5, 2.5], "bfloat16"), np.zeros(2, "bfloat16")
    x_export, out_export = (Handmade(each, (2,), code=4, bits=16) for each in (x, out))
    assert pypace.pwpa(x_export, *STEPS, out=out_export) is out_export
    assert out.tolist() == [10, 30]


@main_ways
def test_the_read_only_flag(way):
    memory, function = np.float32([0.5, 2.5]), evaluator(way, NUMPY, *STEPS)
    read_only = Handmade(memory, (2,), flags=READ_ONLY)
    assert function(read_only).tolist() == [10, 30]
    with pytest.raises(ValueError, match=r"read-only|writ"):
        function(memory.copy(), out=read_only)
    assert memory.tolist() == [0.5, 2.5]


@main_ways
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"code": 0}, "int32"),
        ({"code": 5, "bits": 64}, "complex64"),
        ({"lanes": 4}, "lanes|x4"),
        ({"data": None}, "NULL|memory|data"),
        ({"device": OPENCL}, "device"),
        ({"major": 2}, "version"),
    ],
    ids=str,
)
def test_exports_that_cannot_be_read(way, fault, cause):
    with pytest.raises((TypeError, ValueError, BufferError), match=cause):
        evaluator(way, NUMPY, *STEPS)(Handmade(np.ones(16, "float32"), (2,), **fault))


def test_exports_are_released():
    x = np.ones(4, "float32")
    references = sys.getrefcount(x)
    for _ in range(5):
        pypace.pwpa(Foreign(x), *STEPS)
    assert sys.getrefcount(x) == references


@main_ways
def test_a_gpu_export_on_a_machine_without_one(way):
    if libraries.gpu_count():
        pytest.skip("there is a GPU")
    x, out, coeffs, points = (
        Handmade(part, part.shape, device=CUDA) for part in (*np.ones((2, 4), "float32"), *STEPS)
    )
    call = (
        pypace.Table(*STEPS)
        if way == "table"
        else lambda x, out: pypace.pwpa(x, coeffs, points, out=out)
    )
    cause = "CUDA|GPU" if way == "table" or "cuda" in pypace.build_info().backends else "nvcc"
    with pytest.raises((RuntimeError, ValueError), match=cause):
        call(x, out=out)


@pytest.mark.parametrize("count", [100, MEDIUM])
@pytest.mark.parametrize("given", [None, 0, "new"])
def test_a_gpu_producer_is_told_the_stream(gpu_library, rng, given, count):
    table, values = random_table(rng, 9, 2), random_values(rng, count)
    x, out, coeffs, points = (
        Foreign(gpu_library.array(part)) for part in (values, np.zeros_like(values), *table)
    )
    _keep, handle = gpu_library.new_stream()
    assert pypace.pwpa(x, coeffs, points, out=out, stream=handle if given else given) is out
    gpu_library.synchronize()
    assert_same_bits(gpu_library.numpy(out.inner), oracle.evaluate(values, *table))
    for each in (x, out, coeffs, points):
        assert set(each.streams) == {handle if given else 1}


def test_a_gpu_producer_without_a_namespace_needs_out_and_a_device_table(gpu_library):
    x, out = (Foreign(gpu_library.array(np.zeros(2, "float32"))) for _ in range(2))
    with pytest.raises((TypeError, ValueError), match="out"):
        pypace.pwpa(x, *map(gpu_library.array, STEPS))
    with pytest.raises((TypeError, ValueError), match=r"device|GPU"):
        pypace.pwpa(x, *STEPS, out=out)
    assert not gpu_library.numpy(out.inner).any()


@pytest.mark.gpu
def test_managed_memory_counts_as_the_gpus():
    library = libraries.get("cupy")
    with library.cupy.cuda.using_allocator(library.cupy.cuda.malloc_managed):
        memory = library.array(np.float32([0.5, 2.5]))
    x = Handmade(memory, (2,), device=MANAGED)
    pypace.pwpa(x, *map(library.array, STEPS), out=x)
    assert library.numpy(memory).tolist() == [10, 30]


@pytest.mark.gpu
def test_host_memory_passed_off_as_the_gpus_does_not_break_the_context():
    library, memory = libraries.get("cupy"), np.float32([0.5, 2.5])
    table, out = [library.array(part) for part in STEPS], library.array(np.zeros(2, "float32"))
    try:
        pypace.pwpa(Handmade(memory, (2,), device=CUDA), *table, out=out)
    except ValueError:  # unless this GPU can read pageable memory
        pypace.pwpa(library.array(memory), *table, out=out)
    assert library.numpy(out).tolist() == [10, 30]
