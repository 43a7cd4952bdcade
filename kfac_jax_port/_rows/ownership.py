"""Which arrays of an optax state belong to which parameter.

Paths cannot tell, since a parameter may be named like a state's field. So `init` is traced once more, with
each parameter longer by a number of rows of its own. An array that grows by as many is that parameter's.
"""

import contextvars
from collections.abc import Callable, Collection
from typing import Any

import jax
import optax

from kfac_jax_port._rows.row_sparse import is_row_sparse
from kfac_jax_port._trees import PyTree, Split, is_array, named, replace

# True during that trace. An `init` that runs the model cannot take other lengths, and need not.
probing = contextvars.ContextVar("probing", default=False)


class MovesIdleRows(ValueError):
    """Raised inside `lazy` by a transformation that moves more rows of some tables than it was given.

    `lazy` then asks its state's `moved_rows(name, gradient)` for all of them, and calls it again.
    """

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(f"Weight decay moves idle rows of {sorted(names)}. Leave `touched_ids` to `lazy`.")
        self.names = names


def is_opaque(node: Any) -> bool:
    """A state that indexes whole tables itself says so, and is handed on as it is.

    Given the extra argument `row_check`, its transformation should return the updates and the state as they
    came. `lazy` can then check the stages around it, and need not trace it twice.
    """
    return hasattr(type(node), "indexes_rows_itself")


def holds_opaque(state: optax.OptState) -> bool:
    """Returns whether any part of a state indexes whole tables itself, as this library's stages do."""
    return any(map(is_opaque, jax.tree.leaves(state, is_opaque)))


def with_leaves(state: optax.OptState, leaves: dict[Any, Any]) -> optax.OptState:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path, leaf), state, is_leaf=is_opaque)


class Ownership:
    def __init__(self, init: optax.TransformInitFn) -> None:
        def leaves(params: Split) -> list[Any]:
            return [0 if is_opaque(x) else x for x in jax.tree.leaves(init(params.join()), is_opaque)]

        self._leaves = jax.jit(leaves)  # which remembers its traces; outside `jit`, every step asks

    def __call__(self, state: Any, params: PyTree, names: Collection[str]) -> dict[Any, tuple[str, Any]]:
        """The arrays of `state` whose shapes depend on the parameters `names`: by path, a name and the array.

        One that depends on several, as after `optax.flatten`, is given the first.
        """
        if not names:
            return {}
        growth = {name: rows for rows, name in enumerate(names, 1)}
        leaves = jax.tree.leaves_with_path(state, is_opaque)
        longer = _probed(self._leaves.eval_shape, params, growth)
        if len(leaves) != len(longer):
            raise ValueError(
                f"The state has {len(leaves)} parts, and `init` makes {len(longer)} for these parameters. "
                "Pass the state of this transformation. A stored K-FAC state needs `migrate` first."
            )
        found = {}
        for (path, leaf), other in zip(leaves, longer, strict=True):
            sizes = zip(getattr(leaf, "shape", ()), other.shape, strict=False)
            if added := {new - old for old, new in sizes} - {0}:
                found[path] = (
                    next((name for name in growth if growth[name] in added), next(iter(names))),
                    leaf,
                )
        return found

    def traced(self, params: PyTree) -> Any:
        """The jaxpr from the arrays of `params` to the leaves of the state."""
        return _probed(jax.make_jaxpr(self._leaves), params, {})


def _probed(trace: Callable[[Split], Any], params: PyTree, growth: dict[str, int]) -> Any:
    shapes = {}
    for name, leaf in named(params, is_row_sparse).items():
        if name in growth or is_row_sparse(leaf):
            rows = leaf.shape[0] + growth.get(name, 0)
            shapes[name] = jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)
        elif is_array(leaf):
            shapes[name] = jax.ShapeDtypeStruct(jax.typeof(leaf).shape, jax.typeof(leaf).dtype)
    token = probing.set(True)
    try:
        return trace(Split.of(replace(params, shapes, is_row_sparse)))
    finally:
        probing.reset(token)
