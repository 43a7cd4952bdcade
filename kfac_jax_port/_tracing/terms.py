"""Where the examples' own losses end and their weights begin, in a loss that marks none.

A sum or a mean is a weighting, and so is all that follows one. So is a product with data or a constant before
the first sum. Only the ½ of a square is part of the example's loss, wherever it stands.
"""

import itertools
import math
import operator
from collections.abc import Sequence

from jax.extend import core

from kfac_jax_port._primitives import SUMS, UNCHANGED
from kfac_jax_port._tracing.program import GATHERS, Program, Step, Value, downstream, equations
from kfac_jax_port._tracing.rearrange import static_fill

_SUMS = ("add", "add_any", "sub", "psum", "psum_invariant", "concatenate", "stack")
_MOVES = ("neg", "reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", *UNCHANGED)
_PRODUCTS = ("mul", "div", "select_n", "_where")
_Known = dict[tuple[Value, bool], list[Value] | None]


def example_losses(program: Program) -> list[Value]:
    """The arrays that the loss is a weighted sum of. With one example, that is the loss itself."""
    known: _Known = {}
    for step in program.body.steps:  # in order, so that a long chain of sums needs no deep recursion
        if step.name in _SUMS and not step.outputs[0].shape:
            _summed(step.outputs[0], False, known)
    return _summed(program.loss, False, known) or [_unweighted(program.loss)]


def without_constants(loss: Value) -> Value:
    """One of the `example_losses`, before any number is added that is the same for all examples."""
    found = value = loss
    while (step := value.producer) and len(parts := _before(value)) == 1:
        if step.name in ("add", "sub") and any(x.shape and x.origins for x in step.inputs if x not in parts):
            break
        (value,) = parts
        found = value if step.name in ("add", "sub") else found
    return found


def correction(program: Program, loss: Value) -> float:
    """The factor on `w·g²` where one of the `example_losses` holds a mean, or lacks its ½."""
    is_halved = _has_bare_square(loss) and any(
        _halves(x, loss.tap_shape) for x in downstream(program, [loss]) - {loss}
    )
    return _hidden_divisor(loss) / (2 if is_halved else 1)


def _has_bare_square(loss: Value) -> bool:
    """Whether one of its terms is a square that has no ½ yet."""
    seen, pending = set(), [loss]
    while pending:
        if (value := pending.pop()) in seen or not (step := value.producer) or _halves(value):
            continue
        seen.add(value)
        power = static_fill(step.inputs[1]) if step.name == "pow" else step.params.get("y")
        if power == 2 or step.name == "square" or (step.name == "mul" and step.inputs[0] is step.inputs[1]):
            return True
        if step.name in (*_SUMS, *_MOVES) or step.label in _PRODUCTS:
            pending += _learned(step.inputs[:1] if step.name == "div" else step.inputs)
    return False


def _halves(value: Value, shape: Sequence[int] = ()) -> bool:
    """Whether `value` is half of another, or that over the number of examples in a loss of `shape`."""
    step = value.producer
    if step is None or step.name not in ("mul", "div"):
        return False
    if step.name == "mul":
        divisors = [1 / factor for factor in map(static_fill, step.inputs) if factor]
    else:
        total, count = step.inputs[0].producer, step.inputs[1].producer
        is_product = count is not None and count.name == "mul"  # as in `2 * mask.sum()`
        divisors = [
            x for x in map(static_fill, count.inputs if count and is_product else step.inputs[1:]) if x
        ]
        while total and total.name in _MOVES:
            total = total.inputs[0].producer
        if total and total.name == "reduce_sum":
            terms = math.prod(total.inputs[0].shape[axis] for axis in total.params["axes"])
            divisors = [divisor for divisor in divisors if abs(divisor) != terms]  # a mean
    counts = (1, *itertools.accumulate(shape, operator.mul))
    return any(math.isclose(abs(divisor), 2 * n, rel_tol=1e-6) for divisor in divisors for n in counts)


def _hidden_divisor(loss: Value) -> float:
    """What the means at the end of the call that gives `loss` divide by. Only a few calls are opened."""
    step, divisor, pending = loss.producer, 1.0, 1.0
    if step is None or step.name != "jit":
        return divisor
    (jaxpr,) = core.jaxprs_in_params(step.params)
    result = jaxpr.outvars[step.outputs.index(loss)]
    for eqn in (eqn for eqn in reversed(jaxpr.eqns) if result in eqn.outvars):
        if eqn.primitive.name == "div" and isinstance(eqn.invars[1], core.Literal):
            pending *= abs(float(eqn.invars[1].val))
        elif eqn.primitive.name == "reduce_sum":
            divisor = pending
        elif eqn.primitive.name not in _MOVES:
            break
        result = eqn.invars[0]
    return divisor


