"""Where a function of a parameter, such as `exp(s)`, meets the data in a product, a quotient or a sum."""

from typing import NamedTuple

from kfac_jax_port._primitives import primitive_name
from kfac_jax_port._tracing.program import Program, Step, Value, equations, upstream

_ELEMENTWISE = ("mul", "div", "add", "sub")
_CLOSED = ("custom_vjp_call", "call_hi_primitive", "while", "shard_map")  # may have no forward derivative


class Meetings(NamedTuple):
    steps: list[Step]
    divisors: list[Value]  # the functions of the parameter that something is divided by


def has_forward_derivative(program: Program) -> bool:
    return not any(
        primitive_name(eqn) in _CLOSED for step in program.body.steps for eqn in equations(step.eqn)
    )


def find_meetings(program: Program, parameter: Value) -> Meetings:
    """Those outside loops and branches. Weighing the losses themselves is no use in the model."""
    predictions = upstream(mark.inputs[1] for mark in program.marks)
    model = predictions if parameter in predictions else upstream([program.loss])
    found, reached = Meetings([], []), {parameter}
    for step in program.body.steps:
        if reached.isdisjoint(step.inputs) or model.isdisjoint(step.written):
            continue
        if "batch" not in step.written[0].origins:
            if step.bodies or step.name in _CLOSED or any(value.is_mutable for value in step.written):
                return Meetings([], [])
            reached.update(value for value in step.outputs if value.has_gradient)
        elif step.name in _ELEMENTWISE and step.outputs[0].shape and step.outputs[0].is_float:
            found.steps.append(step)
        is_inverse = step.name == "rsqrt" or (step.name == "integer_pow" and step.params["y"] < 0)
        if (is_inverse or step.name == "div") and step.inputs[-1] in reached:
            found.divisors.append(step.inputs[-1])
    return found
