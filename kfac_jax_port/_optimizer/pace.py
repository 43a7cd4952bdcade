"""From the learning rate to each block's own: `table_scale`, its unit, and what `schedule` adds."""

from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors.buckets import once
from kfac_jax_port._optimizer.rates import Stage
from kfac_jax_port._optimizer.table_scales import is_scaled
from kfac_jax_port._rules import sizing
from kfac_jax_port._rules.context import Context, Rates
from kfac_jax_port._rules.stacking import Stacking


def block_rates(
    stacking: Stacking, rate: Any, table_scale: Any, stage: Stage | None, context: Context
) -> Rates:
    """Each group's rates on this step. `stage` is None, unless the rate is from `schedule`."""
    normalize, is_table = context.options.normalize, stacking.constant(is_scaled, bool)
    if stage is not None and normalize:
        # With no end to decay to, rows would go on forgetting too much to add up an epoch's evidence.
        rate *= jnp.where(stage.is_open, jnp.maximum(context.epochs**-0.5, settings.OPEN_REPEAT), 1)
        # Repeated data loosens the loss's bound, so a table that stepped at it to the end would never settle.
        spared = 1 - settings.MOST_REPEAT_SCALE / jnp.maximum(stage.scale, settings.MOST_REPEAT_SCALE)
        table_scale *= 1 - context.repetition * spared * stacking.where(lambda stack: stack.is_packed)
    plain = rate * jnp.where(is_table, table_scale, 1)
    rates = plain * rule_scales(stacking, normalize)
    if not normalize:
        return Rates(plain, once(rates))
    rates *= jnp.where(is_table & stacking.where(lambda stack: not stack.is_packed), settings.TIED_SCALE, 1)
    if stage is not None:
        rates = jnp.maximum(
            rates * _for_inputs(stacking, context), stage.scale * stage.left * _head_start(stacking, context)
        )
    return Rates(plain, once(rates * _units(stacking, context)))


def rule_scales(stacking: Stacking, normalize: bool) -> Any:
    """Flat, how many times the rate each block's rule asks for."""
    return stacking.constant(lambda stack, block: stack.scale(block, normalize))


def _for_inputs(stacking: Stacking, context: Context) -> jax.Array:
    """Layers on inputs of RMS 1, as in a transformer, want ten times the steps of layers on fresh rows."""
    sizes = jnp.clip(jnp.sqrt(sizing.input_squares(stacking, context.inverses)), settings.SMALL_INPUT, 1)
    is_learned = stacking.constant(lambda _, block: not block.reads_data, bool) & stacking.has_features
    is_layer = stacking.where(lambda stack: stack.is_sized and not stack.is_packed)
    return jnp.where(is_layer, settings.LAYER_SCALE * jnp.where(is_learned, sizes, 1), 1)


def _head_start(stacking: Stacking, context: Context) -> jax.Array:
    """A lone bias may have far to go, as to the log odds of a rare click. Else the rows would go for it.

    Steps that fall as `1/t` cover any such way, and soon add less noise than the rate's do.
    """
    shares = stacking.constant(
        lambda stack, block: (stack.is_sized and block.layer == "bias") / block.shape[2]
    )
    shares = shares * jnp.where(stacking.predicts, jnp.minimum(context.history.distance, 1), 1)
    return settings.HEAD_START * shares / (context.steps.astype(stacking.dtype) + settings.FIRST_STEPS)


def _units(stacking: Stacking, context: Context) -> jax.Array:
    """Above 1 where an output began too large, or too far from its targets, for steps of the rate to undo."""
    history, usual = context.history, settings.USUAL_OUTPUT
    to_targets = jnp.minimum(history.first_distance + 1 - usual, usual * history.distance)
    return jnp.maximum(jnp.where(stacking.predicts, to_targets, history.distance / usual), 1)
