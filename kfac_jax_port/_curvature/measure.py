"""One batch's statistics for every block that has any."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax.tree import cast

from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import Activations, OutputMoment
from kfac_jax_port._curvature.estimators import Estimator, Passes, as_if_a_mean
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._rules.base import MeasuredRule
from kfac_jax_port._tracing import upstream
from kfac_jax_port._tracing.meetings import has_forward_derivative


class Measurement(NamedTuple):
    statistics: dict[str, Any]  # by block, from its rule's `observe`
    outputs: dict[str, Any]  # and from `observe_outputs`
    noise: dict[str, jax.Array]  # by block, for each group; see `BlockHistory`


def measure(plan: Plan, seed: jax.Array, true_scale: bool, part: Any = 0) -> Measurement:
    """Runs the model forward and backward, once for each estimator.

    Without `true_scale`, a constant factor on the statistics does not matter, which saves some work.
    """
    result, program, alike = Measurement({}, {}, {}), plan.program, collections.defaultdict(list)
    for rule in plan.rules:
        if isinstance(rule, MeasuredRule):
            alike[rule.block.estimator, _needs_examples_apart(plan, rule, true_scale)].append(rule)
    for (name, apart), rules in sorted(alike.items()):
        estimator = Estimator(program, name, seed, apart, part)
        if plan.one_batch and apart and _is_quicker_forward(plan, rules, estimator):
            for rule in rules:
                squares = estimator.squares_by_entry(program.params[rule.name])
                result.statistics[rule.name] = OutputMoment(squares[None])
        elif name == "untagged" and not true_scale:
            _measure(plan, rules, functools.partial(as_if_a_mean, program), into=result)
        else:
            _measure(plan, rules, estimator.passes, into=result)
    return result


def _needs_examples_apart(plan: Plan, rule: MeasuredRule, true_scale: bool) -> bool:
    """A probe on a value that all examples share gets the sum of their cotangents, and not each one's.

    Random signs make the square of that sum right on average, which will do for a layer or over many steps.
    """
    program, outputs = plan.program, [layer.output for layer in plan.layers[rule.name]]
    has_no_signs = rule.block.estimator in ("empirical", "untagged")
    if program.params[rule.name] in outputs:
        return plan.one_batch or rule.block.estimator == "exact" or (has_no_signs and true_scale)
    data = "batch" if "batch" in program.loss.origins else "arrays"
    return plan.one_batch and has_no_signs and any(data not in output.origins for output in outputs)


def _is_quicker_forward(plan: Plan, rules: list[MeasuredRule], estimator: Estimator) -> bool:
    """For a few numbers that are in no layer, such as a temperature."""
    blocks = [rule.block for rule in rules]
    if any(block.layer != "unknown" or block.output_full for block in blocks):
        return False
    entries = sum(math.prod(block.shape) for block in blocks)
    return entries < estimator.number_of_passes and has_forward_derivative(plan.program)


def _measure(plan: Plan, rules: list[MeasuredRule], run: Callable[..., Passes], into: Measurement) -> None:
    program = plan.program
    probed = list(dict.fromkeys(layer.output for rule in rules for layer in plan.layers[rule.name]))
    tapped = [value for rule in rules for layer in plan.layers[rule.name] for value in rule.taps(layer)]

    def activations(taps: list[Any]) -> list[tuple[MeasuredRule, Activations]]:
        values = dict(zip(tapped, taps, strict=True))
        return [
            (r, Activations(plan.layers[r.name], values, r.block.dtype, program.axis_name)) for r in rules
        ]

    def observe_outputs(taps: list[Any], cotangents: list[Any]) -> dict[str, Any]:
        at = dict(zip(probed, cotangents, strict=True))
        return {rule.name: rule.observe_outputs(own, at) for rule, own in activations(taps)}

    def observe(taps: list[Any], outputs: dict[str, Any]) -> dict[str, Any]:
        return {r.name: cast(r.observe(own, outputs[r.name]), own.dtype) for r, own in activations(taps)}

    passes = run(probed, tapped, functools.partial(placement.auto_sharded, observe_outputs))
    into.statistics.update(placement.auto_sharded(observe, passes.taps, passes.totals))
    into.outputs.update(passes.totals)
    reached = [upstream(mark.inputs[1:2]) for mark in program.marks]
    for rule in rules:  # only the losses that a block serves can drown its gradient
        terms = zip(passes.noise, reached, strict=False)
        noise = [term for term, values in terms if program.params[rule.name] in values]
        into.noise[rule.name] = jnp.full(rule.block.shape[0], sum(noise) if noise else 1, jnp.float32)
