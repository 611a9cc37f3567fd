"""From a language model to calibrated tables for the PACE unit: a recipe, and each table's words.

Without arguments it runs a tiny random GPT-2. `--model distilbert/distilgpt2` downloads that one.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from approximate_transformer import load

import pypace
from pypace.torch import Recipe, approximate, calibrate, convert


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> float:
    """The mean KL divergence from the exact model's distribution, in nats."""
    log_p, log_q = (values.double().log_softmax(-1) for values in (exact, logits))
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model's name or folder")
    parser.add_argument("--pieces", type=int, default=8)
    parser.add_argument("--degree", type=int, default=1)
    parser.add_argument("--unit", default="float16", help="the unit's format")
    parser.add_argument("--output", type=Path, default=Path("calibrated"), help="a folder")
    options = parser.parse_args()

    model, tokens = load(options.model)
    calibration, other = tokens[:-1].split(1), tokens[-1:]
    size = {"pieces": options.pieces, "degree": options.degree}
    size |= {"arithmetic": "pace", "dtype": options.unit}
    recipe = calibrate(model, calibration, **size)
    options.output.mkdir(exist_ok=True)
    recipe.save(options.output / "recipe.json")

    with torch.no_grad():
        exact = model(other).logits
        with approximate(model, **size) as report:
            print(f"KL with minimax tables:    {divergence(exact, model(other).logits):.1e}")
        convert(model, Recipe.load(options.output / "recipe.json"))
        print(f"KL with calibrated tables: {divergence(exact, model(other).logits):.1e}")

    for function in report.used_tables:
        words = pypace.hardware.to_words(recipe.table(function))
        np.savetxt(path := options.output / f"{function}.hex", words, fmt="%08x")
        print(f"{path}: {len(words)} words")


if __name__ == "__main__":
    main()
