"""Which rows of a table the microbatches of a step have touched, and how many its update has room for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows import entry_count, is_row_sparse, representatives, scramble, take_rows, write_rows
from kfac_jax_port._trees import Leaves

_ALL_ROWS = 2**31  # more than any table has


class Touched(NamedTuple):
    """The rows of a sum that gradients have added to, so that no step searches for them."""

    stack: Any  # their ids, in its first `height` entries
    height: Any
    is_stacked: Any  # by row

    @classmethod
    def start(cls, table: jax.Array) -> "Touched":
        stack, flags = (placement.row_zeros(table, table.shape[:1], x, True) for x in (jnp.int32, jnp.int8))
        return cls(stack, jnp.zeros((), jnp.int32), flags)

    @classmethod
    def joined(cls, each: dict[str, "Touched"]) -> "Touched":
        return cls._make({name: own[field] for name, own in each.items()} for field in range(3))

    def split(self) -> dict[str, "Touched"]:
        return {name: Touched._make(field[name] for field in self) for name in self.stack}

    def with_rows(self, ids: jax.Array) -> "Touched":
        """Returns the record with the rows `ids` in it. The table's length stands for no row."""
        length = len(self.stack)
        is_first = representatives(ids, bound=length) == jnp.arange(len(ids))
        new = is_first & (ids < length) & (take_rows(self.is_stacked, ids) == 0)
        places = jnp.where(new, self.height + jnp.cumsum(new, dtype=jnp.int32) - 1, -1)
        return Touched(
            write_rows(self.stack, places, ids, add=False),
            self.height + new.sum(dtype=jnp.int32),
            write_rows(self.is_stacked, jnp.where(new, ids, -1), new, add=False),
        )

    def with_all_rows(self, wanted: jax.Array) -> "Touched":
        """Returns the record with every row in it if `wanted` is true, as after a dense gradient."""
        length = len(self.stack)
        full = Touched(jnp.arange(length, dtype=jnp.int32), length, 1)
        return Touched._make(jnp.where(wanted, new, old) for new, old in zip(full, self, strict=True))

    def emptied(self) -> "Touched":
        return Touched(self.stack, jnp.zeros_like(self.height), jnp.zeros_like(self.is_stacked))

    def popped(self, room: int) -> tuple[jax.Array, "Touched"]:
        """Returns the ids of the rows, padded to `room` with -1, and the record without them.

        Should there be more, a run of them is taken at random. From the top, the others might wait for ever.
        """
        offsets, height = jnp.arange(room, dtype=jnp.int32), self.height
        top = take_rows(self.stack, height - 1 - offsets)
        draw = (scramble((top.sum(dtype=jnp.int32) + height).astype(jnp.uint32)) >> 1).astype(jnp.int32)
        start = draw % jnp.maximum(height // max(room, 1), 1) * room
        ids = jnp.where(start + offsets < height, take_rows(self.stack, start + offsets), -1)
        # The top fills the gap. Testing `ids` puts their read first, or the compiler would copy the stack.
        gap = jnp.where((height - 1 - offsets >= start + room) & (ids >= 0), start + offsets, -1)
        return ids, Touched(
            write_rows(self.stack, gap, top, add=False),
            jnp.maximum(height - room, 0),
            write_rows(self.is_stacked, ids, jnp.zeros_like(ids), add=False),
        )


class Room:
    """Finds how many rows the row-sparse updates of one `accumulate` must be able to hold.

    `jit` fixes an update's length from the shapes of one call, and those do not show how long the step's
    earlier gradients were. Nor can the state show it, as `scan` and checkpoints need its shapes to stay as
    they are. So the longest gradient is remembered here, and traces that left too little room are dropped.
    """

    def __init__(self, every: int) -> None:
        self._every = every
        self._longest: dict[str, int] = {}  # by parameter; a dense gradient counts as `_ALL_ROWS`
        self._traced: set[str] = set()  # the parameters whose entry a trace relies on

    def for_step(self, grads: Leaves, heights: Leaves) -> tuple[tuple[str, int], ...]:
        """Notes a microbatch's gradients, and returns the name and the room of each that is row-sparse.

        `heights` are those of `Touched`, with this microbatch in them.
        """
        rooms = {}
        for name, height in heights.items():
            gradient = grads[name]
            self._note(name, entry_count(gradient) if is_row_sparse(gradient) else _ALL_ROWS)
            if is_row_sparse(gradient):
                room = self._every * self._longest[name]
                if isinstance(height, jax.core.Tracer):
                    self._traced.add(name)
                elif (rows := int(height)) > room:  # as after a restore in the middle of a step
                    room = 1 << rows.bit_length()  # so that few sizes are compiled
                rooms[name] = min(room, gradient.num_rows)
        return tuple(rooms.items())

    def _note(self, name: str, length: int) -> None:
        longest = self._longest.setdefault(name, length)
        if length > longest:
            self._longest[name] = max(length, 2 * longest)  # so that it seldom grows again
            if name in self._traced:
                jax.clear_caches()  # JAX has no way to drop only the traces that called one function
                self._traced.clear()
