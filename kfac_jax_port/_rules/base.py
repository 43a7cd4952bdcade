"""What every rule offers."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, Block
from kfac_jax_port._rules.context import Context, Gradients, Leaves, Options
from kfac_jax_port._rules.damping import Damped
from kfac_jax_port._tracing import Layer, Taps, Value

State = TypeVar("State")


class Steps(NamedTuple):
    """A stack's preconditioned gradients."""

    leaves: Leaves  # in the form of `Gradients.compact`
    squares: jax.Array  # each group's squared norm, for `diagnostics`
    typical: Any = None  # if they are sized, the next `BlockHistory.typical_step`

    @classmethod
    def of(cls, leaves: Leaves, typical: jax.Array | None = None) -> "Steps":
        """For blocks of one parameter and one group, in the stack's order."""
        return cls(leaves, jnp.stack([jnp.sum(leaf * leaf) for leaf in leaves.values()]), typical)


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC, Generic[State]):
    """The rule of one block, or of a stack of them, whose factors are joined along the axis of groups.

    `init`, `damp` and `apply` work on the whole stack. The other methods speak of `block`, the first.
    """

    blocks: tuple[Block, ...]
    title: ClassVar[str]  # checkpoints store it
    kinds: ClassVar[tuple[str, ...]]  # the labels in `blocks=` that it serves
    is_sized: ClassVar[bool] = False  # whether it has a `BlockHistory`, and so its gradient is clipped
    takes_gains: ClassVar[bool] = False  # whether it wants `Context.gains`

    @abc.abstractmethod
    def init(self, params: Leaves) -> State: ...

    @abc.abstractmethod
    def apply(self, state: State, context: Context) -> tuple[Steps, State]:
        """The steps, and the next state."""

    @classmethod
    def apply_all(cls, stacks: Sequence[Self], states: Leaves, context: Context) -> list[tuple[Steps, State]]:
        """`apply` for all stacks of this rule, which may share kernels. `states` is by stack."""
        return [stack.apply(states[stack.name], context) for stack in stacks]

    def suits(self) -> bool:
        return self.block.kind in self.kinds

    def label(self) -> str:
        """What `describe` calls the block."""
        return self.block.kind

    def stack_key(self) -> Hashable:
        """Blocks of one rule, dtype and estimator are stacked if this is equal too."""
        return self.name

    def takes_row_sparse(self) -> bool:
        """Whether a row without a gradient gets no step. If not, the gradient is made dense."""
        return self.block.is_table

    def norms(self, gradients: Gradients) -> jax.Array:
        """Of the gradient's parts, as `(groups, parts)`. They show whether it is finite."""
        return factors.length(gradients.compact(self.name))[None, None]

    def whiten(self, state: Any, norms: jax.Array) -> jax.Array:
        """The `norms` of the parts, where an input counts for more if the factor has seen little of it."""
        return norms

    def clipped(self, gradients: Gradients, clips: jax.Array) -> Leaves:
        """The stack's gradients, dense, with each group's multiplied by its entry in `clips`."""
        leaves: Leaves = {}
        for block, span in self.spans:
            shares = block.unfold(jnp.broadcast_to(clips[span, None, None], block.shape))
            leaves |= {name: x * shares[name] for name, x in gradients.dense(block).items()}
        return leaves

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        """How many times the learning rate the block steps."""
        return table_scale if "table" in self.block.layer else 1.0

    def from_gradient(self, gradient: Callable[[], Leaves]) -> Any:
        """The statistics that `fisher` takes for a block that no backward pass measures."""

    def factors(self, statistics: Any) -> tuple[jax.Array, jax.Array]:
        """The undamped input and output factors; by default, those of a block of zeros."""
        return jnp.ones((1, 1), self.block.dtype), jnp.zeros(self.block.shape[::2], self.block.dtype)

    @property
    def block(self) -> Block:
        return self.blocks[0]

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def takes_average(self) -> bool:
        """Whether momentum comes before the rule, with `normalize`. Else it comes after; a table has none."""
        return self.is_sized and not self.block.is_table

    @property
    def groups(self) -> int:
        return sum(block.shape[0] for block in self.blocks)

    @property
    def spans(self) -> list[tuple[Block, slice]]:
        edges = [0, *itertools.accumulate(block.shape[0] for block in self.blocks)]
        return list(zip(self.blocks, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))


class MeasuredRule(Rule[State]):
    """A rule whose state has `statistics`, which a refresh averages, and their `inverses`, by group."""

    is_sized = True
    counts_lookups = False  # whether `apply` counts the live ids, which a refresh then leaves out

    @abc.abstractmethod
    def observe(self, activations: Activations, outputs: Any) -> Any:
        """One batch's statistics, given `observe_outputs` summed over the backward passes."""

    @abc.abstractmethod
    def damp(self, statistics: Any, options: Options) -> Damped:
        """The factors to invert. All rules' are inverted together, as one call serves all of a size."""

    def for_fisher(self, statistics: Any) -> Any:
        """The part of `observe`'s result that a `Fisher` keeps."""
        return statistics

    def observe_outputs(self, activations: Activations, cotangents: Taps) -> Any:
        return activations.outputs(cotangents, self.block.output_full)

    def taps(self, layer: Layer) -> tuple[Value, ...]:
        """The values of the forward pass that it observes."""
        return layer.operands

    def label(self) -> str:
        block, (groups, inputs, outputs), words = self.block, self.block.shape, ("diagonal", "full")
        first = "1" if block.is_vector else f"{words[block.input_full]} {inputs}"
        sides = f"{first} ⊗ {words[block.output_full]} {outputs}"
        return f"{block.kind}: {sides}" + f", {groups} blocks" * (groups > 1)

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes

    def norms(self, gradients: Gradients) -> jax.Array:
        return factors.length(self.fold(gradients), 2)

    def whiten(self, state: Any, norms: jax.Array) -> jax.Array:
        inverses = state.inverses
        if inverses.input is None:
            return norms
        return (
            norms
            * factors.root(factors.diagonal(inverses.input))
            * jax.lax.rsqrt(inverses.input_mean)[:, None]
        )

    def needs_upkeep(self, state: State) -> Any:
        """Whether `upkeep` has work to do."""
        return False

    def upkeep(self, state: State) -> State:
        """Rare work that changes no result. It runs with each refresh, where it adds no loop to a step."""
        return state

    def zeros(self, shape: tuple[int, ...] = ()) -> jax.Array:
        """Zeros of `shape` for each group."""
        return jnp.zeros((self.groups, *shape), self.block.dtype)

    def fold(self, gradients: Gradients) -> jax.Array:
        return jnp.concatenate([block.fold(gradients.dense(block)) for block in self.blocks])

    def unfold(self, matrices: jax.Array, context: Context) -> Steps:
        """Each block's leaves. Constant offsets would make every layer's update another kernel to compile."""
        leaves: Leaves = {}
        for block in self.blocks:
            span = context.starts[block.name], block.shape[0]
            leaves |= block.unfold(
                jax.lax.dynamic_slice_in_dim(matrices, *span, allow_negative_indices=False)
            )
        return Steps(leaves, factors.inner(matrices, matrices))
