"""Nesterov's momentum, as an average: of the gradients where a rule takes it first, else of the steps."""

from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._rules import settings
from kfac_jax_port._trees import Leaves, PyTree, named, replace


def grown(momentum: Any, steps: jax.Array) -> jax.Array:
    """Short runs need little momentum and long ones much, so its memory grows with the root of the steps."""
    memory = momentum / (1 - momentum) * jnp.sqrt(1 + steps / settings.MOMENTUM_STEPS)
    return jnp.minimum(jnp.maximum(momentum, settings.MOST_MOMENTUM), memory / (1 + memory))


def averaged(leaves: Leaves, velocity: PyTree, beta: Any, finite: jax.Array) -> tuple[Leaves, PyTree]:
    """The averages of `leaves`, a step ahead; and the next velocity."""
    averages, ahead = named(velocity), {}
    for name, leaf in leaves.items():
        old = averages[name]
        averages[name] = jnp.where(finite, beta * old + (1 - beta) * leaf, old).astype(old.dtype)
        ahead[name] = (beta * averages[name] + (1 - beta) * leaf).astype(old.dtype)
    return ahead, replace(velocity, averages)
