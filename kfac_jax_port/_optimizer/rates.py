"""`schedule`: the learning rate that needs no tuning."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kfac_jax_port import _settings as settings
from kfac_jax_port._checks import check_range, check_whole, with_default_promotion


class Stage(NamedTuple):
    """What a `Schedule` says of one step, beside its rate."""

    scale: jax.Array
    left: jax.Array  # the share of a known length that is to come; else 1
    is_open: jax.Array  # whether its length is unknown


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """What `schedule` returns. `kfac` reads its numbers, and keeps them out of the compiled step."""

    steps: Any  # 0 for an unknown length
    scale: Any
    start: Any = 0  # the step at which it begins

    @with_default_promotion
    def __call__(self, count: ArrayLike) -> jax.Array:
        count, steps = self._counts(count)
        warmup = jnp.where(
            steps > 0, jnp.maximum(jnp.round(settings.WARMUP * steps), 1), settings.OPEN_WARMUP
        )
        decayed = jnp.where(steps > 0, jnp.maximum(steps - count, 0) / (steps - warmup + 1), 1)
        peak = jnp.where(steps > 0, settings.RATE, settings.OPEN_RATE)
        peak *= jax.lax.rsqrt(jnp.where(steps > 0, steps, count) + settings.FIRST_STEPS)
        return self.scale * peak * jnp.minimum((count + 1) / warmup, decayed)

    def stage(self, count: ArrayLike) -> Stage:
        count, steps = self._counts(count)
        left = jnp.where(steps > 0, jnp.maximum(1 - count / jnp.maximum(steps, 1), 0), 1)
        return Stage(self.scale, left, steps == 0)

    def _counts(self, count: ArrayLike) -> tuple[jax.Array, jax.Array]:
        dtype = jnp.result_type(self.scale, float)
        return jnp.asarray(count - self.start, dtype), jnp.asarray(self.steps, dtype)


def schedule(steps: ArrayLike | None = None, scale: ArrayLike = 1.0) -> Schedule:
    """The learning rate for `kfac` that needs no tuning. It is an optax schedule.

    For a known length it rises over 5% of the steps to `0.35 / √(steps + 16)`, and then falls linearly to
    zero, where it stays. For an unknown one it rises over five steps to `0.2 / √(t + 16)`. The parameters
    then hover around the minimum, so chain `track_average`, and validate and serve the average.

    Give it to `kfac` or to a wrapper as it is, which adds to the rate. A layer steps twice the
    rate times the RMS of its learned input, kept between 0.1 and 1. And a lone bias takes longer first steps,
    as it may have far to go. With `steps_per_epoch` and no length, the rate is also divided by the root of
    the epochs, down to 0.3 of itself. Inside another function, or under `optax.inject_hyperparams`, it is
    the rate alone. With JAX's persistent cache, another length or scale compiles nothing again.

    Args:
        steps: How many updates the run makes in all, over all epochs; None if that is unknown. Under
            `accumulate`, count whole steps and not microbatches.
        scale: Multiplies the rate. Use 0.1 to fine-tune a pretrained model.

    Examples:
        >>> rate = schedule(84)
        >>> [round(float(rate(step)), 4) for step in (0, 3, 84)]
        [0.0088, 0.035, 0.0]
    """
    if steps is not None:
        check_range("steps", steps, 1)
        check_whole("steps", steps)
    check_range("scale", scale, 0)
    return Schedule(0 if steps is None else steps, scale)
