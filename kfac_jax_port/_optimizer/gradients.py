"""What every step does with the gradient first: merge its repeated ids, and take its norms."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._rows import is_row_sparse, pack_sparse, with_rows
from kfac_jax_port._rules.base import MeasuredRule, Rule
from kfac_jax_port._rules.context import Gradients, Norms
from kfac_jax_port._trees import Leaves


def prepare_gradients(plan: Plan, grads: Leaves, looked_up: Leaves) -> tuple[Gradients, Norms]:
    def merge_and_measure(leaves: Leaves, looked_up: Leaves) -> tuple[Leaves, Leaves, Norms]:
        packs, wanted = {}, {name: own.ids for name, own in looked_up.items()}
        for stack in plan.stacks:
            sparse = {b.name: leaves[b.name] for b in stack.blocks if is_row_sparse(leaves[b.name])}
            packs[stack.name] = pack_sparse(sparse, wanted)
        merged = {n: x for own in packs.values() for pack in own for n, x in pack.merged(leaves).items()}
        return packs, merged, _norms(plan, Gradients(leaves, packs, merged, looked_up))

    leaves = {name: _converted(grads[name], rule) for rule in plan.rules for name in rule.block.names}
    packs, merged, norms = placement.auto_sharded(merge_and_measure, leaves, looked_up)
    return Gradients(leaves, packs, merged, looked_up), norms


def _converted(gradient: Any, rule: Rule) -> Any:
    if not is_row_sparse(gradient):
        return jnp.asarray(gradient, rule.block.dtype)
    gradient = with_rows(gradient, gradient.rows.astype(rule.block.dtype))
    return gradient if rule.takes_row_sparse() else gradient.to_dense()


def _norms(plan: Plan, gradients: Gradients) -> Norms:
    parts = {stack.name: stack.norms(gradients) for stack in plan.stacks}
    wholes = factors.norms(parts)

    @functools.cache
    def largest(terms: frozenset[int]) -> jax.Array:
        """Another head's gradient, however large, leaves no rounding error in this one's."""
        sizes = (
            wholes[stack.name][span].max() / math.sqrt(math.prod(block.shape[1:]))
            for stack in plan.stacks
            for block, span in stack.spans
            if terms & plan.terms[block.name]
        )
        return jnp.stack([0.0, *sizes]).max()

    beside = {r.name: largest(plan.terms[r.name]) for r in plan.rules if not isinstance(r, MeasuredRule)}
    return Norms(parts, wholes, beside, jnp.isfinite(jnp.concatenate([jnp.zeros(0), *wholes.values()])).all())
