"""What becomes of a batch's integers where this library, and not the user, calls `jit` or traces."""

from collections.abc import Sequence

import jax
import numpy as np

from kfac_jax_port._tracing.program import Program
from kfac_jax_port._trees import PyTree


def too_wide(batch: PyTree) -> tuple[int, ...]:
    """The places among the batch's leaves of NumPy integers that JAX would cut to their low 32 bits."""
    places = []
    for place, leaf in enumerate(jax.tree.leaves(batch)):
        if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
            narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
            if narrow != leaf.dtype and (leaf.astype(narrow) != leaf).any():
                places.append(place)
    return tuple(places)


def check_unread(program: Program, batch: PyTree, wide: Sequence[int]) -> None:
    """Refuses a loss that reads one of those. A field that it ignores, such as a time stamp, does no harm."""
    leaves = jax.tree.leaves_with_path(batch) if wide else []
    for path, leaf in (leaves[place] for place in wide):
        if any(value.consumers and argument is leaf for value, argument in program.arguments.items()):
            raise ValueError(
                f"`batch{jax.tree_util.keystr(path)}` holds integers beyond 32 bits, which JAX would cut to "
                "their low bits. Hash or renumber them in NumPy first, or set `jax_enable_x64`."
            )
