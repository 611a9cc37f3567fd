"""What each of two processes checks: `python torch_ranks.py FILE`, where they meet at FILE."""

import datetime
import sys

import pytest

import pypace
from torch_cases import Recorder, arrays, assert_equal, gradients, table, torch, values

try:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
except ImportError:  # PyTorch 2.4
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

assert_close = torch.testing.assert_close
RANKS = 2


def check_shards_stay_where_they_are(mesh):
    t, (coeffs, points), x = table(), arrays(), values((5, 3))
    for placement in (Shard(0), Shard(1), Replicate()):
        sharded = distribute_tensor(x, mesh, [placement])
        with Recorder() as recorder:
            results = t(sharded), t(sharded, gate=sharded), pypace.pwpa(sharded, coeffs, points)
        assert not [name for name in recorder.names() if "c10d" in name]
        assert all(y.placements == (placement,) for y in results)
        assert_equal([y.full_tensor() for y in results], [t(x), t(x, gate=x), t(x)])
        assert_equal(t(sharded.t()).full_tensor(), t(x.t()))
        out = torch.zeros_like(sharded)
        assert_equal(t(sharded, out=out).full_tensor(), t(x))


def check_partial_sums_are_completed_first(mesh):
    x = values(7)
    assert_equal(table()(DTensor.from_local(x, mesh, [Partial()])).full_tensor(), table()(2 * x))


def check_gradients_are_summed(mesh):
    (coeffs, points), x = arrays(), values((5, 3))
    expected = gradients(lambda x, c: pypace.pwpa(x, c, points), x, coeffs)
    for placement in (Shard(0), Replicate()):
        for held in (None, Replicate(), Shard(0)):
            c = coeffs.clone() if held is None else distribute_tensor(coeffs.clone(), mesh, [held])
            sharded = distribute_tensor(x.clone(), mesh, [placement]).requires_grad_()
            y = pypace.pwpa(sharded, c.requires_grad_(), points)
            y.backward(distribute_tensor(values(x.shape, seed=9), mesh, [placement]))
            assert sharded.grad.placements == (placement,)
            assert_close(sharded.grad.full_tensor(), expected[1])
            assert_close(c.grad if held is None else c.grad.full_tensor(), expected[2])


def check_row_operations(mesh):
    exp, reciprocal, rsqrt = (pypace.fit(name, pieces=2) for name in ("exp", "reciprocal", "rsqrt"))

    def function(x, weight):
        x = pypace.layer_norm(x, weight, rsqrt=rsqrt)
        return pypace.softmax(x, exp=exp, reciprocal=reciprocal)

    x, weight = values((5, 4)), values(4)
    expected = gradients(function, x, weight)
    for placement, kept in ((Shard(0), Shard(0)), (Shard(1), Replicate())):
        sharded = distribute_tensor(x.clone(), mesh, [placement]).requires_grad_()
        shared = weight.clone().requires_grad_()
        y = function(sharded, shared)
        y.backward(distribute_tensor(values(x.shape, seed=9), mesh, [kept]))
        assert y.placements == (kept,)
        assert_close((y.full_tensor(), sharded.grad.full_tensor(), shared.grad), expected)


def check_rows_that_are_sharded_in_strides(mesh):
    rsqrt, x = pypace.fit("rsqrt", pieces=2), values((3, 2, 4))
    if torch.__version__ >= "2.13":  # older ones cannot flatten this
        y = pypace.layer_norm(distribute_tensor(x, mesh, [Shard(2)]).flatten(1), rsqrt=rsqrt)
        assert_equal(y.full_tensor(), pypace.layer_norm(x.flatten(1), rsqrt=rsqrt))


def check_second_derivative_for_coefficients(mesh):
    def second(x, whole):
        c = coeffs.clone().requires_grad_()
        loss = whole(pypace.pwpa(x, c, points).square().sum())
        (first,) = torch.autograd.grad(loss, c, create_graph=True)
        return torch.autograd.grad((first * c).sum(), c)

    (coeffs, points), x = arrays(), values(6)
    if torch.__version__ >= "2.13":  # older ones do not differentiate their collectives twice
        sharded = distribute_tensor(x, mesh, [Shard(0)])
        assert_close(second(sharded, DTensor.full_tensor), second(x, torch.clone))


def check_a_gate_on_another_mesh_is_refused(mesh):
    x, backwards = values(4), type(mesh)("cpu", [1, 0])
    gate = DTensor.from_local(x, backwards, [Shard(0)], run_check=False)
    with pytest.raises(ValueError, match="gate is on"):
        table()(DTensor.from_local(x, mesh, [Shard(0)]), gate=gate)


def check_fsdp_does_not_round_a_table(mesh):
    if torch.__version__ < "2.13":  # the oldest that is known to run both kinds on a CPU
        return
    from torch.distributed import fsdp

    def first(module, dtype=None):
        policy = fsdp.MixedPrecision(dtype, dtype, dtype)
        return fsdp.FullyShardedDataParallel(module, mixed_precision=policy, device_id=x.device)

    def second(module, dtype=None):
        return fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))

    t, x = table(dtype=torch.float32), values(9, dtype=torch.bfloat16)
    for wrap in (first, second):
        module = wrap(pypace.torch.PwPA(t, trainable=True))
        y = wrap(torch.nn.Sequential(module), torch.bfloat16)(x)
        y.sum().backward()
        assert_equal(y, t(x))
        (shard,) = module.parameters()
        assert shard.grad.dtype == torch.float32
        with pytest.raises(ValueError, match="coeffs has been cast to bfloat16"):
            wrap(torch.nn.Sequential(pypace.torch.PwPA(t, trainable=True)), torch.bfloat16)(x)


def check_compiled(mesh):
    t, x = table(), values((4, 3))
    whole_graph = torch.__version__ >= "2.5"
    function = torch.compile(lambda x: t(x * 2), fullgraph=whole_graph, backend="aot_eager")
    y = function(distribute_tensor(x, mesh, [Shard(0)]))
    assert y.placements == (Shard(0),)
    assert_equal(y.full_tensor(), t(x * 2))


def check_ddp_trains_like_one_process(mesh):
    def network():
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 3), pypace.torch.PwPA(table(outside="clamp"), trainable=True)
        return torch.nn.Sequential(*layers, pypace.torch.PwPA(table(outside="clamp"))).double()

    x = values((8, 3))
    alone, together = network(), torch.nn.parallel.DistributedDataParallel(network())
    for model, batch in ((alone, x), (together, x.chunk(RANKS)[mesh.get_rank()])):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            # DDP broadcasts the buffers between these two calls.
            (model(batch) - model(-batch)).square().mean().backward()
            optimizer.step()
    assert_close(together.module.state_dict(), alone.state_dict())
    assert not torch.equal(alone[1].coeffs, network()[1].coeffs)


def main(rank, file):
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group(
        "gloo", f"file://{file}", datetime.timedelta(seconds=120), RANKS, rank
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(mesh)
            if rank == 0:
                print(name, flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), RANKS, start_method="fork")
