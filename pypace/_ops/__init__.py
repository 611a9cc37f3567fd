"""The operations. docs/architecture.md says how to add one."""

from pypace._ops.operation import DEFAULTS, Operation, Options

__all__ = ["DEFAULTS", "Operation", "Options"]

EVALUATE = Operation("evaluate", "evaluate", ("table",), ("x", "gate"), workspace="PACE_EVALUATE")
"""The table's derivative of the given order at x, times the gate."""

_GRADIENT = "gradient", ("table",), ("x", "gate")

SUM_TERMS = Operation("sum_terms", *_GRADIENT, (None, "coeffs"), workspace="PACE_GRADIENT_COEFFS")
"""The gradient of the sum of `EVALUATE` for the coefficients, which it does not read."""

DIFFERENTIATE = Operation(
    "differentiate", *_GRADIENT, ("x", "coeffs"), workspace="PACE_GRADIENT_COEFFS"
)
"""That sum's gradients for x and for the coefficients, in one pass."""

SOFTMAX = Operation(
    "softmax", "softmax", ("exp", "reciprocal"), ("x",), scalars=("axis",), on_rows=True
)
LAYER_NORM = Operation(
    "layer_norm", "layer_norm", ("rsqrt",), ("x", "weight", "bias"), scalars=("eps",), on_rows=True
)
RMS_NORM = Operation(
    "rms_norm", "rms_norm", ("rsqrt",), ("x", "weight"), scalars=("eps",), on_rows=True
)

EVALUATE_BACKWARD = EVALUATE.backward("PACE_EVALUATE")
BACKWARD = {
    EVALUATE: EVALUATE_BACKWARD,
    SOFTMAX: SOFTMAX.backward(),
    LAYER_NORM: LAYER_NORM.backward("PACE_NORM_BACKWARD"),
    RMS_NORM: RMS_NORM.backward("PACE_NORM_BACKWARD"),
}
"""The one kernel that gives each operation's gradients for all of its inputs."""

OPERATIONS = *BACKWARD, *BACKWARD.values(), SUM_TERMS, DIFFERENTIATE
