"""Joining the mean absolute deviations of features over microbatches, each of which has a mean of its own."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.moments import Activations, LayerMoments


class Centre(NamedTuple):
    """What `LayerMoments.deviations` lacks to be joined with another batch's, for each feature."""

    sums: jax.Array  # Σ a
    above: jax.Array  # how many rows lie above the mean

    @classmethod
    def of(cls, observe: Callable[[Activations], LayerMoments], activations: Activations) -> "Centre":
        """Measures it through a rule's `observe`, so that it is laid out like that rule's deviations."""
        summands = (lambda x, _: x, lambda x, mean: (x > mean).astype(mean.dtype))
        return cls._make(observe(activations._replace(summand=own)).deviations for own in summands)


def joined_deviations(*parts: tuple[LayerMoments, Centre]) -> tuple[jax.Array, Centre]:
    """Returns the `deviations` and the centre of the parts as one batch.

    A part's rows above its mean count as one point, and so do the others. That is exact for a feature with
    two values, such as an indicator or a constant, and close for any other.
    """
    total = sum(centre.sums for _, centre in parts)
    mean = factors.ratio(total, sum(moments.rows[:, None] for moments, _ in parts))
    deviations = above = jnp.zeros_like(mean)
    for moments, centre in parts:
        rows = moments.rows[:, None]
        shift = factors.ratio(centre.sums, rows) - mean
        for count, sign in ((centre.above, 1), (rows - centre.above, -1)):
            excess = count * shift + sign * moments.deviations / 2
            deviations, above = deviations + jnp.abs(excess), above + jnp.where(excess > 0, count, 0)
    return deviations, Centre(jnp.asarray(total), above)
