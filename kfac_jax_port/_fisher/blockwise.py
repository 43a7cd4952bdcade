"""Applying a function of each block's two factors to a tree, whose row-sparse leaves stay so."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._curvature import Block
from kfac_jax_port._rows import RowSparse, densified, is_row_sparse, with_rows
from kfac_jax_port._tracing import Folding
from kfac_jax_port._trees import Leaves, is_array


@jax.jit(static_argnums=(0, 1))
def apply_blocks(
    fn: Callable[..., jax.Array], blocks: tuple[Block, ...], arguments: Mapping[str, Any], leaves: Leaves
) -> Leaves:
    """`fn(*arguments[block], matrices)`. The last two arguments are the input's and the output's side."""
    results: Leaves = {}
    for block in blocks:
        own = {name: leaves[name] for name in block.names}
        specs = {name: placement.spec_of(x) if is_array(x) else jax.P() for name, x in own.items()}
        apply = functools.partial(_apply_block, fn, block)
        results |= placement.auto_sharded(apply, arguments[block.name], own, specs=specs)
    return results


def _apply_block(fn: Callable[..., jax.Array], block: Block, arguments: Any, leaves: Leaves) -> Leaves:
    *options, inputs, outputs = arguments
    fn, leaf = functools.partial(fn, *options), leaves[block.name]
    if is_row_sparse(leaf) and len(leaves) == 1:
        # With a diagonal factor on the rows' axis, rows do not mix: only theirs are read.
        def picked(side: Any) -> Any:
            by_row = jax.tree.map(lambda diagonal: diagonal.reshape(leaf.num_rows, -1), side)
            return jax.tree.map(
                lambda x: x.at[leaf.ids].get(mode="fill", fill_value=0).reshape(1, -1), by_row
            )

        rows = None
        flat = leaf.rows.reshape(1, len(leaf.ids), math.prod(leaf.shape[1:])).astype(block.dtype)
        if block.by_rows and not block.input_full:
            rows = fn(picked(inputs), outputs, flat)
        elif block.foldings[0] == Folding.by_rows(leaf.shape).transposed and not block.output_full:
            rows = fn(inputs, picked(outputs), flat.mT).mT
        elif block.foldings[0] == Folding.flat(leaf.shape) and not block.output_full:
            rows = fn(inputs, picked(outputs), flat.reshape(1, 1, -1))
        if rows is not None:
            return {block.name: with_rows(leaf, rows.reshape(leaf.rows.shape).astype(leaf.dtype))}
    results = block.unfold(fn(inputs, outputs, block.fold({n: densified(x) for n, x in leaves.items()})))
    results = {name: x.astype(jnp.result_type(leaves[name].dtype, 1.0)) for name, x in results.items()}
    return {
        n: RowSparse(jnp.arange(len(x)), x, len(x)) if is_row_sparse(leaves[n]) else x
        for n, x in results.items()
    }
