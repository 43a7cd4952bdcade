"""Blocks made of each example's own gradient: their squares, or their outer products."""

import collections
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.block import Block
from kfac_jax_port._curvature.linear import in_all_groups
from kfac_jax_port._rows import first_occurrence
from kfac_jax_port._tracing import Layer, Linear, Lookup, Taps

_CHUNK_ELEMENTS = 1 << 22  # of per-example gradients held at a time


def second_moments(block: Block, layers: Sequence[Layer], taps: Taps, cotangents: Taps) -> list[jax.Array]:
    """Terms that add up to the block's factor. Uses on the same examples add up before the square."""
    alike = collections.defaultdict(list)
    for layer in layers:
        alike[layer.num_examples if isinstance(layer, Lookup) else layer.arrangement.examples].append(layer)
    return [_moment(block, group, examples, taps, cotangents) for examples, group in alike.items()]


def _moment(block: Block, layers: Sequence[Layer], examples: int, taps: Taps, cotangents: Taps) -> jax.Array:
    first, (shape,) = layers[0], block.shapes
    lookups = [layer for layer in layers if isinstance(layer, Lookup)]
    if not block.output_full and len(lookups) == len(layers):
        return first.folding.unfold(_lookup_squares(lookups, taps, cotangents), shape).reshape(1, -1)
    if not block.output_full and len(layers) == 1 and isinstance(first, Linear):
        inputs, gradients = _rows(first, taps, cotangents)
        if inputs.shape[2] == 1:  # one row an example: the squares factor
            squares = jnp.einsum("gnti,gnto->gio", inputs**2, gradients**2, precision=factors.HIGHEST)
            return _unfold(first, squares, shape)[None]

    limit = max(_CHUNK_ELEMENTS // math.prod(shape), 1)
    chunk = max(size for size in range(1, min(examples, limit) + 1) if examples % size == 0)
    parts = [_gradients(layer, shape, chunk, taps, cotangents) for layer in layers]

    def moment(start: jax.Array) -> jax.Array:
        return factors.second_moment(sum(part(start) for part in parts)[None], block.output_full)  # type: ignore[index]

    first_chunk = moment(jnp.int32(0))
    return jax.lax.fori_loop(1, examples // chunk, lambda i, total: total + moment(i * chunk), first_chunk)


def _rows(layer: Linear, taps: Taps, cotangents: Taps) -> tuple[jax.Array, jax.Array]:
    """Inputs and gradients as `(groups, examples, rows of an example, columns)`."""
    gradients = layer.gradients(taps, cotangents[layer.output])
    inputs = layer.inputs(taps) if layer.inputs else jnp.ones_like(gradients[..., :1])
    inputs = jnp.where((gradients != 0).any(-1, keepdims=True), inputs, 0)
    shape = (len(gradients), layer.arrangement.examples, -1)
    return inputs.reshape(*shape, inputs.shape[-1]), gradients.reshape(*shape, gradients.shape[-1])


def _unfold(layer: Linear, present: jax.Array, shape: Sequence[int]) -> jax.Array:
    return layer.folding.unfold(in_all_groups(layer, present), shape).ravel()


def _gradients(
    layer: Layer, shape: Sequence[int], chunk: int, taps: Taps, cotangents: Taps
) -> Callable[[jax.Array], jax.Array]:
    """A function from a chunk's first example to the chunk's flat gradients."""
    if isinstance(layer, Linear):
        arrays = _rows(layer, taps, cotangents)

        def of_linear(start: jax.Array) -> jax.Array:
            inputs, gradients = (jax.lax.dynamic_slice_in_dim(array, start, chunk, 1) for array in arrays)
            products = jnp.einsum("gnti,gnto->ngio", inputs, gradients, precision=factors.HIGHEST)
            return jax.vmap(lambda product: _unfold(layer, product, shape))(products)

        return of_linear
    entries, rows = layer.entries(taps), layer.entry_gradients(taps, cotangents[layer.output])

    def of_lookup(start: jax.Array) -> jax.Array:
        tables = jnp.zeros((chunk, *layer.folding.shape), rows.dtype)
        at = tables.at[entries.examples - start, 0, entries.ids]
        tables = at.add(rows, mode="drop", wrap_negative_indices=False)
        return jax.vmap(lambda table: layer.folding.unfold(table, shape).ravel())(tables)

    return of_lookup


def _lookup_squares(layers: Sequence[Lookup], taps: Taps, cotangents: Taps) -> jax.Array:
    """Squared gradients of a table, in time linear in the lookups."""
    entries = [layer.entries(taps) for layer in layers]
    ids = jnp.concatenate([found.ids for found in entries])
    rows = jnp.concatenate([layer.entry_gradients(taps, cotangents[layer.output]) for layer in layers])
    slots = first_occurrence(ids, jnp.concatenate([found.examples for found in entries]))
    squares = jax.ops.segment_sum(rows, slots, len(ids)) ** 2
    return jax.ops.segment_sum(squares, ids, layers[0].folding.shape[1])[None]
