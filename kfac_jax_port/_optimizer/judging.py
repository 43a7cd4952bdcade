"""Judging each gradient by its norm: whether it is clipped, whether it is noise, and its unit."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._factors.buckets import once
from kfac_jax_port._optimizer.due import Due
from kfac_jax_port._optimizer.state import ScaleByKfacState, entries
from kfac_jax_port._rules import sizing
from kfac_jax_port._rules.context import Context, Gradients, Options
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._trees import Leaves


class Findings(NamedTuple):
    """All that a step knows of its batch, once any refresh is done."""

    gradients: Gradients
    norms: jax.Array
    whitened: jax.Array
    due: Due
    live: Leaves  # this and the rest are as in `Context`
    squared_gains: Leaves
    finite: jax.Array


def judge(
    stacking: Stacking,
    findings: Findings,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
    moving: Collection[str],
    beta: Any,
) -> tuple[Context, BlockHistory]:
    """What the rules are given, and the history with this gradient in. `beta` is `moving`'s momentum."""
    (gradients, norms, whitened, due, live, gains, finite), old = findings, state.history
    is_sized = stacking.where(lambda stack: stack.is_sized and options.normalize)
    whitened = jnp.where(finite & is_sized, whitened, 0)
    # After a refresh a corrupt input looks usual, so the norm from before counts, if there were factors then.
    judged = jnp.where((old.typical_norm > 0) & (whitened > 0), due.whitened, whitened)
    clips = once(jnp.where(is_sized, factors.ratio(old.clipped(judged), judged), 1))

    beta = stacking.where(lambda stack: stack.name in moving).astype(stacking.dtype) * beta
    bound = beta * old.momentum_norm + (1 - beta) * norms * clips
    unit = jax.lax.stop_gradient(jnp.maximum(bound, norms * clips))
    has_unit = stacking.is_measured & stacking.where(lambda stack: not stack.is_packed)
    is_normal = unit >= jnp.finfo(unit.dtype).tiny  # a GPU keeps subnormal numbers, whose inverses overflow
    context = Context(
        options=options,
        params=params,
        gradients=gradients,
        live=live,
        squared_gains=gains,
        finite=finite,
        starts=dict(zip(entries(state.starts), state.starts.values(), strict=True)),
        steps=state.steps,
        statistics=stacking.by_stack(state.statistics),
        features=stacking.features,
        inverses=state.inverses,
        history=old,
        share=old.share,
        memory=beta / (1 - beta),
        moved=judged > 0,
        clips=clips,
        fade=sizing.fade(stacking, norms, whitened, state.inverses, old.noise),
        unit=jnp.where(has_unit & is_normal, unit, 1),
    )
    history = old.after(judged, due.statistics, context.share)
    return context, history._replace(momentum_norm=jnp.where(finite, bound, old.momentum_norm))
