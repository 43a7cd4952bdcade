"""What a block remembers of its gradients and steps: enough to size them, clip them and see stale factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _settings as settings


class BlockHistory(NamedTuple):
    """Each field has a number for every group of all stacks, which is 0 until it is known."""

    refreshes: jax.Array  # that are in the statistics' average
    age: jax.Array  # steps with a gradient, since a refresh last fell on one
    moves: jax.Array  # steps with a gradient, in all
    noise: jax.Array  # times the squared rounding error, a gradient that is all noise
    typical_norm: jax.Array  # the running RMS of the whitened gradient's norm
    refresh_norm: jax.Array  # at the last refresh
    typical_step: jax.Array  # the running RMS of the steps' sizes, before they are divided by it
    typical_direction: jax.Array  # a rule's own running mean
    momentum_norm: jax.Array  # a bound on the velocity's norm

    @classmethod
    def empty(cls, groups: int, dtype: Any) -> "BlockHistory":
        return cls._make(np.zeros(groups, x) for x in (*[np.int32] * 3, np.float32, *[dtype] * 5))

    @property
    def share(self) -> jax.Array:
        """Of this step's value in a running mean, whose memory so grows with the run."""
        moves = self.moves.astype(self.typical_norm.dtype)
        return jnp.maximum(settings.FORGETTING / (moves + settings.FORGETTING), 1 / settings.MEMORY)

    def is_stale(self, norm: jax.Array, longest_gap: jax.Array) -> jax.Array:
        """Whether a gradient of this norm calls for a refresh now, whatever the schedule says."""
        usual = jnp.maximum(self.typical_norm, self.refresh_norm)
        # A state that was migrated has factors, but no norms to compare with.
        risen = (norm > settings.STALE_RISE * usual) & ((usual > 0) | (self.refreshes == 0))
        # Under `optax.MultiSteps` a gradient may come from other data than the refresh saw.
        unmeasured = (self.refreshes == 0) & (self.moves < longest_gap)
        return (norm > 0) & (risen | unmeasured | self.is_overdue(norm, longest_gap))

    def is_overdue(self, norm: jax.Array, longest_gap: jax.Array) -> jax.Array:
        """The reasons for a refresh that a gradient of any smaller norm would have too."""
        fallen = self.refresh_norm > settings.STALE_FALL * jnp.maximum(norm, self.typical_norm)
        return fallen | (self.age > longest_gap)

    def clipped(self, norm: jax.Array) -> jax.Array:
        return jnp.where(self.typical_norm > 0, jnp.minimum(norm, settings.CLIP * self.typical_norm), norm)

    def after(self, norm: jax.Array, refreshed: jax.Array, share: jax.Array) -> "BlockHistory":
        """With a gradient in. A step without one says nothing of the typical one."""
        moved, typical = norm > 0, factors.running_rms(self.typical_norm, self.clipped(norm), share)
        return self._replace(
            age=jnp.where(refreshed & moved, 0, self.age) + moved,
            moves=self.moves + moved,
            typical_norm=jnp.where(moved, typical, self.typical_norm),
            refresh_norm=jnp.where(refreshed & moved, norm, self.refresh_norm),
        )
