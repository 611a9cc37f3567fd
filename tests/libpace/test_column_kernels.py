"""Each GPU kernel for columns, forced on an array that is small enough for racecheck."""

import numpy as np
import pytest

import pypace
from helpers import random_table
from test_forced_kernels import forced

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

PACKED = "value packs", "value packs, backward"
CASES = [
    *(("channels", shape, 1) for shape in ((9, 64), (7, 3), (3, 5, 101), (5, 6, 3))),
    *(("values", (301,), columns) for columns in (1, 3, 40)),
    *(("summed values", (301,), columns) for columns in (2, 13, 70)),
    *((kernel, (301,), columns) for kernel in PACKED for columns in (8, 16, 40, 64)),
    *(("column sums", shape, 1) for shape in ((50, 40), (3, 5, 101))),
    ("column sums", (301,), 3),
    ("planned columns", (50, 40), 1),
    ("planned columns", (301,), 40),
]


@pytest.mark.parametrize(("kernel", "shape", "columns_or_axis"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_it_agrees_with_the_cpu(gpu, rng, kernel, shape, columns_or_axis, dtype):
    axis = None if len(shape) == 1 else columns_or_axis
    columns = columns_or_axis if axis is None else shape[axis]
    x = torch.tensor(rng.normal(0, 2, shape)).to(dtype)
    coeffs, points = (
        torch.tensor(rng.normal(size=(9, 4, columns))).float(),
        random_table(rng, 9, 3)[1],
    )
    if kernel in PACKED and dtype == torch.float32:
        pytest.skip("only 16-bit values are packed")
    wanted = {"channels": [], "values": [], "summed values": [0], PACKED[0]: [], PACKED[1]: [0]}
    wanted, kernel = wanted.get(kernel, [0, 1]), kernel.partition(",")[0]

    def results(device):
        inputs = [
            t.to(device).requires_grad_(i in wanted)
            for i, t in enumerate((x.clone(), coeffs.clone()))
        ]
        y = pypace.pwpa(*inputs, points, axis=axis)
        grad = torch.linspace(-1, 1, y.numel()).view(y.shape).to(y)
        with torch.autograd.set_multithreading_enabled(False):  # A kernel is forced for one thread.
            found = torch.autograd.grad(y, [inputs[i] for i in wanted], grad) if wanted else [y]
        return [tensor.double().cpu().numpy() for tensor in found]

    with forced(gpu, kernel):
        found = results("cuda")
    for result, expected in zip(found, results("cpu"), strict=True):
        tolerance = 2 * torch.finfo(dtype).eps + 1e-5 if wanted else 0
        np.testing.assert_allclose(result, expected, 0, tolerance * np.abs(expected).max())
