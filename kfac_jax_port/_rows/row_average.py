"""The running average of one parameter, kept at the cost of the rows that move."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._rows.access import take_rows, write_rows
from kfac_jax_port._rows.row_sparse import RowSparse, with_rows
from kfac_jax_port._rows.weightings import Weighting

_SMALL = 2**14  # entries of a table, which cost about as much to visit as a small batch's rows


class RowAverage(NamedTuple):
    """A row's stored average ends at its last visit. Visit a row before it moves, and the average is exact.

    It is made from the parameter itself, so it is a mean of values that the row has had, whatever moves it.
    """

    values: jax.Array  # like the parameter, in float32 at least
    marks: jax.Array  # by row, the weighting's mark at its last visit; at first 0

    def after_visiting_all(self, weighting: Weighting, param: jax.Array) -> "RowAverage":
        """Returns it up to date, so that `values` is the average. `param` is the weighting's last iterate."""
        values = weighting.folded(self.values, self.marks, jnp.asarray(param, self.values.dtype))
        return RowAverage(values, jnp.zeros_like(self.marks) + weighting.mark.astype(self.marks.dtype))

    def after_visiting(self, weighting: Weighting, ids: jax.Array, rows: jax.Array) -> "RowAverage":
        """Returns it with the rows `ids` up to date. `rows` are those of the last iterate. Ids may repeat."""
        # The barrier and a test that no mark passes put the read first, or the compiler would copy `marks`.
        marks = jax.lax.optimization_barrier(take_rows(self.marks, ids))
        values = weighting.folded(take_rows(self.values, ids), marks, rows.astype(self.values.dtype))
        marks = jnp.where(marks < -1, marks, weighting.mark.astype(marks.dtype))
        return RowAverage(
            write_rows(self.values, ids, values, add=False), write_rows(self.marks, ids, marks, add=False)
        )


def is_small(update: RowSparse) -> bool:
    """Whether a visit to all rows of the update's table costs about as much as one to its own."""
    return update.num_rows <= 2 * len(update.rows) or math.prod(update.shape) <= _SMALL


def read_before(update: RowSparse, table: jax.Array, ids: jax.Array) -> tuple[jax.Array, RowSparse]:
    """Returns the table's rows `ids`, and the same `update`, which now waits for them.

    The compiler copies a donated table unless every read provably precedes the write.
    """
    rows = jax.lax.optimization_barrier(take_rows(table, ids))
    never = (jnp.abs(rows) * 0 > 0).any()  # which the compiler does not know
    return rows, with_rows(update, jnp.where(never, 0, update.rows))
