"""The optimizer's state. Checkpoints store it, so a change to its fields or its rules' needs a new format."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._checks import check_same_shapes
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer.decay import Sweep
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._trees import Leaves, PyTree, named


class KfacState(NamedTuple):
    """No field is named like an option, which `optax.tree.get` would find under `inject_hyperparams`."""

    # Flax and Orbax list the fields when they refuse a checkpoint, so this one's name gives the remedy.
    kfac_format_3__open_others_with_kj_migrate: jax.Array
    starts: dict[str, jax.Array]  # keyed by each block's `Entry`; see `MeasuredRule.unfold` for the values
    steps: jax.Array  # taken; the skipped ones are not among them
    skipped_steps: jax.Array
    refused_inversions: jax.Array
    unscheduled_refreshes: jax.Array  # that each block set off, in the order of the blocks' names
    step_sizes: jax.Array  # the norm of each block's last step, in the same order
    histories: dict[str, BlockHistory]  # by stack, for those that are sized
    stacks: dict[str, Any]  # each in its rule's type
    velocity: PyTree  # momentum: a tree like the parameters, with None for those that have none
    sweeps: dict[str, Sweep]  # by table, with `decay_idle_rows`

    indexes_rows_itself = True  # type: ignore[misc]  # for `lazy`, as are the methods

    def moves(self, name: str) -> bool:
        return name in self.sweeps

    def moved_rows(self, name: str, ids: jax.Array) -> jax.Array:
        """The ids of a table's next update, from those of its merged gradient."""
        sweep = self.sweeps[name]
        return jnp.arange(len(ids)) if len(ids) == len(sweep.applied) else sweep.with_next_rows(ids)[0]


class Entry(NamedTuple):
    """What a block is, and where the state keeps it. As a key, `jit` sees it and a restore compares it."""

    shapes: dict[str, list[int]]  # of its parameters, by path
    rule: str
    estimator: str
    can_grow: bool
    stack: str
    start: int
    stop: int
    takes_average: bool  # whether its velocity averages gradients, and not steps


def entries(keys: Iterable[str]) -> dict[str, Entry]:
    """The keys of `KfacState.starts`, by block."""
    return {next(iter(entry.shapes)): entry for entry in (Entry(*json.loads(key)) for key in keys)}


def initial_state(plan: Plan, params: Leaves, normalize: bool) -> KfacState:
    """Without what `Descent` adds."""
    starts = {}
    for stack in plan.stacks:
        for block, span in stack.spans:
            what = dict(zip(block.names, map(list, block.shapes), strict=True)), stack.title, block.estimator
            entry = Entry(
                *what, block.can_grow, stack.name, span.start, span.stop, stack.takes_average and normalize
            )
            starts[json.dumps(entry)] = jnp.array(span.start, jnp.int32)
    counters = (jnp.zeros((), jnp.int32) for _ in range(3))
    histories = {s.name: BlockHistory.empty(s.groups, s.block.dtype) for s in plan.sized}
    stacks = {stack.name: stack.init(params) for stack in plan.stacks}
    by_block = (jnp.zeros(len(plan.rules), dtype) for dtype in (jnp.int32, jnp.float32))
    return KfacState._make(
        [jnp.array(3, jnp.int32), starts, *counters, *by_block, histories, stacks, None, {}]
    )


def check_state(state: Any, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuses a state of another kind, another format or other parameters."""
    if not isinstance(state, KfacState):
        raise TypeError(
            f"The state is a {type(state).__name__} of another format, not one from this optimizer's `init`. "
            "Open an older or a raw checkpoint with `kfac_jax_port.migrate(stored, tx.init(params))`."
        )
    known = {n: tuple(shape) for entry in entries(state.starts).values() for n, shape in entry.shapes.items()}
    remedy = "If a table has gained rows, use `kfac_jax_port.migrate(state, tx.init(params))`."
    check_same_shapes(known, shapes, "`params`", "the one given to the state's `init`", remedy)


def check_blocks(state: KfacState, expected: KfacState) -> None:
    """Refuses a state whose blocks are not those that this loss, batch and options give."""

    def contents(state: KfacState) -> Leaves:
        momentum = {name: x.shape for name, x in named(state.velocity).items()}
        return {
            name: (entry, jax.tree.map(jnp.shape, state.stacks.get(entry.stack)), momentum.get(name))
            for name, entry in entries(state.starts).items()
        }

    if differing := sorted(state.sweeps.keys() ^ expected.sweeps.keys()):
        raise ValueError(
            f"The state was made with another `decay_idle_rows` than this optimizer's, for {differing[:5]}. "
            "Convert it with `kfac_jax_port.migrate(state, tx.init(params))`."
        )
    ours, theirs = contents(expected), contents(state)
    if differing := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise ValueError(
            f"The state does not fit the blocks of this step, at {differing[:5]}. If another release wrote "
            "it, open it with `kfac_jax_port.migrate`. Or else it has other options, or the model uses its "
            "parameters differently on this batch than on `example_batch`: compare `describe` on both."
        )
