"""What a rule is given on each step."""

import dataclasses
from typing import Any, NamedTuple

import jax

from kfac_jax_port._blocks import Block
from kfac_jax_port._checks import check_flag, check_range, check_whole
from kfac_jax_port._rows import Merged, Pack, RowSparse, densified, take_rows
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._trees import Leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    """All but the flags may be traced."""

    damping: Any
    absolute_damping: Any
    decay: Any
    update_every: Any
    invert_every: Any
    seed: Any
    normalize: bool = dataclasses.field(metadata={"static": True})
    orthogonalize: bool = dataclasses.field(metadata={"static": True})

    def check(self) -> None:
        check_flag("normalize", self.normalize)
        check_flag("orthogonalize", self.orthogonalize)
        check_range("damping", self.damping, 0)
        check_range("absolute_damping", self.absolute_damping, 0)
        check_range("decay", self.decay, 0, 1)
        check_range("update_every", self.update_every, 1)
        check_range("invert_every", self.invert_every, 1)
        check_range("seed", self.seed, 0, 2**31 - 1)
        for name in ("update_every", "invert_every", "seed"):
            check_whole(name, getattr(self, name))


class BatchIds(NamedTuple):
    """All of a batch's entries in one table, from all devices."""

    ids: jax.Array
    counts: jax.Array  # what each adds to its id's count


class Gradients(NamedTuple):
    leaves: Leaves
    packs: dict[str, list[Pack]]  # by stack: the row-sparse ones, with their repeated ids added up
    merged: dict[str, Merged]  # the same, by table
    looked_up: dict[str, BatchIds]  # by table

    def dense(self, block: Block) -> Leaves:
        return {name: densified(self.leaves[name]) for name in block.names}

    def compact(self, name: str) -> jax.Array:
        """The distinct rows of a row-sparse gradient, or all of a dense one. Steps have this form too."""
        return self.merged[name].rows if name in self.merged else self.leaves[name]

    def compacted(self, name: str, array: jax.Array) -> jax.Array:
        """An array of the parameter's shape, in the form of `compact`."""
        return take_rows(array, self.merged[name].ids) if name in self.merged else array

    def shaped(self, name: str, step: jax.Array) -> Any:
        """Undoes `compact`: a step is row-sparse if its gradient is."""
        if name not in self.merged:
            return step
        return RowSparse(self.merged[name].ids, step, self.leaves[name].num_rows)


class Norms(NamedTuple):
    parts: Leaves  # by stack, from `Rule.norms`
    wholes: Leaves  # and of each group's whole gradient
    largest: Leaves  # by fallback: the greatest RMS of a gradient that shares a term of the loss with it
    finite: jax.Array


class Context(NamedTuple):
    options: Options
    params: Leaves
    gradients: Gradients  # clipped, but for the packs
    averages: Gradients  # the same, after momentum for the rules that take it first
    memory: Any  # of that momentum, in steps
    norms: Norms
    whitened: Leaves  # by stack: each group's norm, from `Rule.whiten`; 0 if the step is skipped
    clips: Leaves  # by stack: what clipping multiplies each group's gradient by
    live: Leaves  # which of each table's `BatchIds` have any weight in the loss
    finite: jax.Array  # if not, the step is skipped and no state may change
    steps: jax.Array  # taken before this one
    histories: dict[str, BlockHistory]  # by stack, before this step
    gains: Leaves  # by fallback, where known: how far a unit of each entry moves the values that it meets
    starts: Leaves  # for `MeasuredRule.unfold`
