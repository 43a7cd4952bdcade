"""The ids that a batch looks up, and which of them are padding. Only what leads to the ids is run."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import table
from kfac_jax_port._curvature.estimators import example_weights
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._rules.context import BatchIds
from kfac_jax_port._tracing import Lookup, Taps
from kfac_jax_port._tracing.evaluate import evaluate, zeros
from kfac_jax_port._tracing.objective import masked_examples
from kfac_jax_port._trees import concatenated


def batch_ids(plan: Plan) -> dict[str, BatchIds]:
    def of(layer: Lookup, _: int, taps: Taps) -> BatchIds:
        entries = layer.entries(taps)
        return BatchIds(entries.ids, table.count_shares(layer, entries))

    tables = (rule.name for rule in plan.rules if rule.block.is_table)
    return _for_each_entry(plan, tables, of, BatchIds(jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.float32)))


def live_ids(plan: Plan, outputs: dict[str, Any] | None) -> dict[str, jax.Array]:
    """Which of `batch_ids` have any weight in the loss, for the rules that count lookups.

    `outputs` is what a backward pass found. Without one, only whole examples that the loss masks are seen.
    """
    tables = [block.name for stack in plan.measured if stack.counts_lookups for block in stack.blocks]
    rows = outputs and {name: outputs[name].live for name in tables}
    examples = masked_examples(plan.program) if outputs is None else None
    tagged = {rule.name for rule in plan.rules if rule.block.estimator != "untagged"}

    def of(layer: Lookup, index: int, taps: Taps, rows: Any, weights: list[jax.Array]) -> jax.Array:
        if rows:
            live = rows[layer.name][index]
            return table.live_entries(layer, layer.entries(taps), live) if layer.kind == "bag" else live
        if layer.num_examples == examples and layer.name in tagged and "batch" in layer.output.origins:
            totals = sum(weight.reshape(examples, -1).sum(1) for weight in weights)
            return jnp.take(totals, layer.entries(taps).examples, mode="clip") > 0
        return jnp.ones(len(layer.entries(taps).ids) if layer.kind == "bag" else layer.num_rows, bool)

    weights = example_weights(plan.program) if examples else []
    return _for_each_entry(plan, tables, of, jnp.zeros(0, bool), rows, weights)


def _for_each_entry(plan: Plan, tables: Iterable[str], fn: Callable[..., Any], empty: Any, *args: Any) -> Any:
    """By table, `fn(lookup, its index, the taps, *args)`, joined over the lookups and the devices."""
    lookups = {name: [use for use in plan.layers[name] if isinstance(use, Lookup)] for name in tables}
    tapped = [value for own in lookups.values() for use in own for value in use.operands]
    taps, axis_name = evaluate(plan.program, tapped, {}), plan.program.axis_name
    likes = {name: [zeros(use.output) for use in own] for name, own in lookups.items()}

    def inside(arrays: list[Any], likes: Any, empty: Any, *args: Any) -> dict[str, Any]:
        values, found = dict(zip(tapped, arrays, strict=True)), {}
        for name, own in lookups.items():
            parts = [fn(use, index, values, *args) for index, use in enumerate(own)]
            parts = [placement.concatenate_across(x, axis_name, likes[name][i]) for i, x in enumerate(parts)]
            found[name] = jax.tree.map(placement.replicate, concatenated([empty, *parts]))
        return found

    return placement.auto_sharded(inside, [taps[value] for value in tapped], likes, empty, *args)
