"""Weight decay for a table's idle rows, at a batch's cost."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows.access import take_rows, write_rows
from kfac_jax_port._rows.row_sparse import RowSparse, entry_count, is_row_sparse, with_entry_count

_STRIPE, _MOST_STRIPES = 2**14, 256


def _stripes(length: int) -> int:
    """A long table is swept in so many stripes at once. In plain order, one shard would do all the work."""
    return min(max(length // _STRIPE, 1), _MOST_STRIPES)


def _dealt(numbers: Any, length: int, hands: int) -> Any:
    """Where each goes when they are dealt out in turn. Those left over stay, as do those out of range."""
    if hands in (1, length):
        return numbers
    xp, each = jnp if isinstance(numbers, jax.Array) else np, length // hands
    is_dealt = (numbers >= 0) & (numbers < hands * each)
    return xp.where(is_dealt, numbers % hands * each + numbers // hands, numbers)


def turns(ids: Any, length: int) -> Any:
    """Each row's place in a lap."""
    return _dealt(ids, length - length % _stripes(length), length // _stripes(length))


def next_in_turn(cursor: jax.Array, count: int, length: int, slots: int) -> tuple[jax.Array, jax.Array]:
    """Returns the ids of up to `count` places of a lap from `cursor` on, and the next cursor.

    The ids are padded with -1 to a length of `slots`.
    """
    offsets, taken = jnp.arange(slots, dtype=jnp.int32), jnp.minimum(count, length - cursor)
    return jnp.where(offsets < taken, _dealt(cursor + offsets, length, _stripes(length)), -1), cursor + taken


class Sweep(NamedTuple):
    """How far each row of a table has decayed, in logarithms of what is left of it.

    A sweep goes round the table. A row's decay counts from the start of the lap that last passed it, so the
    sums stay short in a run of any length, and keep their digits.
    """

    applied: jax.Array  # by row
    cursor: jax.Array  # the place in the lap that comes next
    this_lap: jax.Array  # the decay since this lap began
    last_lap: jax.Array  # and during the one before

    @classmethod
    def start(cls, table: Any, dtype: Any) -> "Sweep":
        applied = placement.row_zeros(table, table.shape[:1], dtype, on_first_axis=True)
        return cls(applied, *(placement.on_device(np.zeros((), x)) for x in (np.int32, dtype, dtype)))

    def with_next_rows(self, ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns a merged gradient's `ids` with `count` rows from the cursor on, and the next cursor.

        No row occurs twice, and -1 is none. If `ids` has a slot for each row of the table, so has the result.
        Else it is twice as long.
        """
        length, spread = len(self.applied), placement.Spread.of(ids, self)
        if count >= length:
            return jnp.arange(length, dtype=jnp.int32), jnp.int32(length)
        if len(ids) == length:  # only a mesh's padding has made the batch as long as the table
            every, cursor = jnp.arange(length, dtype=jnp.int32), jnp.minimum(self.cursor + count, length)
            places = turns(every, length)
            is_swept = (places >= self.cursor) & (places < cursor)
            return jnp.where((ids < length) | is_swept, every, -1), cursor
        swept, cursor = next_in_turn(self.cursor, count, length, len(ids))
        places = turns(ids, length) - self.cursor
        swept = write_rows(spread.place(swept), places, jnp.full_like(ids, -1), add=False)
        return spread.join([ids, swept], -1), cursor

    def due(self, ids: jax.Array) -> jax.Array:
        """What `applied` is for rows that lack no decay."""
        return self.this_lap + jnp.where(turns(ids, len(self.applied)) < self.cursor, 0, self.last_lap)


def with_idle_rows(
    update: Any, table: jax.Array, sweep: Sweep, share: Any, finite: jax.Array
) -> tuple[Any, Sweep]:
    """`update` with the decay that its rows lack, and with as many more rows; and the next state.

    Each step takes `share` of every row. If `finite` is false, the state stays as it is.
    """
    dtype, length = sweep.applied.dtype, len(table)
    share, sparse = jnp.asarray(share, dtype), is_row_sparse(update)
    whole = not sparse or len(update.rows) == length  # a merged update then has row `i` in slot `i`
    count = entry_count(update) if sparse else length
    ids, cursor = sweep.with_next_rows(update.ids if sparse else jnp.arange(length), count)
    if whole:
        steps, rows, applied = update.rows if sparse else update, table, sweep.applied
    else:
        steps = placement.Spread.of(update, sweep).join([update.rows, jnp.zeros_like(update.rows)])
        rows, applied = take_rows(table, ids), take_rows(sweep.applied, ids)

    lacking = jnp.expm1(sweep.due(ids) - applied) * (1 - share) - share
    moves = ids >= 0 if whole and count < length else True
    steps += jnp.where(moves, lacking, 0).reshape(-1, *[1] * (steps.ndim - 1)) * rows

    # A share of 1 or more leaves nothing of a row, and has no logarithm.
    this_lap = sweep.this_lap + jnp.log1p(-jnp.minimum(share, 1 - jnp.finfo(dtype).eps))
    settled = jnp.where(finite & moves, sweep._replace(cursor=cursor, this_lap=this_lap).due(ids), applied)
    applied = settled if whole else write_rows(sweep.applied, ids, settled, add=False)
    ends = cursor == length
    after = (
        jnp.where(ends, 0, cursor),
        jnp.where(ends, 0, this_lap),
        jnp.where(ends, this_lap, sweep.last_lap),
    )
    sweep = Sweep(applied, *(jnp.where(finite, new, old) for new, old in zip(after, sweep[1:], strict=True)))
    return with_entry_count(RowSparse(ids, steps, length), 2 * count) if sparse else steps, sweep
