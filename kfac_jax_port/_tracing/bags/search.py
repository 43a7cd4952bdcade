"""Finding the bags in a model: which looked-up rows it adds up, with which weights, before anything else."""

import collections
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
from kfac_jax_port._tracing.bags.summing import after_step
from kfac_jax_port._tracing.bags.sums import Stage, Sums, following, may_repeat
from kfac_jax_port._tracing.linear import widened
from kfac_jax_port._tracing.lookups import examples_of
from kfac_jax_port._tracing.primitives import ELEMENTWISE, LINEAR, SELECTIONS, UNCHANGED
from kfac_jax_port._tracing.program import Body, Users, Value
from kfac_jax_port._tracing.rearrange import constant_after
from kfac_jax_port._tracing.ties import across, in_groups, of_axes, tied_last, untied_shape
from kfac_jax_port._tracing.uses import Entries, Lookup, Taps, Use
from kfac_jax_port._tracing.views import Run


def with_bags(uses: Sequence[Use], users: Users, exact: bool) -> list[Use]:
    """One parameter's `uses`, with bags in place of the lookups that go into them, and with their gains.

    Only the values in `users` count as using the rows. With `exact`, all features must share their weights.
    """
    alike, found = collections.defaultdict(list), []
    for use in uses:
        if isinstance(use, Lookup) and use.features and 0 not in use.output.tap_shape:
            alike[use.folding, use.features[1:]].append(use)
        else:
            found.append(use)
    for lookups in alike.values():
        search = _Search(lookups, users, exact)
        for end in search.ends():
            plain = (_masked(x, search.masked(x.output)) for x in lookups if x.output is end.value)
            found += [_bag(end, lookups[0])] if end.parents else plain
    for index, use in enumerate(found):
        if isinstance(use, Lookup):
            found[index] = dataclasses.replace(use, gain=use.gain * abs(constant_after(use.output, users)))
    return found


class _Search:
    """Follows the rows through linear steps. They stop at any value that something else reads too."""

    def __init__(self, lookups: Sequence[Lookup], users: Users, exact: bool) -> None:
        self.users, self.exact = users, exact
        outputs = dict.fromkeys(lookup.output for lookup in lookups)
        self.starts = {x: _looked_up([own for own in lookups if own.output is x]) for x in outputs}
        self.after: dict[Value, list[Value]] = {}
        self.before: dict[Value, list[Value]] = collections.defaultdict(list)
        pending = list(outputs)
        while pending:
            if (value := pending.pop()) not in self.after:
                self.after[value] = self._linear_users(value)
                pending += self.after[value]
                for user in self.after[value]:
                    self.before[user].append(value)
        self.order = list(graphlib.TopologicalSorter({x: self.before[x] for x in self.after}).static_order())

    def _linear_users(self, value: Value) -> list[Value]:
        found = []
        for user in self.users.get(value, ()):
            scan = user.body.step
            if user.producer is None and scan and (index := user.body.inputs.index(user)) in scan.carried:
                if not _accumulates(user.body, index - scan.carried.start):
                    return []
                found += [scan.outputs[index - scan.carried.start]] if value.body is not user.body else []
            elif user.producer and not user.producer.bodies and user.producer.name not in LINEAR:
                return []
            else:
                found.append(user)
        return found

    def ends(self) -> list[Sums]:
        stops = {value for value, users in self.after.items() if not users}
        while True:  # rows that stop early are missing from later sums, which may then be none
            found, flowing = self._follow(stops)
            late = self._needless(found, flowing)
            if not late:
                return [sums for value, sums in found.items() if value in stops]
            stops |= late

    def masked(self, value: Value) -> Sums:
        """A lookup's output after the data that multiplies it, if nothing reads it before that."""
        sums = last = self.starts[value]
        while len(users := self.after[sums.value]) == 1 and (step := users[0].producer):
            keeps_rows = step.name in (*UNCHANGED, *ELEMENTWISE) and users[0].shape == value.shape
            after = after_step(step, users[0], {sums.value: sums}) if keeps_rows else None
            if not after or after.maps or not after.is_exact or len(after.parents) > 1:
                break
            if any("params" in operand.origins for operand in after.operands):
                break
            sums, last = after, after if any(operand.is_data for operand in after.operands) else last
        return last

    def _follow(self, stops: set[Value]) -> tuple[dict[Value, Sums], dict[Value, Sums]]:
        """The values that the rows reach, and those among them from which they go on."""
        found: dict[Value, Sums] = {}
        flowing: dict[Value, Sums] = {}
        for value in self.order:
            parents, step = [flowing[x] for x in self.before[value] if x in flowing], value.producer
            sums = self.starts.get(value)
            if parents and step and not step.bodies:
                sums = after_step(step, value, flowing)
            elif parents:
                sums = _crossed(value, parents)
            if sums and (sums.is_exact or not self.exact):
                found[value] = sums
                if value not in stops:
                    flowing[value] = sums
        return found, flowing

    def _needless(self, found: dict[Value, Sums], flowing: dict[Value, Sums]) -> set[Value]:
        """The flowing values that have a user which leads to no bag."""
        passes: set[Value] = set()
        for value in reversed(flowing):
            users = [found.get(user) for user in self.after[value]]
            if all(own and (own.pools or own.value in passes) for own in users):
                # Rows that are only taken apart stay one lookup, which keeps the program small.
                only_selected = all(own and _is_selection(own) and own.value not in passes for own in users)
                passes |= set() if only_selected and len(users) > 1 else {value}
        return flowing.keys() - passes


