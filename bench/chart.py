"""A chart of the `evaluate` suite."""

from pathlib import Path

import numpy as np
from matplotlib import figure

from bench.results import Results

SUBJECTS = {
    "Table": "pypace",
    "compile": "torch.compile",
    "triton": "Triton",
    "jax": "JAX jit",
    "cupyx": "cupyx PPoly",
    "eager": "PyTorch eager",
}


def draw(results: Results, path: Path) -> None:
    ratios = {
        (each.case, each.subject): each.ratio
        for each in results.figures
        if (each.suite, each.baseline) == ("evaluate", "copy")
    }
    cases = list(dict.fromkeys(case for case, _ in ratios))
    if not cases:
        raise ValueError("there is nothing to draw: run the `evaluate` suite")
    chart = figure.Figure(figsize=(10, 3.8), layout="constrained")
    axes, places, width = chart.subplots(), np.arange(len(cases)), 0.85 / len(SUBJECTS)
    for index, (subject, label) in enumerate(SUBJECTS.items()):
        heights = [ratios.get((case, subject), np.nan) for case in cases]
        axes.bar(places + (index - (len(SUBJECTS) - 1) / 2) * width, heights, width, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.set_ylim(bottom=0.5)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(places, [case.replace(" ", "\n") for case in cases])
    axes.set(xlabel="dtype, pieces x degree", ylabel="time / a device copy's")
    axes.set_title(results.machine.get("GPU", ""))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    chart.savefig(path, dpi=90)
