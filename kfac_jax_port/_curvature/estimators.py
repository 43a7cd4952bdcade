"""The backward passes whose cotangents make the output factors."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._rows import scramble
from kfac_jax_port._tracing import Program, Step, Value
from kfac_jax_port._tracing.evaluate import Values, evaluate, zeros
from kfac_jax_port._tracing.linear import widened
from kfac_jax_port._tracing.objective import reduction
from kfac_jax_port._trees import PyTree

_EXHAUSTIVE = 256  # up to this many predictions, "exact" gives each a pass of its own
Reduce = Callable[[list[Any], list[Any]], PyTree]  # from taps and cotangents to terms of a sum


class Passes(NamedTuple):
    taps: list[Any]
    totals: PyTree
    noise: list[Any]  # by marked loss: the squared size of a gradient that is all rounding error, over ε²


def example_count(program: Program) -> jax.Array:
    """What the loss's mean divides by, on all devices together."""
    (size, divisor, spans_devices), axis_name = reduction(program), program.axis_name
    count = jnp.float32(size) if divisor is None else widened(evaluate(program, [divisor], {})[divisor])
    if axis_name is None or spans_devices:
        return count
    mean = placement.sum_across(count * placement.share_of_mean(count, axis_name), axis_name)
    return mean * jax.lax.axis_size(axis_name)


def _loss_cotangents(program: Program, probed: Sequence[Value], tapped: Sequence[Value]) -> tuple[Any, Any]:
    def run(probes: list[Any]) -> tuple[jax.Array, list[Any]]:
        taps = evaluate(program, [program.loss, *tapped], dict(zip(probed, probes, strict=True)))
        loss = taps[program.loss]
        return loss * placement.share_of_mean(loss, program.axis_name), [taps[value] for value in tapped]

    return jax.grad(run, has_aux=True)([zeros(value) for value in probed])


def example_weights(program: Program) -> list[jax.Array]:
    """For each marked loss, the weight of each of its terms: from a mean, a mask or anything else."""
    cotangents, _ = _loss_cotangents(program, [step.outputs[0] for step in program.marks], ())
    return [abs(widened(cotangent)) for cotangent in cotangents]


def untagged(program: Program, probed: Sequence[Value], tapped: Sequence[Value], reduce: Reduce) -> Passes:
    """The loss's own cotangents. In a mean over N, each has the weight 1/N, and should have its root."""
    cotangents, taps = _loss_cotangents(program, probed, tapped)
    root = jnp.sqrt(example_count(program))
    return Passes(taps, reduce(taps, [widened(cotangent) * root for cotangent in cotangents]), [])


def tagged(
    program: Program, probed: list[Value], tapped: list[Value], reduce: Reduce, estimator: str, seed: Any
) -> Passes:
    """Cotangents that start at the marked losses, each example's scaled by the root of its weight."""
    marks, weights, axis_name = program.marks, example_weights(program), program.axis_name
    starts = [step.inputs[estimator != "empirical"] for step in marks]
    scales = [step.inputs[2] for step in marks]

    def run(probes: list[Any]) -> tuple[Any, Any]:
        taps: Values = evaluate(program, [*starts, *scales, *tapped], dict(zip(probed, probes, strict=True)))
        return [taps[v] for v in starts], ([taps[v] for v in scales], [taps[v] for v in tapped])

    outputs, pull_back, (scale_values, taps) = jax.vjp(run, [zeros(value) for value in probed], has_aux=True)

    def one_pass(seeds: Sequence[jax.Array]) -> PyTree:
        return reduce(taps, pull_back([s.astype(o.dtype) for s, o in zip(seeds, outputs, strict=True)])[0])

    if estimator == "empirical":
        totals = one_pass([jnp.sqrt(weight) for weight in weights])
        return Passes(taps, totals, _noise(program, weights, [None] * len(marks)))
    weights = [weight * abs(scale) for weight, scale in zip(weights, scale_values, strict=True)]
    signs = [_signs(*pair, seed + i, axis_name) for i, pair in enumerate(zip(marks, outputs, strict=True))]

    def along(chosen: Sequence[Any]) -> PyTree:
        return one_pass([_root(*own) for own in zip(marks, outputs, weights, signs, chosen, strict=True)])

    if estimator == "sampled":
        totals = along([True] * len(marks))
    else:
        few = sum(o.size for o in outputs) <= _EXHAUSTIVE
        slots, count = _slots(marks, outputs, few or not set(probed).isdisjoint(program.body.inputs))

        def column(index: Any) -> PyTree:
            return along([slot == index for slot in slots])

        totals = jax.lax.fori_loop(
            1, count, lambda i, total: jax.tree.map(operator.add, total, column(i)), column(0)
        )
    return Passes(taps, totals, _noise(program, weights, outputs))


