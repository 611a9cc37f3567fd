"""The tangent of a call as a primitive of its own, so that its transpose can be one kernel.

In every other way it is the sum that its operation's rule spells out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from pypace._frameworks.jax.call import Call, Operands
from pypace._frameworks.jax.kernel import KERNELS, bind, new_primitive, result_types
from pypace._ops import Operation

TangentRule = Callable[[Call, Operands, Operands], Any]
"""The tangent of a call's result, from its operands and their tangents that are not zero."""

_tangent = new_primitive("tangent")


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0


def nonzero(call: Call, tangents: Any) -> Operands:
    given = {name: t for name, t in call.named(tangents).items() if not is_zero(t)}
    if given.keys() & {"points", "origins"}:
        name = "partition_points" if "points" in given else "origins"
        raise ValueError(
            f"{name} has no gradient, but one was asked for: differentiate with respect to the "
            f"other arguments only, or pass jax.lax.stop_gradient({name})"
        )
    return given


def fused_tangent(
    call: Call, primals: Any, tangents: Operands, rule: TangentRule, backward: Operation
) -> Any:
    """`rule`'s tangent, which `backward` transposes. Its last input is the cotangent."""
    parameters = {"call": call, "moving": tuple(tangents), "rule": rule, "backward": backward}
    return _tangent.bind(*primals, *tangents.values(), **parameters)[0]


def _spelled_out(*operands: Any, call: Call, moving: Any, rule: TangentRule, **_: Any) -> list[Any]:
    count = len(call.operands)
    tangents = dict(zip(moving, operands[count:], strict=True))
    return [rule(call, call.named(operands[:count]), tangents)]


def jvp_through(
    function: Callable[..., list[Any]], primals: Any, tangents: Any, **given: Any
) -> Any:
    """A primitive's rule for `jvp`, from a differentiable function that gives the same results."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}

    def of_moving(values: dict[int, Any]) -> list[Any]:
        return function(*(values.get(i, primal) for i, primal in enumerate(primals)), **given)

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _batch(operands: Any, dims: Any, **parameters: Any) -> Any:
    return jax.vmap(functools.partial(_spelled_out, **parameters), tuple(dims))(*operands), [0]


def _transpose(
    cotangents: Any, *operands: Any, call: Call, moving: Any, backward: Operation, **_: Any
) -> list[Any]:
    count, (cotangent,) = len(call.operands), cotangents
    if is_zero(cotangent):
        return [None] * len(operands)
    inputs = call.named(operands[:count]) | {backward.inputs[-1]: cotangent}
    gradients = bind(call._replace(operation=backward), inputs)
    pairs = zip(moving, operands[count:], strict=True)
    return [None] * count + [gradients[n] if ad.is_undefined_primal(t) else None for n, t in pairs]


def define_backward(backward: Operation, forward: Operation, rule: TangentRule) -> None:
    """Gives a backward kernel its own derivatives, as those of the transpose of `rule`."""

    def split(call: Call, operands: Any) -> tuple[Call, Operands, Any]:
        inputs = call.named(operands)
        cotangent = inputs.pop("grad_out")
        return call._replace(operation=forward, operands=tuple(inputs)), inputs, cotangent

    def spelled_out(*operands: Any, call: Call) -> list[Any]:
        forward_call, inputs, cotangent = split(call, operands)
        tangent = functools.partial(rule, forward_call, inputs)
        (gradients,) = jax.vjp(tangent, {n: inputs[n] for n in call.results})[1](cotangent)
        return [gradients[name] for name in call.results]

    def transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
        forward_call, inputs, _ = split(call, operands)
        if any(map(ad.is_undefined_primal, inputs.values())):
            raise ValueError("a gradient can be transposed only with respect to its cotangent")
        given = zip(call.results, cotangents, strict=True)
        tangents = {name: cotangent for name, cotangent in given if not is_zero(cotangent)}
        result = rule(forward_call, inputs, tangents) if tangents else None
        return [result if name == "grad_out" else None for name in call.operands]

    ad.primitive_jvps[KERNELS[backward]] = functools.partial(jvp_through, spelled_out)
    ad.primitive_transposes[KERNELS[backward]] = transpose


_tangent.def_abstract_eval(result_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_spelled_out))
batching.primitive_batchers[_tangent] = _batch
ad.primitive_jvps[_tangent] = functools.partial(jvp_through, _spelled_out)
ad.primitive_transposes[_tangent] = _transpose
