"""The norm of a tree that holds row-sparse values."""

import jax
import optax

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows.packing import pack_sparse
from kfac_jax_port._rows.row_sparse import RowSparse, is_row_sparse
from kfac_jax_port._trees import PyTree


@with_default_promotion
def global_norm(tree: PyTree) -> jax.Array:
    """`optax.global_norm`, also for `RowSparse` leaves. It is the norm of the dense tree, at the rows' cost.

    Args:
        tree: Gradients or updates. A row-sparse leaf's repeated ids are added up first.

    Examples:
        >>> float(global_norm({"table": RowSparse(jnp.array([1, 1]), jnp.full((2, 1), 2.0), 9), "bias": 3.0}))
        5.0
    """
    leaves = jax.tree.leaves(tree, is_row_sparse)
    dense, sparse = [x for x in leaves if not is_row_sparse(x)], [x for x in leaves if is_row_sparse(x)]
    return optax.tree.norm([dense, _merged_rows(sparse) if sparse else []])


@jax.jit
def _merged_rows(values: list[RowSparse]) -> list[jax.Array]:
    def merge(values: list[RowSparse]) -> list[jax.Array]:
        return [rows for pack in pack_sparse({str(i): x for i, x in enumerate(values)}) for rows in pack.rows]

    return placement.auto_sharded(merge, values, specs=placement.shares_of)
