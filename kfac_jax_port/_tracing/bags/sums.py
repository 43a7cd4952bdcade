"""Values whose elements are weighted sums of a table's rows."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.program import Step, Value
from kfac_jax_port._tracing.ties import Ties, through, tied_size, untied_shape
from kfac_jax_port._tracing.uses import Taps


class Stage(enum.IntEnum):
    LOOKED_UP = enum.auto()  # and at most moved
    WEIGHED = enum.auto()
    FUSED = enum.auto()  # by `embedding_bag`
    SUMMED = enum.auto()
    IN_USE = enum.auto()  # summed, and then given to a layer


@dataclasses.dataclass(frozen=True)
class Map:
    """A linear map that the features went through. Rows can share a bag only if it was the same for them."""

    key: Hashable
    varies: Ties  # the digits along which it differs, tied to its operand's rows
    back: Callable[[Taps, jax.Array], jax.Array] = dataclasses.field(compare=False)  # as for `in_groups`


def carried(maps: Sequence[Map], move: Callable[[Ties], Ties]) -> tuple[Map, ...] | None:
    moved = tuple(dataclasses.replace(own, varies=move(own.varies)) for own in maps)
    return (
        moved
        if all(tied_size(a.varies) == tied_size(b.varies) for a, b in zip(maps, moved, strict=True))
        else None
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """Such a value, plus anything that does not come from these rows."""

    value: Value
    ties: Ties  # to the features
    stage: Stage
    listing: Callable[..., Listing]  # from the taps and the parents' listings
    parents: tuple["Sums", ...] = ()
    operands: tuple[Value, ...] = ()  # the taps that its step reads
    pools: bool = False  # its step is part of a bag, and not just what happens to follow one
    is_exact: bool = True  # each term has one weight for all features
    ragged: frozenset[Value] = frozenset()  # the sums of unequal lengths that are among its terms
    maps: tuple[Map, ...] = ()
    is_learned: bool = False  # some weight depends on parameters

    @property
    def shape(self) -> tuple[int, ...]:
        return untied_shape(self.value.tap_shape, self.ties)


def following(
    value: Value, parents: Sequence[Sums], moves: Sequence[Callable[[Ties], Ties]], **fields: Any
) -> Sums | None:
    """`value`, if its parents' features and maps arrive whole and alike, by each one's `moves`."""
    ties = [move(parent.ties) for parent, move in zip(parents, moves, strict=True)]
    maps = {carried(parent.maps, move) for parent, move in zip(parents, moves, strict=True)}
    ragged = [key for parent in parents for key in parent.ragged]
    size = tied_size(parents[0].ties)
    if len({*ties}) > 1 or len(maps) > 1 or None in maps or len(ragged) > len({*ragged}):
        return None
    count = math.prod(untied_shape(value.tap_shape, ties[0]))
    if tied_size(ties[0]) != size or count * size != value.tap_size:
        return None
    inherited: dict[str, Any] = {
        "stage": max(parent.stage for parent in parents),
        "is_exact": all(parent.is_exact for parent in parents),
        "ragged": frozenset(ragged),
        "maps": maps.pop(),
    }
    fields["is_learned"] = fields.get("is_learned") or any(parent.is_learned for parent in parents)
    return Sums(value, ties[0], parents=tuple(parents), **(inherited | fields))


def may_repeat(parent: Sums) -> bool:
    """A bag that goes into many sums is an input of what follows. Listing those would square their number."""
    return parent.stage < Stage.FUSED


class Passage:
    """A step, one of its results, and by their places the operands that are such arrays."""

    def __init__(self, step: Step, value: Value, parents: dict[int, Sums]) -> None:
        self.step, self.value, self.parents, self.params = step, value, parents, step.params
        self.moves = {side: functools.partial(through, step, side, value) for side in parents}
        self.side, self.first = next(iter(parents.items()))
        self.ties, self.depth = self.moves[self.side](self.first.ties), len(value.body.loops)
        self.shape = untied_shape(value.tap_shape, self.ties)
        self.stage = max(own.stage for own in parents.values())

    def result(self, listing: Callable[..., Listing], **fields: Any) -> Sums | None:
        return following(
            self.value, [*self.parents.values()], [*self.moves.values()], listing=listing, **fields
        )

    def ties_of(self, side: int) -> Ties:
        return through(self.step, side, self.value, self.ties, backward=True)

    def shape_of(self, side: int) -> tuple[int, ...]:
        return untied_shape(self.step.inputs[side].tap_shape, self.ties_of(side))

    def aligned(self, array: jax.Array) -> jax.Array:
        """With as many axes as the result's lists, where the operand was a scalar."""
        return jnp.expand_dims(array, range(self.depth, self.depth + len(self.shape) + 1 - array.ndim))

    def broadcast(self, listing: Listing) -> Listing:
        return lists.mapped(lambda x: jnp.broadcast_to(self.aligned(x), (*self.shape, x.shape[-1])), listing)

    @property
    def repeats(self) -> list[Sums]:
        return [own for own in self.parents.values() if math.prod(own.shape) < math.prod(self.shape)]
