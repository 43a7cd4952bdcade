"""From lookups to sums of rows, and from those to a layer."""

import dataclasses
import functools
import graphlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.arrangement import Arrangement
from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.sums import Stage, Sums
from kfac_jax_port._tracing.linear import times, widened
from kfac_jax_port._tracing.lookups import examples_of
from kfac_jax_port._tracing.ties import in_groups, of_axes, tied_last, untied_shape
from kfac_jax_port._tracing.uses import Entries, Lookup, Taps
from kfac_jax_port._tracing.views import Run


def looked_up(lookups: Sequence[Lookup]) -> Sums:
    """The output of lookups that share one, as those of a table that is joined to itself do."""
    first, value = lookups[0], lookups[0].output
    assert first.features is not None
    depth = len(value.body.loops)
    ties = of_axes(value.tap_shape, [place + depth for place in first.features.places])
    shape = untied_shape(value.tap_shape, ties)

    def loops_first(array: jax.Array) -> jax.Array:
        array = array.reshape(*shape[depth:], *shape[:depth], -1)
        return jnp.moveaxis(array, range(len(shape) - depth, len(shape)), range(depth))

    def one(taps: Taps, lookup: Lookup) -> Listing:
        ids, weights, rows, _ = lookup.entries(taps)
        ids = jnp.where(ids < lookup.folding.shape[1], ids + 1, 0)
        if lookup.is_padded:
            return {None: lists.Lists(loops_first(ids), loops_first(weights))}
        flat = lists.Flat(ids, weights, jnp.where(rows < lookup.num_rows, rows + 1, 0), lookup.num_rows)
        return lists.of_flat(lookup, flat, loops_first(lists.numbered([lookup.num_rows]))[..., 0])

    return Sums(
        value,
        ties,
        Stage.FUSED if first.kind == "bag" else Stage.LOOKED_UP,
        lambda taps: lists.added([one(taps, lookup) for lookup in lookups]),
        operands=tuple(operand for lookup in lookups for operand in lookup.operands),
        ragged=frozenset() if first.is_padded else frozenset([value]),
        is_learned=first.is_learned,
    )


def as_bag(end: Sums, like: Lookup) -> Lookup:
    """The layer whose output is `end`, for the table and the columns of `like`."""
    assert like.features is not None
    features, value, graph, pending = like.features, end.value, {}, [end]
    while pending:
        if (sums := pending.pop()) not in graph:
            graph[sums] = sums.parents
            pending += sums.parents
    order = list(graphlib.TopologicalSorter(graph).static_order())
    depth, count = len(value.body.loops), math.prod(end.shape)
    sizes = zip(end.shape[depth:], value.shape, strict=True)
    examples = next((size for size, full in sizes if size > 1 or size == full), 1)
    columns = Arrangement(((Run(count),), *features.axes), (0, *features.starts), ())

    def loops_last(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array, range(depth), range(len(end.shape) - depth, len(end.shape)))

    def entries(taps: Taps) -> Entries:
        found: dict[Sums, Listing] = {}
        for sums in order:
            found[sums] = sums.listing(taps, *(found[parent] for parent in sums.parents))
        ids, weights, rows, _ = lists.flattened(lists.mapped(loops_last, found[end]))
        ids = jnp.where(ids > 0, ids - 1, like.folding.shape[1])
        return Entries(ids, weights, rows - 1, examples_of(rows - 1, count, examples))

    def in_order(matrix: jax.Array) -> jax.Array:
        return loops_last(matrix.reshape(*end.shape, -1)).reshape(count, -1)

    def by_rows(array: jax.Array) -> jax.Array:
        return in_order(tied_last(array, end.ties))

    def gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        matrix = tied_last(widened(cotangent), end.ties)
        for own in reversed(end.maps):
            matrix = in_groups(functools.partial(own.back, taps), matrix, own.varies, end.ties)
        return times(columns.matrix(in_order(matrix).reshape(count, *features.shape)), features.gain)

    def entry_gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        found = entries(taps)
        return gradients(taps, cotangent)[found.rows] * found.weights[:, None]

    operands = tuple(dict.fromkeys(operand for sums in order for operand in sums.operands))
    readers = (operands, entries, gradients, by_rows)
    bag = Lookup(like.name, value, "bag", like.folding, *readers, count, examples, entry_gradients)
    return dataclasses.replace(bag, is_padded=not end.ragged, gain=like.gain, is_learned=end.is_learned)


def as_masked_lookup(end: Sums, lookup: Lookup) -> Lookup:
    """`lookup`, without the ids whose rows are multiplied by zero on their way to `end`."""
    bag = as_bag(end, lookup)

    def entries(taps: Taps) -> Entries:
        found = bag.entries(taps)
        ids = jnp.where(found.weights != 0, found.ids, lookup.folding.shape[1])
        return found._replace(ids=ids, weights=jnp.ones(len(ids), jnp.float32))

    return dataclasses.replace(bag, kind="lookup", entries=entries, gradients=bag.entry_gradients)
