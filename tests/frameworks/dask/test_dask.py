"""Dask arrays: lazy calls, whose blocks run in worker processes."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits, random_table, random_values

da = pytest.importorskip("dask.array")


def never_computed(block):
    raise AssertionError("the array was computed")


@pytest.fixture(scope="module")
def tables():
    return [pypace.fit(name, pieces=4) for name in ("exp", "reciprocal", "rsqrt")]


@mock.patch.dict(os.environ)  # Dask sets thread counts there, which later tests would inherit.
def test_blocks_run_in_worker_processes(rng):
    distributed = pytest.importorskip("distributed")
    coeffs, points = random_table(rng, 9, 3)
    table, values = pypace.Table(coeffs, points), random_values(rng, (40, 30))
    table(values)  # what a used table has cached must not stop it from travelling
    x = da.from_array(values, chunks=(16, 20))
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster, distributed.Client(cluster):
        for lazy in (x.map_blocks(table), table(x), pypace.pwpa(x, coeffs, points)):
            assert_same_bits(lazy.compute(), oracle.evaluate(values, coeffs, points))
        pids = table(x).map_blocks(lambda block: np.full(block.shape, os.getpid())).compute()
    assert os.getpid() not in pids


def test_calls_are_lazy(tables):
    exp, reciprocal, rsqrt = tables
    x = da.ones((4, 6), chunks=2).map_blocks(never_computed, meta=np.empty((0, 0), np.float16))
    for lazy in (
        exp(x),
        exp(x, gate=x),
        pypace.pwpa(x, [[1.0, 0.0]], [0, 1]),
        pypace.softmax(x, exp=exp, reciprocal=reciprocal),
        pypace.layer_norm(x, np.ones(6), rsqrt=rsqrt),
        pypace.aos2soa(x).T,
    ):
        assert isinstance(lazy, da.Array)
        assert (lazy.shape, lazy.dtype) == (x.shape, x.dtype)


def test_results_are_numpys(tables, rng):
    exp, reciprocal, rsqrt = tables
    values, weight = random_values(rng, (7, 9)), random_values(rng, 9)
    for function in (
        lambda x: exp(x, gate=values),
        lambda x: exp(x, gate=x[::-1]),
        lambda x: exp(x[0, 0]),
        lambda x: exp(x.ravel()[x.ravel() > 0]),
        lambda x: exp(x[x[:, 0] > 0], gate=x[x[:, 0] > 0][:, ::-1]),
        lambda x: exp(x.astype(int)),
        lambda x: pypace.softmax(x, 0, exp=exp, reciprocal=reciprocal),
        lambda x: pypace.layer_norm(x, weight, weight, rsqrt=rsqrt),
        lambda x: pypace.rms_norm(x, rsqrt=rsqrt),
        pypace.soa2aos,
    ):
        result = function(da.from_array(values, chunks=(3, 4))).compute()
        np.testing.assert_allclose(result, function(values), 1e-6, 1e-6)


def test_different_tables_make_different_tasks():
    x, coeffs = da.zeros(4, chunks=2), np.ones((1, 1))
    lazy = []
    for value in range(3):
        coeffs[:] = value
        table = pypace.Table(coeffs, [0, 1])
        lazy += [table(x), x.map_blocks(table), pypace.pwpa(x, coeffs, [0, 1])]
    assert da.stack(lazy).compute()[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_table_is_in_the_graph_once_however_many_blocks(rng):
    coeffs, points = random_table(rng, 2**13, 3)
    x = da.ones(20, chunks=1)
    for lazy in (pypace.Table(coeffs, points)(x), pypace.pwpa(x, coeffs, points)):
        sizes = [len(pickle.dumps(task)) for task in dict(lazy.__dask_graph__()).values()]
        assert sum(size > coeffs.nbytes for size in sizes) == 1


def test_integer_coefficients_are_transposed_as_float64():
    result = pypace.aos2soa(da.arange(6, chunks=3), degree=2)
    assert_same_bits(result.compute(), pypace.aos2soa(np.arange(6), degree=2))


def test_errors_come_before_any_computing(tables):
    exp, _, rsqrt = tables
    x = da.ones(6, chunks=2)
    for call, error, message in [
        (lambda: exp(x, out=np.empty(6)), ValueError, "out="),
        (lambda: exp(x, gate=x[:4]), ValueError, "gate has shape"),
        (lambda: exp(x[x > 0], gate=x.rechunk(6)[x.rechunk(6) > 0]), ValueError, "unknown sizes"),
        (lambda: exp(x.astype(complex)), TypeError, "complex128"),
        (lambda: exp(da.ma.masked_less(x, 0)), TypeError, "masked"),
        (lambda: pypace.aos2soa(x.astype(complex), 1), TypeError, "complex128"),
        (lambda: pypace.pwpa(x, [[1.0], [2.0]], [0, 2, 1]), ValueError, "index 2"),
        (lambda: pypace.rms_norm(x, np.ones(7), rsqrt=rsqrt), ValueError, "weight has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
