"""Finding the bags in a model: which looked-up rows it adds up, with which weights, before anything else."""

import collections
import dataclasses
import functools
import graphlib
import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp

from kfac_jax_port._primitives import LINEAR, SELECTIONS, UNCHANGED
from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.layers import as_bag, as_masked_lookup, looked_up
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.summing import after_step
from kfac_jax_port._tracing.bags.sums import Stage, Sums, following, may_repeat
from kfac_jax_port._tracing.program import Body, Users, Value
from kfac_jax_port._tracing.rearrange import constant_after
from kfac_jax_port._tracing.ties import across, untied_shape
from kfac_jax_port._tracing.uses import Lookup, Taps, Use


def with_bags(uses: Sequence[Use], users: Users, exact: bool) -> list[Use]:
    """One parameter's `uses`, with bags in place of the lookups that go into them, and with their gains.

    Only the values in `users` count as using the rows. With `exact`, all features must share their weights.
    """
    alike: dict[Hashable, list[Lookup]] = collections.defaultdict(list)
    found: list[Use] = []
    for use in uses:
        if isinstance(use, Lookup) and use.features and 0 not in use.output.tap_shape:
            alike[use.folding, use.features[1:]].append(use)
        else:
            found.append(_with_gain(use, users) if isinstance(use, Lookup) else use)
    for lookups in alike.values():
        search = _Search(lookups, users, exact)
        for end in search.ends():
            plain = [_with_gain(lookup, users) for lookup in lookups if lookup.output is end.value]
            if end.parents:
                found.append(_with_gain(as_bag(end, lookups[0]), users))
            elif len(plain) == 1 and plain[0].kind == "lookup" and (masked := search.masked(end)):
                found.append(as_masked_lookup(masked, plain[0]))
            else:
                found += plain
    return found


def _with_gain(lookup: Lookup, users: Users) -> Lookup:
    if lookup.is_projected:
        return lookup
    return dataclasses.replace(lookup, gain=lookup.gain * abs(constant_after(lookup.output, users)))


class _Search:
    """Follows the rows through linear steps. They stop at any value that something else reads too."""

    def __init__(self, lookups: Sequence[Lookup], users: Users, exact: bool) -> None:
        self.users, self.exact = users, exact
        outputs = dict.fromkeys(lookup.output for lookup in lookups)
        self.starts = {x: looked_up([own for own in lookups if own.output is x]) for x in outputs}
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
        self.stops = {value for value, users in self.after.items() if not users}
        self.known: dict[Hashable, Sums | None] = {}  # by value and parents, which most passes share
        self.reached = self._follow(self.stops)[0]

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
        stops = set(self.stops)
        while True:  # rows that stop early are missing from later sums, which may then be none
            found, flowing = self._follow(stops)
            late = self._needless(found, flowing)
            if not late:
                return [sums for value, sums in found.items() if value in stops]
            stops |= late

    def masked(self, sums: Sums) -> Sums | None:
        """A lookup's rows after the data that multiplies them, if nothing reads them before that."""
        last, count = None, math.prod(sums.shape)
        while len(users := self.after[sums.value]) == 1 and users[0] in self.reached:
            sums = self.reached[users[0]]
            is_learned = any("params" in operand.origins for operand in sums.operands)
            if sums.pools or sums.maps or is_learned or not sums.is_exact:
                break
            if len(sums.parents) > 1 or math.prod(sums.shape) != count:
                break
            last = sums if any(operand.is_data for operand in sums.operands) else last
        return last

    def _follow(self, stops: set[Value]) -> tuple[dict[Value, Sums], dict[Value, Sums]]:
        """The values that the rows reach, and those among them from which they go on."""
        found: dict[Value, Sums] = {}
        flowing: dict[Value, Sums] = {}
        for value in self.order:
            parents = [flowing[x] for x in self.before[value] if x in flowing]
            if (key := (value, *parents)) not in self.known and parents:
                if (step := value.producer) and not step.bodies:
                    self.known[key] = after_step(step, value, flowing)
                else:
                    self.known[key] = _crossed(value, parents)
            sums = self.known[key] if parents else self.starts.get(value)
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
