"""Errors, costs and times of fixed-point fits on one CPU core, and their effect on any models."""

import argparse
from collections.abc import Iterable
from functools import partial

import numpy as np

import pypace
from bench.fitting import print_table, timed
from pypace.fitting._named import NAMED
from pypace.hardware import Fixed

NAMES = "gelu", "silu", "tanh", "sigmoid", "exp"
SIXTEEN, PLACE = Fixed(x=(16, 11), y=(16, 11)), 2.0**-11
NARROW = Fixed(x=(10, 6), y=(16, 12), coeff_bits=8)
DOMAINS = {"gelu": (-4, 4), "hardswish": (-4, 4), "exp": (-8, 0)}


def to_a_last_place() -> Iterable[list[object]]:
    for name in NAMES:
        row: list[object] = [name]
        for degree in 1, 2, 3:
            fit = partial(pypace.fit, name, tol=PLACE, degree=degree, arithmetic=SIXTEEN)
            table, seconds = timed(fit, repeats=1)
            assert table.cost is not None
            row.append(f"{table.pieces}, {table.cost.stored_bits}, {seconds:.1f} s")
        yield row


def beside_the_real_optimum() -> Iterable[list[object]]:
    for pieces, degree in (4, 1), (16, 1), (64, 1), (4, 2), (8, 2), (16, 2), (4, 3), (16, 3):
        excesses = []
        for name in NAMES:
            fit = partial(pypace.fit, name, pieces=pieces, degree=degree)
            table = fit(arithmetic=SIXTEEN)
            real = fit(table.partition_points[[0, -1]].tolist(), dtype="float64")
            excesses.append(((table.max_error or 0) - (real.max_error or 0)) / PLACE)
        yield [f"{pieces}, {degree}", *(f"{excess:.2f}" for excess in excesses)]


def narrow_lines() -> Iterable[list[object]]:
    for name, (low, high) in DOMAINS.items():
        x = np.arange(64 * low, 64 * high + 1) / 64
        fit = partial(pypace.fit, name, (low, high), degree=1, error="l2", arithmetic=NARROW)
        errors = (fit(pieces=pieces)(x) - NAMED[name].function(x) for pieces in (8, 16))
        yield [name, [low, high], *(f"{np.mean(error**2):.1e}" for error in errors)]


def models(names: list[str]) -> Iterable[list[object]]:
    """8 quadratics for everything: in one format, and with calibrated tables and formats."""
    from bench.calibration import model_and_batches
    from pypace.torch import sweep

    for name in names:
        model, calibration, batches = model_and_batches(name, measured_tokens=2048)
        run = partial(sweep, model, batches, 8, 2, progress=False)
        records = run(arithmetic=SIXTEEN) + run(arithmetic=Fixed(16, 16), calibration=calibration)
        yield [name, *(f"{record['kl']:.1e}, {record['top1']:.2%}" for record in records)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fixed_point", description=__doc__)
    parser.add_argument("models", nargs="*", help="such as distilbert/distilgpt2")
    names = parser.parse_args().models
    print_table("Pieces, stored bits, time | Lines | Quadratics | Cubics", to_a_last_place())
    header = " | ".join(["Last places above the real optimum", *NAMES])
    print_table(header, beside_the_real_optimum())
    print_table("Mean squared error | Domain | 8 lines | 16 lines", narrow_lines())
    if names:
        print_table("KL, top-1 | (16, 11) throughout | Calibrated", models(names))


if __name__ == "__main__":
    main()
