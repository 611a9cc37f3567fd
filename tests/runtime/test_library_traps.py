"""Arrays whose memory does not mean what it seems to."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import MEDIUM, STEPS, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values, run_python

NUMPY = libraries.get("numpy")
LINE = np.float32([[2, 1]]), np.float32([0, 1])


def test_importing_loads_no_framework_and_no_scipy():
    program = "import sys, pypace; pypace.pwpa([0.0], [[1]], [0, 1]); print(*sys.modules)"
    loaded = set(run_python("-c", program).split())
    assert not loaded & {"torch", "jax", "cupy", "scipy", "matplotlib", "ml_dtypes", "pycparser"}


@main_ways
def test_a_mask_is_refused(way):
    with pytest.raises(TypeError, match="mask would be lost"):
        evaluator(way, NUMPY, *LINE)(np.ma.array([1.0, 2.0], mask=[False, True]))


@pytest.mark.parametrize("position", range(3), ids=["x", "coeffs", "points"])
def test_big_endian_data_is_read_right(position):
    arguments = [np.float32([0.5, 2.5]), *STEPS]
    arguments[position] = arguments[position].astype(">f4")
    for call in (pypace.pwpa, lambda x, *table: pypace.Table(*table)(x)):
        assert call(*arguments).tolist() == [10, 30]


def test_python_numbers_that_numpy_holds_as_objects():
    table = [[0, Fraction(1, 2)], [1, 0]], [-(10**30), 0, 10**30]
    for function in (pypace.Table(*table), lambda x: pypace.pwpa(x, *table)):
        assert function([-1, 2**70]).tolist() == [0.5, 2.0**70]
        assert function(2**70) == 2.0**70
        with pytest.raises(TypeError, match="object"):
            function([1.0, None])


@main_ways
def test_a_field_of_a_record_array(way):
    records = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    records["value"] = [1, 2, 3]
    assert evaluator(way, NUMPY, *LINE)(records["value"]).tolist() == [3, 5, 7]


@main_ways
def test_a_memory_mapped_file(way, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert evaluator(way, NUMPY, *LINE)(x).tolist() == [3, 5]


def lazily_negated(library, values):
    """A tensor that equals `values`, while its memory holds their negatives."""
    negative = library.array(-values)
    tensor = library.torch.complex(negative, negative).conj().imag
    assert tensor.is_neg()
    return tensor


@pytest.mark.parametrize("position", range(3), ids=["x", "coeffs", "points"])
def test_pytorchs_lazy_negation(torch_library, position):
    arguments = [np.float32([0.5, 2.5]), *STEPS]
    tensors = [torch_library.array(values) for values in arguments]
    tensors[position] = lazily_negated(torch_library, arguments[position])
    assert pypace.pwpa(*tensors).tolist() == [10, 30]
    assert pypace.Table(*tensors[1:])(tensors[0]).tolist() == [10, 30]


@main_ways
def test_a_lazily_negated_out_is_refused(torch_library, way):
    out = lazily_negated(torch_library, np.float32([7, 7]))
    with pytest.raises(ValueError, match="lazily negated"):
        evaluator(way, torch_library, *LINE)(torch_library.array(np.float32([1, 2])), out=out)
    assert out.tolist() == [7, 7]


@main_ways
def test_requires_grad_is_no_obstacle_under_no_grad(torch_library, way):
    torch = torch_library.torch
    x = torch.nn.Parameter(torch_library.array(np.float32([1, 2])))
    with torch.no_grad():
        assert evaluator(way, torch_library, *LINE)(x).tolist() == [3, 5]


@main_ways
def test_writing_to_out_is_seen_by_autograd(torch_library, way):
    out = torch_library.array(np.float32([1, 2]))
    loss = (out * out.clone().requires_grad_()).sum()
    evaluator(way, torch_library, *LINE)(out.clone(), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@main_ways
def test_a_sparse_tensor_is_refused(torch_library, way):
    x = torch_library.array(np.float32([0, 2])).to_sparse()
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=r"(?i)sparse|strided"):
        evaluator(way, torch_library, *LINE)(x)


@main_ways
def test_pytorchs_default_device_and_dtype_are_ignored(torch_library, way):
    function, x = evaluator(way, torch_library, *LINE), torch_library.array(np.float16([1, 2]))
    with torch_library.torch.device("meta"):
        y = function(x)
    assert_same_bits(torch_library.numpy(y), np.float16([3, 5]))


@main_ways
def test_flush_to_zero_is_suspended_and_restored(way):
    library = libraries.get("torch-cpu")
    x = np.resize(np.float32([1e-42, 3e-44, 1e-38]), 2**20)
    table = np.float32([[1, 0], [0.5, 1e-43]]), np.float32([0, 1e-43, 1])
    expected, tensor = np.resize(oracle.evaluate(x[:3], *table), x.size), library.array(x)
    if not library.torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        y = evaluator(way, library, *table)(tensor)
        still_flushing = x[0] * np.float32(1) == 0
    finally:
        library.torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bits(library.numpy(y), expected)


@pytest.mark.parametrize("count", [100, MEDIUM])
def test_tables_from_any_library_on_the_host_or_xs_device(library, rng, dtype, count):
    coeffs, points = random_table(rng, 7, 2, dtype)
    x = random_values(rng, 997)
    expected, array = np.resize(oracle.evaluate(x, coeffs, points), count), np.resize(x, count)
    names = ["numpy", "torch-cpu"] + ["torch-cuda", "cupy"] * library.on_gpu
    for first, second in itertools.product(map(libraries.get, names), repeat=2):
        y = pypace.pwpa(library.array(array), first.array(coeffs), second.array(points))
        assert_same_bits(library.numpy(y), expected)


@pytest.mark.gpu
@main_ways
def test_managed_and_pinned_memory(way):
    library = libraries.get("cupy")
    with library.cupy.cuda.using_allocator(library.cupy.cuda.malloc_managed):
        x, function = library.array(np.float32([1, 2])), evaluator(way, library, *LINE)
        assert library.numpy(function(x)).tolist() == [3, 5]
    host = libraries.get("torch-cpu")
    pinned = host.array(np.float32([1, 2])).pin_memory()
    assert host.numpy(evaluator(way, host, *LINE)(pinned)).tolist() == [3, 5]
