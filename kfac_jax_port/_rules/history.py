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
    # These have defaults so that a pickle of format 3, which lacks them, still loads.
    loss: Any = None  # the running mean of `typical_loss`, over the refreshes
    first_distance: Any = None  # how far the block's output had to move, at its first refresh
    distance: Any = None  # the least of that at any refresh
    log_scale: Any = None  # of the factor on its steps that a table has found
    typical_pull: Any = None  # the running RMS of the evidence for changing that factor

    @classmethod
    def empty(cls, groups: int, dtype: Any) -> "BlockHistory":
        return cls._make(np.zeros(groups, x) for x in (*[np.int32] * 3, np.float32, *[dtype] * 10))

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

    def after_refresh(self, loss: jax.Array, distance: jax.Array, wanted: jax.Array) -> "BlockHistory":
        """With what a refresh has measured, for the groups that are `wanted`."""
        # The loss bounds the tables' steps. If it rose as fast as they can raise it, it would bound nothing.
        mean = jnp.minimum(
            self.loss + settings.LOSS_SHARE * (loss - self.loss), settings.LOSS_RISE * self.loss
        )
        mean = jnp.where(self.loss > 0, mean, loss)
        # A distance only falls. Else long steps could keep an output large, and that would keep them long.
        known, is_first = wanted & jnp.isfinite(distance) & (distance > 0), self.first_distance == 0
        return self._replace(
            loss=jnp.where(wanted & jnp.isfinite(mean), mean, self.loss),
            first_distance=jnp.where(known & is_first, distance, self.first_distance),
            distance=jnp.where(known & (is_first | (distance < self.distance)), distance, self.distance),
        )

    def after_pull(self, pull: jax.Array, squares: jax.Array, share: jax.Array, trust: Any) -> "BlockHistory":
        """With each table's scale moved by its `Direction.pull`, in standard errors, times `trust`."""
        # The second term bounds that count where all rows agree.
        typical = factors.running_rms(self.typical_pull, factors.root(squares + 0.1 * pull**2), share)
        gain = trust * settings.SCALE_GAIN * jax.lax.rsqrt(self.moves.astype(pull.dtype) + 3)
        log_scale = jnp.clip(self.log_scale + gain * factors.ratio(pull, typical), 0, settings.MOST_LOG_SCALE)
        return self._replace(
            log_scale=jnp.where(squares > 0, log_scale, self.log_scale),
            typical_pull=jnp.where(squares > 0, typical, self.typical_pull),
        )
