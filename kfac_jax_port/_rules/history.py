"""What a block remembers of its gradients: enough to clip them, and to tell when its factors are stale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._rules import settings


class History(NamedTuple):
    """One number for each group of a stack. Norms are those of `MeasuredRule.whiten`, and 0 until known."""

    refreshes: jax.Array  # that are in the statistics' average
    age: jax.Array  # steps with a gradient, since a refresh last fell on one
    noise: jax.Array  # times the squared rounding error, a gradient that is all noise
    typical_norm: jax.Array  # the running RMS
    refresh_norm: jax.Array  # at the last refresh

    @classmethod
    def empty(cls, groups: int, dtype: Any) -> "History":
        return cls._make(jnp.zeros(groups, x) for x in (jnp.int32, jnp.int32, jnp.float32, dtype, dtype))

    def is_stale(self, norm: jax.Array, longest_gap: jax.Array) -> jax.Array:
        """Whether a gradient of this norm calls for a refresh now, whatever the schedule says."""
        usual = jnp.maximum(self.typical_norm, self.refresh_norm)
        # A state that was migrated has factors, but no norms to compare with.
        risen = (norm > settings.STALE_RISE * usual) & ((usual > 0) | (self.refreshes == 0))
        fallen = self.refresh_norm > settings.STALE_FALL * jnp.maximum(norm, self.typical_norm)
        return (norm > 0) & (risen | fallen | (self.age > longest_gap))

    def clipped(self, norm: jax.Array) -> jax.Array:
        return jnp.where(self.typical_norm > 0, jnp.minimum(norm, settings.CLIP * self.typical_norm), norm)

    def after(self, norm: jax.Array, refreshed: jax.Array) -> "History":
        """With a step's norm in. A step without a gradient says nothing of the typical one."""
        decay, old = settings.NORM_DECAY, jnp.where(self.typical_norm > 0, self.typical_norm, norm)
        typical = old * factors.root(decay + (1 - decay) * factors.ratio(self.clipped(norm), old) ** 2)
        met = refreshed & (norm > 0)
        return self._replace(
            age=jnp.where(met, 0, self.age) + (norm > 0),
            typical_norm=jnp.where(norm > 0, typical, old),
            refresh_norm=jnp.where(met, norm, self.refresh_norm),
        )