def _is_selection(sums: Sums) -> bool:
    step = sums.value.producer
    return step is not None and step.name in SELECTIONS and step.name != "gather"


def _accumulates(body: Body, position: int) -> bool:
    """Whether a scan only adds to its carry, and reads it nowhere."""
    assert body.step is not None
    holders, last = {body.inputs[body.step.carried[position]]}, body.outputs[position]
    for step in body.steps:
        if holds := [side for side, value in enumerate(step.inputs) if value in holders]:
            is_sum = (step.name in ("add", "add_any") and len(holds) == 1) or (step.name, holds) == (
                "sub",
                [0],
            )
            is_choice = step.name == "select_n" and len(holds) == len(step.inputs) - 1
            if not (is_sum or is_choice or (step.name in UNCHANGED and len(step.inputs) == 1)):
                return False
            holders.update(step.outputs)
    return [value for value in body.outputs if value in holders] == [last] and not last.consumers


def _crossed(value: Value, parents: Sequence[Sums]) -> Sums | None:
    """A value at the edge of a scan, a cond or a remat."""
    moves = [functools.partial(across, parent.value, value) for parent in parents]
    shape, depth = untied_shape(value.tap_shape, moves[0](parents[0].ties)), len(value.body.loops)
    owner = value.producer or value.body.step
    ran = (value.body.ran,) if owner and owner.name == "cond" and not value.producer else ()

    def one(taps: Taps, parent: Sums, listing: Listing) -> Listing:
        if len(parent.shape) > len(shape):  # a carry that adds up the iterations
            return lists.summed(listing, [depth])
        if len(parent.shape) < len(shape):  # a constant of all of them
            listing = lists.mapped(lambda x: jnp.expand_dims(x, depth - 1), listing)
            return lists.mapped(lambda x: jnp.broadcast_to(x, (*shape, x.shape[-1])), listing)
        if ran:
            is_taken = jnp.expand_dims(taps[ran[0]], range(depth, len(shape) + 1))
            return lists.mapped(lambda x: jnp.where(is_taken, x, 0), listing)
        return listing

    def listing(taps: Taps, *listings: Listing) -> Listing:
        return lists.added([one(taps, *pair) for pair in zip(parents, listings, strict=True)])

    if any(len(parent.shape) < len(shape) and not may_repeat(parent) for parent in parents):
        return None
    if any(len(parent.shape) > len(shape) for parent in parents):
        return following(value, parents, moves, listing=listing, stage=Stage.SUMMED, pools=True)
    return following(value, parents, moves, listing=listing, operands=ran)


def _looked_up(lookups: Sequence[Lookup]) -> Sums:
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
    )


def _masked(lookup: Lookup, masked: Sums) -> Lookup:
    """`lookup`, without the ids whose rows are multiplied by zero."""
    if not masked.parents or lookup.kind == "bag":
        return lookup
    bag = _bag(masked, lookup)

    def entries(taps: Taps) -> Entries:
        found = lookup.entries(taps)
        is_read = (bag.entries(taps).weights.reshape(lookup.num_rows, -1) != 0).any(1)
        return found._replace(ids=jnp.where(is_read, found.ids, lookup.folding.shape[1]))

    return dataclasses.replace(lookup, entries=entries, operands=bag.operands)


def _bag(end: Sums, like: Lookup) -> Lookup:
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
        return columns(in_order(matrix).reshape(count, *features.shape))[0] * features.gain

    def entry_gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        found = entries(taps)
        return gradients(taps, cotangent)[found.rows] * found.weights[:, None]

    operands = tuple(dict.fromkeys(operand for sums in order for operand in sums.operands))
    readers = (operands, entries, gradients, by_rows)
    bag = Lookup(like.name, value, "bag", like.folding, *readers, count, examples, entry_gradients)
    return dataclasses.replace(bag, is_padded=not end.ragged, gain=like.gain)
