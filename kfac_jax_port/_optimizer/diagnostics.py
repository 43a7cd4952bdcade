"""Numbers to log about a running optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_jax_port import _factors as factors
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._inversion import for_each_matrix
from kfac_jax_port._optimizer.state import State, entries
from kfac_jax_port._rules.damping import Damped
from kfac_jax_port._trees import is_box


@with_default_promotion
def diagnostics(state: optax.OptState) -> dict[str, Any]:
    """Scalars to log. It decomposes every inverse, so call it now and then, not on every step.

    Args:
        state: The state of `kfac` or `scale_by_kfac`, or of any chain or wrapper around them.

    Returns:
        A dict. `steps` counts the steps taken, `skipped_steps` the batches that gave NaN or inf, and
        `refused_inversions` the times that a block kept its last inverse because the new one failed.
        `condition_number` holds that of each damped block, by path; a table's is its output factor's.
        A state from `vmap` or `pmap` gives one value for each member.

    Examples:
        >>> tx = kfac(0.03, lambda w, x: losses.l2_loss(x @ w).mean(), jnp.ones((4, 2)))
        >>> int(diagnostics(tx.init(jnp.ones(2)))["skipped_steps"])
        0
    """
    found = [node for node in jax.tree.leaves(state, _is_state) if _is_state(node)]
    if not found:
        raise TypeError(
            f"This {type(state).__name__} holds no K-FAC state. Pass one from `init`, `update` or `migrate`."
        )
    states = jax.tree.map(lambda box: jax.tree.leaves(box)[0], found, is_leaf=is_box)  # NNX's
    return {
        "steps": jnp.stack([own.steps for own in states]).max(0),
        "skipped_steps": jnp.stack([own.skipped_steps for own in states]).max(0),
        "refused_inversions": jnp.stack([own.refused_inversions for own in states]).sum(0),
        "condition_number": {name: value for own in states for name, value in _conditions(own).items()},
    }


def _is_state(node: Any) -> bool:
    return isinstance(node, State)


def _conditions(state: State) -> dict[str, jax.Array]:
    condition = _condition
    for _ in range(jnp.ndim(state.steps)):
        condition = jax.vmap(condition)
    groups = {name: condition(x.inverses) for name, x in state.stacks.items() if hasattr(x, "inverses")}
    blocks = entries(state.starts).items()
    return {name: groups[e.stack][..., e.start : e.stop].max(-1) for name, e in blocks if e.stack in groups}


@jax.jit
@jax.default_matmul_precision("highest")
def _condition(inverses: Damped) -> jax.Array:
    condition = jnp.ones(())
    for side in jax.tree.leaves((inverses.input, inverses.output)):
        values = for_each_matrix(lambda x: jnp.linalg.eigvalsh(x), side) if factors.is_full(side) else side
        floor = jnp.finfo(values.dtype).eps * values.max(-1)
        condition *= values.max(-1) / jnp.maximum(values.min(-1), floor)
    return condition
