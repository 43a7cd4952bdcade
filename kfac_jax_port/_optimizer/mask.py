"""Which parameters weight decay touches."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from kfac_jax_port._trees import PyTree, by_prefix, for_params


def decaying_names(mask: Any, params: PyTree, whole: PyTree, own: Collection[str]) -> frozenset[str]:
    """Those of the parameters `own` that `mask` lets decay. `whole` is all that the loss takes."""
    if mask is None:
        return frozenset(own)
    tree = for_params(mask, params)
    flags = by_prefix("mask", tree, whole)
    for name in (name for name in own if name in flags):
        if isinstance(flag := flags[name], jax.core.Tracer) or np.ndim(flag) or flag not in (True, False):
            raise TypeError(
                f"`mask` is {flag!r} for {name!r}. Give True or False for each parameter as a whole, from "
                "its path or its shape."
            )
    # A mask that only says True would have no effect if the rest decayed too, so it lists all that do.
    lists_all = {bool(np.all(flag)) for flag in jax.tree.leaves(tree)} == {True}
    return frozenset(name for name in own if flags.get(name, not lists_all))
