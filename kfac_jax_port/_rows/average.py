"""An average of the parameters as an optax transformation, and finding it in a state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import check_range, check_same_shapes, with_default_promotion
from kfac_jax_port._rows.access import take_rows
from kfac_jax_port._rows.lag import Clock, Lag
from kfac_jax_port._rows.row_sparse import as_added, is_row_sparse, with_rows
from kfac_jax_port._trees import (
    Leaves,
    PyTree,
    is_array,
    is_box,
    is_placeholder,
    named,
    only,
    replace,
    shapes_of,
    working_dtype,
)

_MOST_POWER = 10**6  # which keeps the exponent of the total weight far inside an int32
_PART = 2**22  # entries of a table on the host that are averaged at a time


class AverageState(NamedTuple):
    """The fields of each parameter's `Lag` lie apart, so that `migrate` finds the paths."""

    clock: Clock
    lag_sums: PyTree  # like the parameters, with their boxes
    lag_units: Leaves
    lag_streaks: Leaves

    @property
    def indexes_rows_itself(self) -> bool:
        """So `lazy` hands it on whole."""
        return True

    def moves(self, name: str) -> bool:
        """`lazy` asks whether it moves a table's idle rows."""
        return False

    def lags(self) -> dict[str, Lag]:
        return {n: Lag(x, self.lag_units[n], self.lag_streaks[n]) for n, x in named(self.lag_sums).items()}


def track_average(power: float = 8.0) -> optax.GradientTransformationExtraArgs:
    """Passes the updates on, and keeps an average of the parameters, which `averaged` gives.

    After update `t`, counted from 1, has made the parameters `w`, the average `x` becomes

        x + (power + 1) / (t + power) · (w − x)

    Chain it last, after any optimizer: it takes the updates that it sees for those that are applied, and
    a later stage or an edit of the parameters makes it wrong, with no error. `update` needs `params`. The
    state holds how far the average lies from the parameters, so store both from the same step.

    The state holds one more copy of the parameters, in float32 at least, and an integer for each row.
    A `RowSparse` update touches only its own rows of those, yet the average is exact for idle rows too.

    Args:
        power: Iterate `t` weighs about `t ** power`, so the average lies `1 / (power + 2)` of the run
            back. 0 gives the plain mean.

    Examples:
        >>> tx, w = optax.chain(optax.sgd(1.0), track_average(power=0)), jnp.zeros(1)
        >>> state = tx.init(w)
        >>> for _ in range(3):
        ...     updates, state = tx.update(-jnp.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> w.tolist(), averaged(state, w).tolist()
        ([3.0], [2.0])
    """
    check_range("power", power, 0, _MOST_POWER)

    @with_default_promotion
    def init(params: PyTree) -> AverageState:
        if is_placeholder(params):
            return AverageState._make([0, params, 0, 0])
        own = {name: leaf for name, leaf in named(params).items() if _has_average(leaf)}
        sums = {n: placement.zeros_like(x, working_dtype(jax.typeof(x).dtype)) for n, x in own.items()}
        units = {n: placement.row_zeros(x, np.shape(x)[:1], jnp.int32, x.ndim > 0) for n, x in sums.items()}
        dtype = working_dtype(*(jnp.finfo(x.dtype).dtype for x in sums.values()))
        clock = Clock(_zeros((), np.int32), _zeros((), np.int32), _zeros((2,), dtype))
        state = AverageState(clock, only(params, sums), units, {n: _zeros((2,), np.int32) for n in own})
        return placement.replicate_unplaced(state, own)

    @with_default_promotion
    def update(
        updates: PyTree,
        state: AverageState,
        params: PyTree = None,
        *,
        all_params: PyTree = None,
        touched_ids: PyTree = None,
        row_check: Any = None,
        **_: Any,
    ) -> tuple[PyTree, AverageState]:
        if row_check is not None:  # `lazy` is reading the stages around this one
            return updates, state
        if params is None:
            raise ValueError("`track_average` needs `params`. Call `update(grads, state, params)`.")
        lags, leaves, gathered = state.lags(), named(params), named(touched_ids)
        given = named(updates, lambda node: node is None or is_row_sparse(node))
        tables = {name: table for name, table in named(all_params).items() if name in gathered}
        moving = {name: lag for name, lag in lags.items() if given.get(name, 0) is not None}
        _check_shapes(moving, given | tables, "the updates")
        passed: Leaves = {}
        for name, lag in lags.items():
            lags[name], passed[name] = _after(lag, state.clock, given[name], leaves[name], gathered.get(name))
        sums, units, streaks = ({name: lag[field] for name, lag in lags.items()} for field in range(3))
        state = AverageState(_advanced(state.clock, power), replace(state.lag_sums, sums), units, streaks)
        return replace(updates, passed, is_row_sparse), state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


