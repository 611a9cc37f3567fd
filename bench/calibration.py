"""Minimax and calibrated tables side by side on a pretrained language model, as a Markdown table.

It calibrates on the Python language reference and measures on Python's licence, both of which ship
with the interpreter. Everything is approximated, and the model is in float32.
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from pypace.torch import calibrate, sweep

LENGTH = 256
FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"pieces": [4, 8], "degree": [1, 2]},
    "PACE": {"pieces": 8, "degree": [1, 2], "arithmetic": "pace", "dtype": ["float16", "bfloat16"]},
}


def batches_of(text: str, count: int, tokenizer: Any, device: torch.device) -> list[torch.Tensor]:
    tokens = tokenizer(" ".join(text.split()), verbose=False).input_ids[:count]
    return list(torch.tensor(tokens, device=device).view(-1, 1, LENGTH))


def model_and_batches(name: str, measured_tokens: int) -> tuple[Any, Any, Any]:
    """The model, the batches to calibrate it on, and those to measure it on."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = model.float().eval().to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = " ".join(topics[key] for key in ("objects", "execmodel", "exceptions"))
    calibration = batches_of(reference, 2048, tokenizer, model.device)
    licence = Path(os.__file__).with_name("LICENSE.txt").read_text(encoding="utf-8")
    return model, calibration, batches_of(licence, measured_tokens, tokenizer, model.device)


def time_in_passes(model: Any, batches: list[torch.Tensor]) -> str:
    """The time of `calibrate`, beside that of a forward and backward pass over its batches."""
    start = time.process_time()
    for batch in batches:
        model(batch, labels=batch).loss.backward()
    model.zero_grad()
    middle = time.process_time()
    calibrate(model, batches, progress=False)
    seconds, one_pass = time.process_time() - middle, middle - start
    return (
        f"calibrate takes {seconds:.1f} s, or {seconds / one_pass:.1f} passes of {one_pass:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.calibration", description=__doc__)
    parser.add_argument("model", help="such as distilbert/distilgpt2")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--time", action="store_true", help="also time calibrate, in CPU seconds")
    options = parser.parse_args()

    model, calibration, batches = model_and_batches(options.model, measured_tokens=1024)

    print("| Format | Pieces | Degree | Minimax KL | Calibrated KL | Times lower |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.formats:
        minimax, calibrated = (
            sweep(model, batches, calibration=data, progress=False, **FORMATS[name])
            for data in (None, calibration)
        )
        for before, after in zip(minimax, calibrated, strict=True):
            label = f"{name} {before.get('dtype', '')}".strip()
            sizes = f"{label} | {before['pieces']} | {before['degree']}"
            ratio = before["kl"] / after["kl"]
            print(f"| {sizes} | {before['kl']:.1e} | {after['kl']:.1e} | {ratio:.1f} |", flush=True)
    if options.time:
        print(time_in_passes(model, calibration))


if __name__ == "__main__":
    main()
