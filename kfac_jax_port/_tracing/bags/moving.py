"""What the steps that only move elements make of sums of rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._primitives import SELECTIONS, UNCHANGED
from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.sums import Passage, Stage, Sums, may_repeat
from kfac_jax_port._tracing.linear import over_loops
from kfac_jax_port._tracing.ties import (
    tied_size,
)
from kfac_jax_port._tracing.uses import Taps


def move(at: Passage) -> Sums | None:
    name, inputs = at.step.name, at.step.inputs
    if name in UNCHANGED:
        return at.result(lambda _, parent: parent) if len(inputs) == 1 else None
    sides = [side for side, value in enumerate(inputs[: 1 if name == "pad" else None]) if value.is_float]
    indices = tuple(value for value in inputs if not value.is_float)
    is_whole = all(tied_size(at.ties_of(side)) == tied_size(at.first.ties) for side in sides)
    repeats = at.repeats if name in ("broadcast_in_dim", "tile", "gather") else []
    repeats += [at.first] if name == "gather" and at.first.ragged else []
    if not is_whole or not at.parents.keys() <= {*sides} or (repeats and not may_repeat(at.first)):
        return None

    def listing(taps: Taps, *parents: Listing) -> Listing:
        def each(*arrays: jax.Array) -> jax.Array:
            return over_loops(lambda *xs: _moved(at, *xs), at.value)(*arrays, *(taps[x] for x in indices))

        by_side = dict(zip(at.parents, parents, strict=True))
        return lists.moved(each, [by_side.get(side, {}) for side in sides], [*map(at.shape_of, sides)])

    selects = name in SELECTIONS and at.stage not in (
        Stage.WEIGHED,
        Stage.IN_USE,
    )  # so the rest is not counted
    return at.result(listing, operands=indices, pools=selects)


def _moved(at: Passage, array: jax.Array, *others: jax.Array) -> jax.Array:
    """The step, for operands that lack the features."""
    name, params, shape = at.step.name, at.params, at.shape[at.depth :]
    full, index = at.step.inputs[0].shape, at.step.outputs.index(at.value)

    def shrunk(positions: Sequence[int]) -> list[int]:
        return [n * new // old for n, new, old in zip(positions, array.shape, full, strict=True)]

    if name in ("reshape", "squeeze"):
        return array.reshape(shape)
    if name == "broadcast_in_dim":
        return jax.lax.broadcast_in_dim(array, shape, params["broadcast_dimensions"])
    if name == "slice":
        starts, limits = shrunk(params["start_indices"]), shrunk(params["limit_indices"])
        return jax.lax.slice(array, starts, limits, params["strides"])
    if name == "split":
        ends = np.cumsum(params["sizes"]) * array.shape[params["axis"]] // full[params["axis"]]
        return jnp.split(array, ends[:-1], params["axis"])[index]
    if name == "unstack":
        return jax.lax.index_in_dim(array, index, params["axis"], keepdims=False)
    if name == "gather":
        return gathered(at, array, others[0], params["dimension_numbers"], shrunk(params["slice_sizes"]))
    if name == "dynamic_slice":
        return jax.lax.dynamic_slice(array, others, shape, allow_negative_indices=False)
    if name == "dynamic_update_slice":
        return jax.lax.dynamic_update_slice(array, others[0], others[1:], allow_negative_indices=False)
    if name == "scatter":
        return jax.lax.scatter(array, others[1], others[0], params["dimension_numbers"], mode=params["mode"])
    if name == "pad":
        return jax.lax.pad(array, jnp.zeros((), array.dtype), params["padding_config"])
    if name in ("concatenate", "stack"):
        return getattr(jnp, name)([array, *others], params["axis" if name == "stack" else "dimension"])
    return at.step.eqn.primitive.bind(array, **params)


def gathered(
    at: Passage, array: jax.Array, indices: jax.Array, numbers: Any, sizes: Sequence[int]
) -> jax.Array:
    """Unless the step clips an index that is out of range, no gradient passes it."""
    mode = "clip" if at.params["mode"] == jax.lax.GatherScatterMode.CLIP else "fill"
    return jax.lax.gather(array, indices, numbers, sizes, mode=mode, fill_value=0)
