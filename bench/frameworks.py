"""Inside the frameworks' compilers, and under autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu

import pypace
from bench.harness import Bench, Row
from bench.peers import compiled, in_pytorch
from bench.tables import HEADLINE_SHAPES, copy_target, on_device, random_table

Function = Callable[[torch.Tensor], torch.Tensor]


def compilers(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "bfloat16"):
        x = bench.normal(bench.count(28), dtype)
        for pieces, degree in bench.shapes(HEADLINE_SHAPES):
            if bench.wants(case := f"{dtype} {pieces}x{degree}"):
                with bench.guard(case):
                    _compiled_row(bench, case, x, dtype, pieces, degree)


def _compiled_row(
    bench: Bench, case: str, x: torch.Tensor, dtype: str, pieces: int, degree: int
) -> None:
    row, target = bench.row(case, "copy", bench.copy_time(x)), copy_target(dtype, pieces, degree)
    parts = random_table(pieces, degree, dtype)
    table, (coeffs, points) = pypace.Table(*parts), on_device(parts, bench.device)
    row.time(
        "compile pwpa", partial(compiled(lambda *a: pypace.pwpa(*a)), x, coeffs, points), target
    )
    row.time("compile Table", partial(compiled(lambda x: table(x)), x), target)

    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    arrays = [jax.numpy.from_dlpack(tensor) for tensor in (x, coeffs, points)]
    row.add("jit pwpa", bench.jax_time(partial(jax.jit(pypace.pwpa), *arrays)), target)
    row.add("jit Table", bench.jax_time(partial(jax.jit(table), arrays[0])), target)


def both_passes(
    function: Function, x: torch.Tensor, grad: torch.Tensor, also: Sequence[torch.Tensor] = ()
) -> Callable[[], Any]:
    """Forward, then backward for x and `also`."""
    x = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(x), [x, *also], grad)


def gradients(bench: Bench) -> None:
    """GPU time; and by the clock, where waking autograd's thread takes about as long."""
    for dtype in bench.dtypes("float32", "bfloat16"):
        x = bench.normal(bench.count(26), dtype)
        native = min(bench.queued_time(both_passes(gelu, x, x.flip(0))) for _ in range(3))
        for pieces, degree in bench.shapes([(16, 3), (256, 3), (64, 7), (256, 7)]):
            if bench.wants(case := f"{dtype} {pieces}x{degree}"):
                with bench.guard(case):
                    _gradient_row(bench, bench.row(case, "GELU", native), x, dtype, pieces, degree)
        functions = gelu, pypace.Table(*random_table(16, 3, dtype))
        exact, ours = (bench.clock_time(both_passes(f, x, x.flip(0))) for f in functions)
        bench.row(f"{dtype} 16x3, by the clock", "GELU", exact).add("x Table", ours, 1.10)


def _gradient_row(
    bench: Bench, row: Row, x: torch.Tensor, dtype: str, pieces: int, degree: int
) -> None:
    from pypace.torch import PwPA

    grad, parts = x.flip(0), random_table(pieces, degree, dtype)
    table, (coeffs, points) = pypace.Table(*parts), on_device(parts, bench.device)
    pwpa = partial(pypace.pwpa, partition_points=points)

    def add(subject: str, function: Function, also: Sequence[Any], target: float | None) -> None:
        row.add(subject, bench.queued_time(both_passes(function, x, grad, also)), target)

    target = 1.10 if pieces <= 256 and degree <= 7 else None
    add("x pwpa", partial(pwpa, coeffs=coeffs), [], target)
    add("x Table", table, [], target)

    target = {(16, 3): 1.3, (256, 3): 1.6}.get((pieces, degree))
    learnt, module = coeffs.clone().requires_grad_(), PwPA(table, trainable=True).to(bench.device)
    add("coeffs pwpa", partial(pwpa, coeffs=learnt), [learnt], target)
    add("coeffs PwPA", module, [*module.parameters()], target)
    torch.use_deterministic_algorithms(True)
    try:
        add("deterministic", partial(pwpa, coeffs=learnt), [learnt], None)
    finally:
        torch.use_deterministic_algorithms(False)
    if "compile" in bench.options.peers and target and dtype == "float32":
        columns = coeffs.T.contiguous().requires_grad_()
        peer = partial(compiled(in_pytorch), columns=columns, interior=points[1:-1].clone())
        row.time("coeffs compile", both_passes(peer, x, grad, [columns]))


def inputs(bench: Bench) -> None:
    for dtype in bench.dtypes("float32", "bfloat16"):
        x = bench.normal(bench.count(28), dtype)
        grad = x.flip(0)
        variants = {
            "one piece": torch.full_like(x, 0.5),
            "sorted": x.sort().values,
            "half NaN": torch.where(grad > 0, torch.nan, x),
            "half infinite": torch.where(grad > 0, -torch.inf, x),
        }
        for pieces, degree in bench.shapes([(16, 3), (256, 3)]):
            parts = random_table(pieces, degree, dtype)
            table, (coeffs, points) = pypace.Table(*parts), on_device(parts, bench.device)
            pwpa = partial(pypace.pwpa, coeffs=coeffs.requires_grad_(), partition_points=points)
            passes: dict[str, Callable[[torch.Tensor], Callable[[], Any]]] = {
                "forward": partial(partial, table),
                "backward": partial(both_passes, table, grad=grad),
                "backward with coeffs": partial(both_passes, pwpa, grad=grad, also=[coeffs]),
            }
            for name, make in passes.items():
                if bench.wants(case := f"{dtype} {pieces}x{degree} {name}"):
                    with bench.guard(case):
                        row = bench.row(case, "random x", bench.fastest(make(x)))
                        for variant, values in variants.items():
                            row.time(variant, make(values), None if "inf" in variant else 1.2)
