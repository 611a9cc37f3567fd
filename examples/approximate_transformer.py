"""How few pieces, of how low a degree, can a language model bear?

Without arguments it runs a tiny random GPT-2. `--model distilbert/distilgpt2` downloads that one.
The text is the Python language reference that ships with the interpreter.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import transformers

from pypace.torch import approximate, sweep

ROWS, LENGTH = 8, 256


def load(name: str | None) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model in float32, and (ROWS, LENGTH) tokens."""
    text = " ".join(" ".join(topics[key] for key in ("objects", "execmodel", "exceptions")).split())
    if name is None:
        torch.manual_seed(0)
        sizes = {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return model.eval(), torch.tensor(tokens[: ROWS * LENGTH]).view(ROWS, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model's name or folder")
    parser.add_argument("--pieces", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--degree", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kinds", nargs="+", default=["all"])
    parser.add_argument("--unit", help="run on the PACE hardware's numbers in this dtype")
    parser.add_argument("--plot", help="where to save a plot")
    options = parser.parse_args()

    model, tokens = load(options.model)
    if torch.cuda.is_available():
        model, tokens = model.cuda(), tokens.cuda()
    with approximate(model, pieces=16, degree=2) as report, torch.no_grad():
        model(tokens[:1])
    print(report)

    records = sweep(
        model,
        [{"input_ids": rows, "labels": rows} for rows in tokens.split(2)],
        options.pieces,
        options.degree,
        kinds=options.kinds,
        arithmetic="pace" if options.unit else "wide",
        dtype=options.unit,
    )
    print("pieces  degree  kinds        KL        top-1     perplexity")
    line = "{pieces:6}  {degree:6}  {kinds:10}  {kl:8.1e}  {top1:8.2%}  {change:+11.3%}"
    for record in records:
        print(line.format(**record, change=math.expm1(record["loss_change"])))
    if options.plot:
        records.plot().savefig(options.plot)


if __name__ == "__main__":
    main()
