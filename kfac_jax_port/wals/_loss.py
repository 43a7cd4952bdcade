"""The objective, for the whole matrix or a minibatch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import _placement as placement
from .._checks import with_default_promotion
from ._chunks import Chunk, Tiles, einsum, for_each_chunk
from ._factors import Factors, tables
from ._format import record_of
from ._inputs import batch_ids
from ._layout import Side
from ._objective import Record
from ._problem import Problem, sides
from ._solvers import gramian
from ._terms import check_weights, terms_of


class Loss(NamedTuple):
    """The parts of the objective. `sqrt(error / weight)` is the weighted RMS error.

    Attributes:
        error: `Σ W_ij (M_ij − u_i·v_j)²`, over stored and unobserved cells.
        regularization: `Σ λ_i ‖u_i‖² + Σ λ_j ‖v_j‖²`.
        weight: `Σ W_ij`.
    """

    error: jax.Array
    regularization: jax.Array
    weight: jax.Array

    @property
    def total(self) -> jax.Array:
        """What the sweeps minimise: `error + regularization`."""
        return self.error + self.regularization


@with_default_promotion
def loss(factors: Factors, problem: Problem, *, row_ids: Any = None, col_ids: Any = None) -> Loss:
    """The objective over all cells, or over those of some rows or of some columns (-1 is padding).

    A minibatch takes its share, by count, of the other table's regularization. So the losses of minibatches
    that cover the matrix once add up to the whole.
    """
    if row_ids is not None and col_ids is not None:
        raise ValueError("Got both row_ids and col_ids; a minibatch is of rows or of columns, so pass one.")
    by_row, by_col = sides(problem)
    rows, cols = tables(factors, problem.shape)
    check_weights(by_row, record := record_of(factors.version))
    if col_ids is None:
        return _jitted_loss(
            rows, cols, record, by_row, by_col, batch_ids("row_ids", row_ids, problem.shape[0])
        )
    return _jitted_loss(cols, rows, record, by_col, by_row, batch_ids("col_ids", col_ids, problem.shape[1]))


def _chunk_sums(
    chunk: Chunk, batch: jax.Array, gram: jax.Array, unobserved: jax.Array, ridge: jax.Array
) -> tuple[None, jax.Array]:
    """Returns the error and the penalty of a chunk's rows, their entries' weight, and their number."""

    def add_stored(sums: jax.Array, tiles: Tiles) -> jax.Array:
        predicted = tiles.predict(batch)
        # The Gramian's term below counts a stored cell as an unobserved zero; take that back.
        error = (unobserved + tiles.weights) * (tiles.values - predicted) ** 2 - unobserved * predicted**2
        return sums + jnp.stack([error.sum(), tiles.weights.sum()])

    error, weight = chunk.fold(add_stored, jnp.zeros(2, gram.dtype))
    error += unobserved * (einsum("nr,rs->ns", batch, gram) * batch).sum()
    penalty = (ridge[chunk.ids][:, None] * batch**2).sum()
    return None, jnp.stack([error, penalty, weight, chunk.used.sum()], dtype=gram.dtype)


def _loss(
    rows: jax.Array, cols: jax.Array, record: Record | None, side: Side, other: Side, ids: jax.Array | None
) -> Loss:
    unobserved, ridge, _, scales = terms_of(side, record)
    height, width = side.shape
    gram = gramian(cols, width)
    unobserved = unobserved.astype(gram.dtype)

    def add(state: tuple[jax.Array, jax.Array], chunk: Chunk) -> tuple[jax.Array, jax.Array]:
        batch = chunk.read(rows, chunk.used).astype(gram.dtype)
        _, of_chunk = chunk.divided(_chunk_sums, batch, gram, unobserved, ridge)
        # Kahan's summation: a plain sum over thousands of chunks would hide the last sweeps' progress.
        sums, lost = state
        terms = of_chunk + lost
        return sums + terms, terms - ((sums + terms) - sums)

    zeros = jnp.zeros(4, gram.dtype)
    (error, penalty, weight, num_rows), _ = for_each_chunk(
        add, (zeros, zeros), side, cols, ids, scales=scales
    )
    col_ridge = jnp.pad(terms_of(other, record).ridge.astype(gram.dtype), (0, len(cols) - width))
    col_penalty = (col_ridge[:, None] * cols.astype(gram.dtype) ** 2).sum()
    return Loss(
        error=jnp.maximum(error, 0),
        regularization=penalty + num_rows / height * col_penalty,
        weight=weight + unobserved * num_rows * width,
    )


@jax.jit
def _jitted_loss(*args: Any) -> Loss:
    return placement.auto_sharded(_loss, *args)
