"""Python integers in a batch, outside `jit`.

One such as a step's number must be traced, or each value would compile the update again. One such as a
length must not, or the loss could not slice by it. Tracing the loss both ways tells which it is.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._trees import PyTree

# What comes of slicing by a tracer, looking one up, calling a method of `int` on it, or checking its type.
_NEEDS_THE_NUMBER = TypeError, ValueError, LookupError, AttributeError, AssertionError


class IntegerTracer:
    def __init__(self) -> None:
        self._traceable: dict[Hashable, list[int]] = {}  # by the batch's structure and its integers' places

    def __call__(self, batch: PyTree, blocks_of: Callable[[PyTree], Any]) -> PyTree:
        """`batch`, with an array in place of each integer that leaves `blocks_of(batch)` as it is."""
        leaves, structure = jax.tree.flatten(batch)
        places = tuple(i for i, leaf in enumerate(leaves) if type(leaf) is int and abs(leaf) < 2**31)
        if not places or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return batch

        def with_arrays(chosen: list[int]) -> PyTree:
            arrays = [jnp.asarray(x) if i in chosen else x for i, x in enumerate(leaves)]
            return jax.tree.unflatten(structure, arrays)

        if (structure, places) not in self._traceable:
            expected, chosen = blocks_of(batch), list[int]()
            for place in places:
                try:
                    chosen += [place] * (blocks_of(with_arrays([*chosen, place])) == expected)
                except _NEEDS_THE_NUMBER:  # the loss ran with the number itself, so it needs that
                    continue
            self._traceable[structure, places] = chosen
        return with_arrays(self._traceable[structure, places])