def penalizes_rows(loss: Value) -> bool:
    """Whether one of the `example_losses` is a function of each looked-up row by itself, as a norm is."""
    while (step := loss.producer) and (step.name not in GATHERS or step.inputs[0].is_data):
        parts = {*_learned(loss.sources)}
        if len(parts) != 1 or step.name in (*SUMS, *_SUMS):
            return False
        (loss,) = parts
    return loss.holds_rows


def hidden_mean(losses: list[Value]) -> str | None:
    """The operation, if there is one, that takes a mean where it cannot be seen into."""

    def divides(step: Step) -> bool:
        return any(
            eqn.primitive.name == "div" and not eqn.outvars[0].aval.shape for eqn in equations(step.eqn)
        )

    steps = (value.producer for value in losses if value.producer and not value.shape)
    return next((s.label for s in steps if _is_closed_sum(s) and divides(s)), None)


def _learned(values: list[Value]) -> list[Value]:
    return [value for value in values if "params" in value.origins and value.is_data and value.is_float]


def _before(value: Value) -> list[Value]:
    """The values that `value` is a linear function of. There are none if it is not linear."""
    step = value.producer
    if step is None or step.bodies:  # the edge of a scan, a cond or a remat
        return _learned(value.sources)
    learned = _learned(step.inputs)
    if step.label in _PRODUCTS and len(learned) == 1:
        is_divisor = step.name == "div" and learned[0] is step.inputs[1]
        by_parameter = sum("params" in x.origins and x.is_float for x in step.inputs) > 1  # as in `r² / σ²`
        return [] if is_divisor or (by_parameter and value.shape) else learned
    is_linear = step.name in (*_SUMS, *_MOVES) or (step.label in _PRODUCTS[2:] and not value.shape)
    return learned if is_linear else []


def _summed(value: Value, only_means: bool, known: _Known) -> list[Value] | None:
    """The examples' losses that `value` adds up, or None if no sum lies behind it.

    Inside an example, a sum may be part of the model, so with `only_means` a sum alone does not count.
    """
    if (value, only_means) not in known:
        known[value, only_means] = []  # for a scan's carry, which leads back to itself
        known[value, only_means] = _search(value, only_means, known)
    return known[value, only_means]


def _search(value: Value, only_means: bool, known: _Known) -> list[Value] | None:
    step, parts = value.producer, _before(value)
    learned = _learned(step.inputs) if step and not step.bodies else []
    if step and learned and (step.name == "reduce_sum" or _is_weighted_sum(step, learned)):
        inner = _summed(learned[0], only_means, known)
        is_mean = any(map(_is_divided, value.consumers))
        if inner is None and only_means and not is_mean:
            return None
        return inner or [_unweighted(learned[0], step.params["axes"] if value.shape and not is_mean else ())]
    if step and learned and not value.shape:
        if step.name == "dot_general" or _is_closed_sum(step):
            return None if only_means else [value]
        if not parts and len(learned) == 1:  # a function of a mean, such as its root
            return _summed(learned[0], only_means or step.name != "sqrt", known)
    only_means |= bool(value.shape) and len(parts) > 1
    found = {part: _summed(part, only_means, known) for part in parts}
    is_sum = len(parts) > 1 and not only_means  # of scalars, as from a loop in Python
    if not is_sum and all(own is None for own in found.values()):
        return None
    losses = (loss for part, own in found.items() for loss in ([_unweighted(part)] if own is None else own))
    return list(dict.fromkeys(losses))


def _is_weighted_sum(step: Step, learned: list[Value]) -> bool:
    others = [value for value in step.inputs if value not in learned]
    is_product = step.name == "dot_general" and len(others) == 1 and "params" not in others[0].origins
    return is_product and not step.outputs[0].shape


def _is_divided(step: Step) -> bool:
    return step.name == "div" and "params" not in step.inputs[1].origins


def _is_closed_sum(step: Step) -> bool:
    is_closed = not step.bodies and bool(list(core.jaxprs_in_params(step.params)))
    return is_closed and any(value.shape for value in _learned(step.inputs))


def _unweighted(loss: Value, own_axes: Sequence[int] = ()) -> Value:
    """`loss` before data or constants weigh it, or as it is. An example sums it over `own_axes`.

    Data that varies along those, or that multiplies log-probabilities, is a target and no weight.
    """
    found = value = loss
    while (step := value.producer) and len(parts := _before(value)) == 1 and step.name not in _SUMS:
        (value,) = parts
        if step.label in _PRODUCTS and (data := [x for x in step.inputs if x.is_data and x is not value]):
            sizes = (size for x in data for axis, size in enumerate(x.shape) if axis in own_axes)
            if _is_log_probabilities(value) or any(size > 1 for size in sizes):
                break
            found = value
        elif step.label in _PRODUCTS and not any(x.origins for x in step.inputs if x is not value):
            found = value
    return found


def _is_log_probabilities(value: Value) -> bool:
    step = value.producer
    if step is None or len(value.shape) < 2:
        return False
    is_normalized = step.name == "sub" and step.inputs[0].shape != step.inputs[1].shape
    return is_normalized or step.params.get("name", step.name) in ("log", "log_softmax")
