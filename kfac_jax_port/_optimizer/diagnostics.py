"""Numbers to log about a running optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_jax_port import _factors as factors
from kfac_jax_port._checks import check_flag, with_default_promotion
from kfac_jax_port._factors.declared import Sides
from kfac_jax_port._factors.inversion import for_each_matrix
from kfac_jax_port._optimizer.accumulate import AccumulateState
from kfac_jax_port._optimizer.state import ScaleByKfacState, entries, is_kfac_state
from kfac_jax_port._trees import is_box


@with_default_promotion
def diagnostics(state: optax.OptState, *, every_step: bool = True) -> dict[str, Any]:
    """Scalars to log.

    Args:
        state: The state of `kfac` or `scale_by_kfac`, or of any chain or wrapper around them.
        every_step: By default it gives what the state holds ready, which is cheap enough for every step.
            False adds `condition_number`. That decomposes every inverse, so ask for it now and then.

    Returns:
        A dict. `steps` counts the steps taken, `skipped_steps` the batches that gave NaN or inf, and
        `refused_inversions` the times that a block kept its last inverse because the new one failed.
        The other entries are by block, under the path of its first parameter. A state from `vmap` or
        `pmap` gives one value for each member.

        `step_size` is the Euclidean norm of the block's last step, with the learning rate, and before
        weight decay and any momentum that follows the preconditioner. `unscheduled_refreshes` counts the
        refreshes that the block's stale factors set off. `lacks_factors` is true if a block has stepped
        although no refresh has seen it in use, which happens under `optax.MultiSteps` and not under
        `accumulate`; its steps then follow the size of its inputs.
        `condition_number` is that of the damped block; a table's is its output factor's.

    Examples:
        >>> loss_fn, w, x = lambda w, x: losses.l2_loss(x @ w).mean(), jnp.ones(1), jnp.ones((999, 1))
        >>> tx = scale_by_kfac(loss_fn, x)
        >>> _, state = tx.update(w, tx.init(w), w, batch=x)
        >>> report = diagnostics(state)
        >>> int(report["steps"]), round(float(report["step_size"]["params"]), 2)
        (1, 1.0)
    """
    check_flag("every_step", every_step)
    found = [node for node in jax.tree.leaves(state, is_kfac_state) if is_kfac_state(node)]
    if not found:
        raise TypeError(
            f"This {type(state).__name__} holds no K-FAC state. Pass one from `init`, `update` or `migrate`."
        )
    wrappers = jax.tree.leaves(state, lambda node: isinstance(node, AccumulateState))
    dropped = [node.dropped for node in wrappers if isinstance(node, AccumulateState)]
    report = _ready([*map(_small_part, found)], dropped)
    if not every_step:
        report["condition_number"] = {
            name: x for own in _unboxed(found) for name, x in _conditions(own).items()
        }
    return report


def _small_part(state: ScaleByKfacState) -> ScaleByKfacState:
    inverses: Any = dict.fromkeys(state.inverses.sides)  # which stacks have any
    return state._replace(places={}, statistics=[], inverses=inverses, stacks={}, velocity=None, sweeps={})


def _unboxed(states: Any) -> Any:
    return jax.tree.map(lambda box: jax.tree.leaves(box)[0], states, is_leaf=is_box)  # NNX's


@jax.jit  # one call, where each block's slice would be another
def _ready(states: list[ScaleByKfacState], dropped: list[jax.Array]) -> dict[str, Any]:
    states, dropped = _unboxed((states, dropped))
    places = [(own, *pair) for own in states for pair in enumerate(sorted(entries(own.starts)))]
    return {
        "steps": jnp.stack([own.steps for own in states]).max(0),
        "skipped_steps": jnp.stack([own.skipped_steps for own in states]).max(0) + sum(dropped),
        "refused_inversions": jnp.stack([own.refused_inversions for own in states]).sum(0),
        "step_size": {name: own.step_sizes[..., place] for own, place, name in places},
        "unscheduled_refreshes": {name: own.unscheduled_refreshes[..., place] for own, place, name in places},
        "lacks_factors": {name: flag for own in states for name, flag in _unmeasured(own).items()},
    }


def _unmeasured(state: ScaleByKfacState) -> dict[str, jax.Array]:
    lacking, blocks = (
        (state.history.refreshes == 0) & (state.history.moves > 0),
        entries(state.starts).items(),
    )
    spans = {
        name: slice(e.offset + e.start, e.offset + e.stop) for name, e in blocks if e.stack in state.inverses
    }
    return {name: lacking[..., span].any(-1) for name, span in spans.items()}


def _conditions(state: ScaleByKfacState) -> dict[str, jax.Array]:
    condition = _condition
    for _ in range(jnp.ndim(state.steps)):
        condition = jax.vmap(condition)
    groups = {name: condition(sides) for name, sides in state.inverses.sides.items()}
    blocks = entries(state.starts).items()
    return {name: groups[e.stack][..., e.start : e.stop].max(-1) for name, e in blocks if e.stack in groups}


@jax.jit
@jax.default_matmul_precision("highest")
def _condition(inverses: Sides) -> jax.Array:
    condition = jnp.ones(())
    for side in jax.tree.leaves(inverses):
        values = for_each_matrix(lambda x: jnp.linalg.eigvalsh(x), side) if factors.is_full(side) else side
        floor = jnp.finfo(values.dtype).eps * values.max(-1)
        condition *= values.max(-1) / jnp.maximum(values.min(-1), floor)
    return condition
