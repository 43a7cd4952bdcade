"""Finding a regression's residuals, and the layers whose outputs must reach its targets."""

from collections.abc import Collection
from typing import NamedTuple

from kfac_jax_port._primitives import MOVES, UNCHANGED
from kfac_jax_port._tracing.program import Program, Step, Value, upstream
from kfac_jax_port._tracing.rearrange import static_fill

_DISTANCES = ("square", "integer_pow", "pow", "abs")
_SCALINGS = ("mul", "div", "neg", "select_n", "_where", "reshape", "squeeze", *UNCHANGED)
_SUMS = ("add", "add_any", "sub", "neg", "reduce_sum", *MOVES, *UNCHANGED)
_RECTIFIERS = ("relu", "softplus", "max")  # which pass a large output on as it is


class Reach(NamedTuple):
    """An output must move by about `(|residual| / gain) ** power` to cancel the residual."""

    residual: Value
    gain: float = 1.0
    power: float = 1.0  # a half for each product of two learned values on the way

    def after(self, gain: float) -> "Reach":
        """Of a value that is first multiplied by `gain`. One below 1 may be a mean's, and is left out."""
        return self._replace(gain=self.gain * max(gain, 1))


def find_reaches(program: Program, layer_outputs: Collection[Value]) -> dict[Value, Reach]:
    """For those of `layer_outputs` that a residual grows in proportion to, or with a power of."""
    useful, found = upstream([program.loss]), dict[Value, Reach]()
    pending = [
        (prediction, Reach(step.outputs[0]))
        for step in program.body.walk()
        if step.name == "sub" and step.outputs[0] in useful and (prediction := _prediction(step))
    ]
    while pending:
        value, reach = pending.pop()
        if value in found:
            continue
        found[value] = reach
        if (step := value.producer) is None or step.bodies:  # the edge of a scan, a cond or a remat
            pending += [(source, reach) for source in _learned(value.sources)]
        elif value not in layer_outputs or step.name in _SUMS:
            pending += _before(step, reach)
    return {value: reach for value, reach in found.items() if value in layer_outputs}


def _learned(values: list[Value]) -> list[Value]:
    return [value for value in values if "params" in value.origins and value.is_float]


def _prediction(difference: Step) -> Value | None:
    """The learned operand, if the other is a target and the loss grows with their distance."""
    learned, pending = _learned(difference.inputs), [difference.outputs[0]]
    if len(learned) != 1 or not all(value.is_data or value in learned for value in difference.inputs):
        return None
    scaled = set(pending)
    while pending:
        for step in pending.pop().consumers:
            # A residual times itself, or the greater of two multiples of it, as in a quantile loss.
            if step.name in _DISTANCES or (step.name in ("mul", "max") and scaled.issuperset(step.inputs)):
                return learned[0]
            if step.label in _SCALINGS and step.outputs[0] not in scaled:
                scaled.add(step.outputs[0])
                pending.append(step.outputs[0])
    return None


def _before(step: Step, reach: Reach) -> list[tuple[Value, Reach]]:
    """The operands that the step's result grows with, each with its own reach."""
    learned = _learned(step.inputs)
    if step.name in ("concatenate", "stack") and learned[1:]:  # heads side by side may have unlike units
        return []
    if step.name in _SUMS or _name(step) in _RECTIFIERS:
        return [(value, reach) for value in learned]
    if step.name in ("mul", "dot_general") and len(learned) == 2:
        return [(value, reach._replace(power=reach.power / 2)) for value in learned]
    if step.name in ("mul", "div") and len(learned) == 1:
        side = step.inputs.index(learned[0])
        if (factor := static_fill(step.inputs[1 - side])) and (step.name, side) != ("div", 1):
            gain = abs(factor if step.name == "mul" else 1 / factor)
            return [(learned[0], reach.after(gain))]
    return []


def _name(step: Step) -> str:
    """The function's, if the step is a call with a custom derivative around a jitted one."""
    inner = step.callee.steps if step.name == "custom_jvp_call" and step.callee else ()
    return inner[0].label if len(inner) == 1 else step.label
