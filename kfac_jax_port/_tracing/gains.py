"""How far a parameter that is in no layer moves the values that it meets, as `t` does in `logits / t`."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._tracing.evaluate import evaluate, zeros
from kfac_jax_port._tracing.linear import widened
from kfac_jax_port._tracing.meetings import Meetings, find_meetings
from kfac_jax_port._tracing.program import Program, Step, Value
from kfac_jax_port._tracing.terms import example_losses
from kfac_jax_port._trees import Leaves

_MASKED = -1e4  # a logit at or below this is a mask, whose size means nothing
_ARITHMETIC = ("mul", "div", "add", "sub", "neg", "square", "integer_pow", "abs", "convert_element_type")


def squared_gains(program: Program, names: Iterable[str]) -> Leaves:
    """For those that meet the data elementwise: the mean squared change there, for a unit of each entry.

    They are measured on every step, since a temperature's changes as fast as the temperature does.
    """
    found = {name: find_meetings(program, program.params[name]) for name in names}
    return {name: _squared_gain(program, program.params[name], x) for name, x in found.items() if x.steps}


def _weighs_a_loss(value: Value, losses: list[Value]) -> bool:
    """Whether only arithmetic with no target lies between `value` and the `losses`, as in `(r/σ)²`."""
    return value in losses or (
        bool(value.consumers)
        and all(
            step.name in _ARITHMETIC
            and not any(x.is_data and "params" not in x.origins for x in step.inputs)
            and _weighs_a_loss(step.outputs[0], losses)
            for step in value.consumers
        )
    )


def _squared_gain(program: Program, parameter: Value, meetings: Meetings) -> jax.Array:
    losses = example_losses(program)
    is_in_loss = not program.marks and all(_weighs_a_loss(step.outputs[0], losses) for step in meetings.steps)
    operands = [value for step in meetings.steps for value in step.inputs]
    data = evaluate(program, [value for value in operands if "batch" in value.origins], {})
    data = {value: jnp.where(jnp.isfinite(x) & (x > _MASKED), x, 0) for value, x in data.items()}

    def result(step: Step, values: dict[Value, Any]) -> jax.Array:
        return step.eqn.primitive.bind(*(values[value] for value in step.inputs), **step.params)

    def results(change: jax.Array) -> list[jax.Array]:
        if is_in_loss:  # where it meets the data depends on how the loss is written, and the loss does not
            return [widened(x) for x in evaluate(program, losses, {parameter: change}).values()]
        weights = [*(value for value in operands if value not in data), *meetings.divisors]
        values = data | evaluate(program, weights, {parameter: change})
        # A divisor's relative change counts too, so that no step takes it through zero.
        relative = [jnp.log(abs(values[value])) for value in meetings.divisors]
        return [widened(x) for x in (*(result(step, values) for step in meetings.steps), *relative)]

    def weighted(change: jax.Array) -> jax.Array:
        rows = max(change.size / math.prod(parameter.shape), 1)
        return jnp.nan_to_num(change, posinf=0, neginf=0) * placement.share_of_mean(change, axis) / rows

    # Each result depends on one entry, so the row sums of JᵀJ are its diagonal.
    (_, forward), axis = jax.linearize(results, zeros(parameter)), program.axis_name
    changes = [weighted(change) for change in forward(zeros(parameter) + 1)]
    (squares,) = jax.linear_transpose(forward, zeros(parameter))(changes)
    return jnp.nan_to_num(abs(widened(placement.sum_across(squares, axis))))