@with_default_promotion
def averaged(state: Any, params: PyTree) -> PyTree:
    """The average that `track_average` keeps, with the structure and the types of `params`.

    It passes over every table, so call it to evaluate and not on each step. The average of a table that
    `offload` keeps on the host lies there too.

    Args:
        state: Any tree that holds the state of `track_average`: that of a chain or a wrapper, a linen
            train state or an NNX optimizer. Under `optax.partition`, each part may have its own.
        params: The parameters after that state's last update, or the NNX model. Leaves that have no
            average, such as integers and masked ones, are returned as they are.

    Examples:
        >>> params = {"w": jnp.ones(2)}
        >>> averaged(lazy(track_average()).init(params), params)["w"].tolist()
        [1.0, 1.0]
    """
    found = [node for node in jax.tree.leaves(state, _is_state) if _is_state(node)]
    if not found:
        raise TypeError(
            f"This {type(state).__name__} holds no average. Build the optimizer as `optax.chain(tx, "
            "track_average())`, and call `averaged(state, params)`. A raw checkpoint needs `migrate` first."
        )
    leaves, averages = named(params), dict[str, Any]()
    for own in jax.tree.map(lambda box: jax.tree.leaves(box)[0], found, is_leaf=is_box):
        lags = own.lags()
        if twice := sorted(lags.keys() & averages.keys()):
            raise ValueError(
                f"This {type(state).__name__} holds several averages of {twice[0]!r}. Pass the part of it "
                "that holds the one you want, such as `state[-1]` of a chain."
            )
        _check_shapes(lags, leaves, "`params`")
        averages |= {name: _in_parts(lag, own.clock, leaves[name]) for name, lag in lags.items()}
    # An NNX model shows a shared variable at each of its paths, and the optimizer's state at one.
    boxes = {name: id(node) for name, node in named(params, is_box).items() if is_box(node)}
    shared = {box: averages[name] for name, box in boxes.items() if name in averages}
    return replace(params, {name: shared[box] for name, box in boxes.items() if box in shared} | averages)


def _is_state(node: Any) -> bool:
    return isinstance(node, AverageState)


def _has_average(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact) and 0 not in np.shape(leaf)


def _zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return placement.on_device(np.zeros(shape, dtype))


def _check_shapes(lags: dict[str, Lag], leaves: Leaves, what: str) -> None:
    expected = {name: lag.sums.shape for name, lag in lags.items()}
    found = shapes_of({name: leaves[name] for name in lags if name in leaves})
    remedy = "If a table has gained rows, use `migrate` first."
    check_same_shapes(expected, found, what, "the parameters that `track_average` follows", remedy)


# Outside `jit`, each of their small operations would be a call of its own.
_advanced = jax.jit(Clock.advanced, inline=True)
_after_dense = jax.jit(Lag.after_dense, inline=True)
_after_rows = jax.jit(Lag.after_rows, inline=True, static_argnames="distinct")


def _after(lag: Lag, clock: Clock, update: Any, param: Any, ids: jax.Array | None) -> tuple[Lag, Any]:
    """The next lag, and the update to pass on. With `ids`, from `lazy`, both arrays are just those rows."""
    if update is None:
        return _after_dense(lag, clock, 0.0), None
    dtype, change, distinct = jax.typeof(param).dtype, update, True
    if is_row_sparse(update):
        ids, change, distinct = as_added(update, dtype)
    if ids is None:
        change = _rounded_change(param, change) if dtype.itemsize < 4 else change
        return _after_dense(lag, clock, change), update
    if dtype.itemsize < 4:
        rows, update = _read_first(take_rows(param, ids) if is_row_sparse(update) else param, update)
        change = _rounded_change(rows, change.astype(dtype))
    return _after_rows(lag, clock, ids, change, distinct), update


def _read_first(rows: jax.Array, update: Any) -> tuple[jax.Array, Any]:
    """Puts the read of a table's `rows` before the write of its `update`, or the compiler would copy it."""
    rows = jax.lax.optimization_barrier(rows)
    own = update.rows if is_row_sparse(update) else update
    own = jnp.where(jnp.isnan(rows), jnp.nan, own)  # which changes no parameter
    return rows, with_rows(update, own) if is_row_sparse(update) else own


@jax.jit(inline=True)
def _rounded_change(param: jax.Array, update: jax.Array) -> jax.Array:
    """What adding `update` does to a parameter of few digits, which may be nothing."""
    before = param.astype(jnp.float32)
    after = (before + update).astype(param.dtype).astype(jnp.float32)
    # A compiler may drop a pair of casts, but not this.
    return jax.lax.reduce_precision(after, 8, jnp.finfo(param.dtype).nmant) - before


def _in_parts(lag: Lag, clock: Clock, param: Any) -> Any:
    """A table on the host may not fit on the device."""
    on_host = isinstance(param, np.ndarray) and isinstance(lag.sums, np.ndarray) and param.ndim > 0
    if not on_host or clock.steps.ndim or not placement.is_eager():
        return _average(lag, clock, param)
    average, rows = placement.beside(param, param.shape, param.dtype), -(-_PART // param[0].size)
    for part in (slice(start, start + rows) for start in range(0, len(param), rows)):
        average[part] = _average(Lag(lag.sums[part], lag.units[part], lag.streak), clock, param[part])
    return average


@jax.jit(inline=True)
def _average(lag: Lag, clock: Clock, param: jax.Array) -> jax.Array:
    value = Lag.value
    for _ in range(clock.steps.ndim):  # a state from `vmap` or `pmap`
        value = jax.vmap(value)
    return (param - value(lag, clock)).astype(param.dtype)
