"""Keras's moving average of a weight, at the cost of the rows that move."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._rows import is_row_sparse, take_rows, write_rows


class Average(NamedTuple):
    """An idle row's average nears the row geometrically, so it catches up when it is next needed."""

    values: jax.Array
    steps: jax.Array  # by row, how many are in its value

    def now(self, weight: jax.Array, step: Any, momentum: float) -> jax.Array:
        """Keras's average, after `step` steps."""
        steps = self.steps.reshape(self.steps.shape + (1,) * (weight.ndim - self.steps.ndim))
        kept = jnp.where(steps == 0, 0, momentum ** (step - steps)).astype(weight.dtype)
        return kept * self.values + (1 - kept) * weight

    def after(self, weight: jax.Array, change: Any, step: Any, momentum: float, is_first: Any) -> "Average":
        """With one more step, in which adding `change` has given `weight`. No id repeats in that."""
        if not is_row_sparse(change):
            before = self.now(weight - change, step, momentum)
            values = jnp.where(is_first, weight, momentum * before + (1 - momentum) * weight)
            return Average(values, jnp.full_like(self.steps, step + 1))
        # The barrier and the maximum put the read before the write, or the compiler would copy `steps`.
        ids = change.ids
        old = Average(take_rows(self.values, ids), jax.lax.optimization_barrier(take_rows(self.steps, ids)))
        new = old.after(take_rows(weight, ids), change.rows, step, momentum, is_first)
        steps = write_rows(self.steps, ids, jnp.maximum(old.steps, new.steps), add=False)
        return Average(write_rows(self.values, ids, new.values, add=False), steps)