def _root(step: Step, prediction: jax.Array, weight: jax.Array, signs: jax.Array, chosen: Any) -> jax.Array:
    """`S·v`, where `SSᵀ` is the weighted loss's Hessian in the prediction, and `v` holds the chosen signs."""
    prediction, root = widened(prediction), jnp.sqrt(weight)
    if step.params["distribution"] == "normal":
        return root * jnp.where(chosen, signs, 0)
    if step.params["distribution"] == "bernoulli":
        value = signs * jnp.sqrt(jax.nn.sigmoid(prediction) * jax.nn.sigmoid(-prediction))
        return jnp.where(chosen & (root > 0), root * value, 0)
    nothing = jnp.zeros_like(prediction, bool)  # on an explicit mesh, a choice must be sharded like its cases
    signs, chosen = signs + nothing, chosen | nothing
    # A product with the signs would keep them in a third array of the logits' size; copysign is fused.
    top = prediction.max(-1, keepdims=True)
    halves = jnp.copysign(jnp.exp((prediction - jnp.where(top == -jnp.inf, 0, top)) / 2), signs)
    roots = halves * jax.lax.rsqrt(jnp.maximum(jnp.sum(halves * halves, -1, keepdims=True), 1))  # ±√p
    own = jnp.where(chosen, roots, 0)
    value = own - roots * roots * own.sum(-1, keepdims=True)
    return jnp.where(root[..., None] > 0, root[..., None] * value, 0)


def _example_axis(step: Step) -> int | None:
    loss = step.outputs[0]
    return len(loss.body.loops) if loss.shape else None


def _signs(step: Step, prediction: jax.Array, seed: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Random signs: the least noisy sample of unit covariance.

    They are a hash of each entry's place in the whole batch, so they do not depend on the devices.
    """
    bits = scramble(seed.astype(jnp.uint32))
    for axis, size in enumerate(prediction.shape):
        shape = [size if other == axis else 1 for other in range(prediction.ndim)]
        place = jnp.arange(size, dtype=jnp.uint32).reshape(shape)
        if axis_name is not None and axis == _example_axis(step):
            place += jax.lax.axis_index(axis_name).astype(jnp.uint32) * size
        bits = scramble(bits + place)
    return jnp.where(bits >> 31, jnp.float32(1), jnp.float32(-1))


def _slots(marks: list[Step], predictions: list[jax.Array], exhaustive: bool) -> tuple[list[Any], int]:
    """The pass that each prediction is in, and the number of passes. Examples share their passes."""
    slots, count = [], 0
    for step, prediction in zip(marks, predictions, strict=True):
        shared = None if exhaustive else _example_axis(step)
        shape = [1 if axis == shared else size for axis, size in enumerate(prediction.shape)]
        slots.append(count + jnp.arange(math.prod(shape)).reshape(shape))
        count += math.prod(shape)
    return slots, count


def _noise(program: Program, weights: Sequence[jax.Array], predictions: Sequence[Any]) -> list[Any]:
    """The total weight of the examples. A residual's rounding error grows with the prediction, too."""
    totals = []
    for step, weight, prediction in zip(program.marks, weights, predictions, strict=True):
        distribution, shape = step.params["distribution"], step.outputs[0].shape
        terms = 1 if distribution == "categorical" else math.prod(shape[1:])
        total = placement.sum_across(weight.sum() / terms, program.axis_name)
        if prediction is not None and distribution == "normal":
            # Of heads that lie side by side the smallest counts, or a huge one would freeze the rest.
            rows = tuple(range(weight.ndim - (len(shape) > 1)))
            sums = jnp.where(weight > 0, weight * widened(prediction) ** 2, 0).sum(rows), weight.sum(rows)
            squares, weights_of_columns = placement.sum_across(sums, program.axis_name)
            means = factors.ratio(squares, weights_of_columns)
            total *= jnp.where(weights_of_columns > 0, means, means.max()).min()
        totals.append(total)
    return totals
