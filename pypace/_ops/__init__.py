"""The operations. docs/architecture.md says how to add one."""

from dataclasses import replace
from typing import NamedTuple

from pypace._ops.operation import DEFAULTS, Operation, Options

__all__ = ["DEFAULTS", "Operation", "Options"]


class Family(NamedTuple):
    """An evaluation, and the gradients of its sum that the frameworks' rules are made of."""

    evaluate: Operation
    """The table's derivative of the given order at x, times the gate."""
    sum_terms: Operation
    """The gradient for the coefficients, which it does not read."""
    differentiate: Operation
    """The gradients for x and for the coefficients, in one pass."""


def _family(suffix: str, column_use: str, gate: str = "gate") -> Family:
    evaluate = Operation(f"evaluate{suffix}", "evaluate", ("table",), ("x", "gate"))
    evaluate = replace(evaluate, workspace="PACE_EVALUATE", column_use=column_use)
    sums = replace(
        evaluate, function="gradient", inputs=("x", gate), workspace="PACE_GRADIENT_COEFFS"
    )
    return Family(
        replace(evaluate, results=("values",)) if evaluate.has_values else evaluate,
        replace(sums, name=f"sum_terms{suffix}", results=(None, "coeffs")),
        replace(sums, name=f"differentiate{suffix}", results=("x", "coeffs")),
    )


SCALAR = _family("", "PACE_SCALAR")
CHANNELS = _family("_channels", "PACE_ALONG_AXIS")
VALUES = _family("_values", "PACE_VALUES", "grad_out")
EVALUATE = SCALAR.evaluate

SUM_SLOPES = replace(
    VALUES.differentiate, name="sum_slopes", results=("x", None), workspace="PACE_EVALUATE"
)
"""The gradient of vector values for x alone."""

SOFTMAX = Operation(
    "softmax", "softmax", ("exp", "reciprocal"), ("x",), scalars=("axis",), on_rows=True
)
LAYER_NORM = Operation(
    "layer_norm", "layer_norm", ("rsqrt",), ("x", "weight", "bias"), scalars=("eps",), on_rows=True
)
RMS_NORM = Operation(
    "rms_norm", "rms_norm", ("rsqrt",), ("x", "weight"), scalars=("eps",), on_rows=True
)

BACKWARD = {
    EVALUATE: EVALUATE.backward("PACE_EVALUATE"),
    SOFTMAX: SOFTMAX.backward(),
    LAYER_NORM: LAYER_NORM.backward("PACE_NORM_BACKWARD"),
    RMS_NORM: RMS_NORM.backward("PACE_NORM_BACKWARD"),
}
"""The one kernel that gives each operation's gradients for all of its inputs."""

OPERATIONS = {
    operation.name: operation
    for operation in (*SCALAR, *CHANNELS, *VALUES, SUM_SLOPES, *BACKWARD, *BACKWARD.values())
}


def operation_named(name: str) -> Operation:
    return OPERATIONS[name]
