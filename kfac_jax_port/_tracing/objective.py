"""The shape of an objective: which values belong to the model, and what its mean divides by."""

import itertools
import math
import operator
from typing import NamedTuple

from kfac_jax_port._primitives import LINEAR, UNCHANGED
from kfac_jax_port._tracing.program import Program, Step, Value, upstream
from kfac_jax_port._tracing.rearrange import static_scalar

_SCALAR_ARITHMETIC = ("add", "add_any", "sub", "mul", "div", "neg", "psum", "psum_invariant", *UNCHANGED)


def model_values(program: Program) -> set[Value]:
    """The values that meet the data on their way to the loss. A penalty's meet only the scalar loss."""
    useful = upstream([program.loss])
    return upstream(
        value
        for step in program.body.walk()
        for value in step.outputs
        if value in useful and value.is_data and not step.bodies
        if not _combines_scalars(step)
    )


def _combines_scalars(step: Step) -> bool:
    """Whether it is arithmetic on scalars, or on a list of them, as in `jnp.array([loss, penalty]).sum()`."""
    pending, seen = [step], set[Value]()
    while pending:
        step = pending.pop()
        arrays = [value for value in step.inputs if value.shape and value.origins and value not in seen]
        is_linear = step.name in LINEAR or step.label in (*_SCALAR_ARITHMETIC, "_where")
        if not is_linear or not all(value.producer for value in arrays):
            return False
        seen.update(arrays)
        pending += [value.producer for value in arrays if value.producer]
    return True


def loss_terms(program: Program) -> list[set[Value]]:
    """For each term of the loss that depends on the data, the values that it depends on."""
    terms, pending, seen = [], [program.loss], set()
    while pending:
        if (value := pending.pop()) in seen or not value.is_data:
            continue
        seen.add(value)
        step = value.producer
        learned = [x for x in step.inputs if "params" in x.origins] if step else []
        is_linear = step and (step.name in (*_SCALAR_ARITHMETIC, "reduce_sum") or _combines_scalars(step))
        if is_linear and step and (len(learned) == 1 or step.name not in ("mul", "div")):
            pending += learned
        else:
            terms.append(upstream([value]))
    return terms


class Reduction(NamedTuple):
    """How per-example losses become one."""

    size: int  # of the array that is summed
    divisor: Value | None  # None for a sum, or for a product with one over `size`
    spans_devices: bool = False
    is_mean: bool = False


def reduction(program: Program) -> Reduction:
    """The reduction of the objective's largest term that depends on parameters and data."""
    found = [Reduction(1, None)]
    pending: list[tuple[Value, tuple[Value, ...], tuple[float, ...], bool]] = [(program.loss, (), (), False)]
    seen, batches = set(), {value.shape[0] for value in program.body.inputs if _is_batch(value)}
    while pending:
        value, divisors, multipliers, spans = pending.pop()
        step = value.producer
        if step is None or value in seen or "params" not in value.origins or not value.is_data:
            continue
        seen.add(value)
        if step.name not in _SCALAR_ARITHMETIC and _combines_scalars(step):
            pending += [(source, divisors, multipliers, spans) for source in step.inputs]
        elif step.name == "reduce_sum" and _sums_examples(step.inputs[0], batches):  # as in `mean(0).sum()`
            pending.append((step.inputs[0], (), (), spans))
        elif step.name == "reduce_sum":
            shape = step.inputs[0].shape[: max(step.params["axes"], default=0) + 1]
            counts = list(itertools.accumulate(shape, operator.mul))
            # Dividing by a constant that is no count of examples, as in `sum() / 2`, makes no mean.
            divisor = next((d for d in divisors if _is_count(d, counts)), None)
            inverse = any(
                math.isclose(abs(m) * n, 1, rel_tol=1e-6) for m in multipliers for n in counts if n > 2
            )
            spans = spans and bool(divisors and divisors[0].origins)
            found.append(Reduction(math.prod(shape), divisor, spans, inverse or divisor is not None))
        elif step.name == "div" and "params" not in step.inputs[1].origins:
            own = () if step.inputs[1].shape else (step.inputs[1],)
            pending.append((step.inputs[0], (*own, *divisors), multipliers, False))
        elif step.name in _SCALAR_ARITHMETIC:
            spans = spans or step.name.startswith("psum")
            multipliers += tuple(static_scalar(x) or 0 for x in step.inputs if step.name == "mul")
            pending += [(source, divisors, multipliers, spans) for source in step.inputs]
    return max(reversed(found), key=lambda candidate: candidate.size)


def _is_count(divisor: Value, counts: list[int]) -> bool:
    """Keras's mean divides by the traced product of a shape."""
    is_product = any(x.producer and x.producer.name == "reduce_prod" for x in upstream([divisor]))
    return bool(divisor.origins) or is_product or abs(static_scalar(divisor) or 0) in counts


def _is_batch(value: Value) -> bool:
    return "batch" in value.origins and bool(value.shape)


def _sums_examples(value: Value, batches: set[int]) -> bool:
    """Whether `value` is a sum or a mean over a first axis as long as the batch."""
    step = value.producer
    if step is not None and step.name == "div" and not step.inputs[1].shape:
        step = step.inputs[0].producer
    if step is None or step.name != "reduce_sum":
        return False
    return 0 in step.params["axes"] and step.inputs[0].shape[0] in batches
