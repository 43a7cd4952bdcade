"""Which arrays of an optax state belong to which parameter.

Paths cannot tell, since a parameter may be named like a state's field. So `init` is traced once more, with
each parameter longer by a number of rows of its own. An array that grows by as many is that parameter's.
"""

import contextvars
import functools
from collections.abc import Collection
from typing import Any

import jax
import optax

from kfac_jax_port._rows.row_sparse import is_row_sparse
from kfac_jax_port._trees import PyTree, Split, is_array, named, replace

# True during that trace. An `init` that runs the model cannot take other lengths, and need not.
probing = contextvars.ContextVar("probing", default=False)


def is_opaque(node: Any) -> bool:
    """A state that indexes whole tables itself says so, and is handed on as it is."""
    return getattr(type(node), "indexes_rows_itself", False)


def owners(
    init: optax.TransformInitFn, params: PyTree, names: Collection[str], state: Any
) -> list[str | None]:
    """For each leaf of `state`, the one of the parameters `names` that its shape depends on, or None.

    A leaf that depends on several, as after `optax.flatten`, is given the first.
    """
    growth = {name: rows for rows, name in enumerate(names, 1)}
    shapes = {}
    for name, leaf in named(params, is_row_sparse).items():
        if name in growth:
            shapes[name] = jax.ShapeDtypeStruct((leaf.shape[0] + growth[name], *leaf.shape[1:]), leaf.dtype)
        elif is_array(leaf):
            shapes[name] = jax.ShapeDtypeStruct(jax.typeof(leaf).shape, jax.typeof(leaf).dtype)
    split = Split.of(replace(params, shapes, is_row_sparse))
    longer = _state_shapes(init, tuple(split.arrays), split.others, split.structure)
    leaves = jax.tree.leaves(state, is_opaque)
    if len(leaves) != len(longer):
        raise ValueError(
            f"The state has {len(leaves)} parts, and `init` makes {len(longer)} for these parameters. Pass "
            "the state of this transformation. A stored K-FAC state needs `migrate` first."
        )

    def owner(leaf: Any, shape: tuple[int, ...]) -> str | None:
        added = {new - old for old, new in zip(getattr(leaf, "shape", ()), shape, strict=False)} - {0}
        return next((name for name in growth if growth[name] in added), next(iter(growth))) if added else None

    return list(map(owner, leaves, longer))


@functools.lru_cache(maxsize=32)  # outside `jit`, every step asks
def _state_shapes(init: optax.TransformInitFn, arrays: tuple[Any, ...], *rest: Any) -> list[tuple[int, ...]]:
    def leaves(params: Split) -> list[Any]:
        return [0 if is_opaque(x) else x for x in jax.tree.leaves(init(params.join()), is_opaque)]

    token = probing.set(True)
    try:
        return [leaf.shape for leaf in jax.eval_shape(leaves, Split(list(arrays), *rest))]
    finally:
        probing.reset(token)
