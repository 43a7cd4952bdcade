"""Giving each block its rule, joining blocks into stacks, and numbering the groups of all stacks.

A *block* is one parameter, or a kernel with its bias, and a *group* is one matrix in it. A *stack* joins the
blocks that have one rule and one shape. Arrays are kept by stack. But where there is just one number for each
group, such as a norm or a rate, those of all stacks form one *flat* vector, so that a formula on them is one
kernel for the whole model. `Rule.part` cuts a stack's numbers out of a flat vector, and `Stacking.flat` joins
them.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature import Block, Plan, Request
from kfac_jax_port._rules import MeasuredRule, Rule
from kfac_jax_port._rules.identity import Identity
from kfac_jax_port._rules.kronecker import Kronecker
from kfac_jax_port._rules.per_example import PerExample
from kfac_jax_port._rules.squared import Squared
from kfac_jax_port._rules.table import Table
from kfac_jax_port._rules.tied import Tied
from kfac_jax_port._rules.vector import Vector
from kfac_jax_port._tracing import Linear, Value
from kfac_jax_port._trees import working_dtype

# A block gets the first rule that suits it.
RULES: list[type[Rule]] = [Table, Tied, Vector, Kronecker, PerExample, Squared, Identity]


def kinds() -> list[Request]:
    """Returns every kind of block that `blocks=` may ask for."""
    return [request for rule in RULES for request in rule.kinds]


def rules_of(plan: Plan) -> list[Rule]:
    """Returns a rule for each block of the plan, as a stack of one."""
    # A table's rule counts lookups over many steps. For a single batch, a table is a layer like any other.
    usable = [rule for rule in RULES if not (plan.one_batch and rule is Table)]
    return [next(rule for kind in usable if (rule := kind((block,))).suits()) for block in plan.blocks]


class Traits(NamedTuple):
    """What is known of each group before any step. Every field is a flat NumPy vector.

    Attributes:
        inputs: The number of rows of the group's matrix.
        outputs: The number of its columns.
        gain: The constant that the model multiplies a table's rows by, or 1.
        is_sized: Whether the gradient is clipped, and the step scaled to change the output by the rate.
        is_measured: Whether it has factors, which are measured by running the model.
        is_table: Whether it steps by the rule `Table`. A table that is tied to a decoder does not, nor does
            one for which the user chose another kind of block.
        is_scaled: Whether `table_scale` applies. It does to those tables too, unless their block is "none".
        is_vector: Whether it steps by the rule `Vector`, for a bias or scale that belongs to no kernel.
        is_bias: Whether it is a bias that belongs to no kernel, whatever its rule.
        is_tied: Whether the model uses the matrix both as it is and transposed.
        has_input: Whether it has an input factor that is inverted.
        reads_data: Whether the layer's input depends on no parameter.
        predicts: Whether the layer's output must reach the targets of a regression.
        is_last: Whether it is a kernel that no other kernel follows.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    gain: np.ndarray
    is_sized: np.ndarray
    is_measured: np.ndarray
    is_table: np.ndarray
    is_scaled: np.ndarray
    is_vector: np.ndarray
    is_bias: np.ndarray
    is_tied: np.ndarray
    has_input: np.ndarray
    reads_data: np.ndarray
    predicts: np.ndarray
    is_last: np.ndarray

    @property
    def has_features(self) -> np.ndarray:
        """Whether the rule keeps a scale for each number that the parameters multiply."""
        return self.has_input | self.is_vector


@dataclasses.dataclass
class Stacking:
    """The stacks of one model, made from its plan: the traced loss with a block for each parameter."""

    plan: Plan

    @functools.cached_property
    def rules(self) -> list[Rule]:
        """A stack of one for each block, in the plan's order."""
        return rules_of(self.plan)

    @functools.cached_property
    def stacks(self) -> list[Rule]:
        """All stacks, in the order of the flat vectors. Those of one rule are neighbours."""
        alike = collections.defaultdict(list)
        for rule in sorted(self.rules, key=lambda rule: (rule.title, rule.name)):
            alike[type(rule), rule.stack_key(), rule.block.dtype, rule.block.estimator].append(rule.block)
        stacks, offset = [], 0
        for (kind, *_), blocks in alike.items():
            stacks.append(kind(tuple(blocks), offset))
            offset += stacks[-1].groups
        return stacks

    @functools.cached_property
    def measured(self) -> list[MeasuredRule]:
        """The stacks that have factors, tables among them."""
        return [stack for stack in self.stacks if isinstance(stack, MeasuredRule)]

    @functools.cached_property
    def tables(self) -> list[Table]:
        """The stacks of tables, which step row by row."""
        return [stack for stack in self.stacks if isinstance(stack, Table)]

    @functools.cached_property
    def matrices(self) -> list[Rule]:
        """All the other stacks, whose gradients are folded into matrices."""
        return [stack for stack in self.stacks if not isinstance(stack, Table)]

    @property
    def table_names(self) -> list[str]:
        """The paths of the parameters in `tables`, in their order."""
        return [block.name for stack in self.tables for block in stack.blocks]

    @property
    def wanting_gains(self) -> list[str]:
        """The parameters in no layer that have the fallback rule, `Squared`.

        A step measures their *gains*: how far a change of 1 in each entry moves the model's values.
        """
        return [
            rule.name for rule in self.rules if isinstance(rule, Squared) and rule.block.layer == "unknown"
        ]

    @property
    def groups(self) -> int:
        """The length of a flat vector."""
        return sum(stack.groups for stack in self.stacks)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of a flat vector of real numbers: the widest of any block."""
        return working_dtype(*(block.dtype for block in self.plan.blocks))

    @functools.cached_property
    def traits(self) -> Traits:
        """The constant facts about each group."""

        def flags(holds: Callable[[Rule, Block], bool]) -> np.ndarray:
            return np.asarray(self.by_group(holds, bool))

        def side(stack: Rule) -> str | None:
            return stack.feature_side if isinstance(stack, MeasuredRule) else None

        return Traits(
            inputs=np.asarray(self.by_group(lambda _, block: block.shape[1])),
            outputs=np.asarray(self.by_group(lambda _, block: block.shape[2])),
            gain=np.asarray(self.by_group(lambda _, block: block.gain)),
            is_sized=flags(lambda stack, _: stack.is_sized),
            is_measured=flags(lambda stack, _: isinstance(stack, MeasuredRule)),
            is_table=flags(lambda stack, _: isinstance(stack, Table)),
            is_scaled=flags(lambda stack, block: stack.is_sized and block.is_lookup),
            is_vector=flags(lambda stack, _: side(stack) == "output"),
            is_bias=flags(lambda _, block: block.layer == "bias"),
            is_tied=flags(lambda stack, _: isinstance(stack, Tied)),
            has_input=flags(lambda stack, _: side(stack) == "input"),
            reads_data=flags(lambda _, block: block.reads_data),
            predicts=flags(lambda _, block: block.name in self.plan.reaches),
            is_last=flags(lambda _, block: block.name in self.plan.last_kernels),
        )

    @functools.cached_property
    def depth(self) -> int:
        """The most kernels that the data passes in turn: 4 for each layer of a transformer, and its decoder.

        A kernel in a scan counts for every turn. The result is at most the number of kernels in the model, so
        that a recurrent one is not as deep as its sequence is long.
        """
        layers = (layer for layers in self.plan.layers.values() for layer in layers)
        outputs = (layer.output for layer in layers if isinstance(layer, Linear) and layer.inputs)
        turns = {output: math.prod(output.body.loops) for output in outputs}
        return min(_longest_path(self.plan.program.loss, turns), int(self.traits.has_input.sum()))

    def by_group(
        self, value: Callable[[Rule, Block], ArrayLike], dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns a flat vector of `value(stack, block)`. It is a NumPy array unless a value is JAX's."""
        values = [value(x, block) for x in self.stacks for block in x.blocks for _ in range(block.shape[0])]
        arrays = jnp if any(isinstance(x, jax.Array) for x in values) else np
        return arrays.array(values, dtype or self.dtype)

    def flat(
        self, by_stack: Mapping[str, jax.Array | None], default: float = 0, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns the stacks' vectors as one flat vector, with `default` where a stack has none."""
        dtype = dtype or self.dtype
        parts: list[ArrayLike] = []
        for stack in self.stacks:
            part = by_stack.get(stack.name)
            parts.append(np.full(stack.groups, default, dtype) if part is None else part.astype(dtype))
        return factors.concatenate(parts or [jnp.zeros(0, dtype)])

    def table_part(self, flat: jax.Array) -> jax.Array:
        """Returns the entries of a flat vector that belong to `tables`, one for each table."""
        return jax.lax.slice_in_dim(
            flat, self.tables[0].offset, self.tables[-1].offset + self.tables[-1].groups
        )

    def split_tables(self, by_table: jax.Array) -> dict[str, jax.Array]:
        """Returns a vector with one entry for each table, cut into a part for each stack of `tables`."""
        parts = jax.lax.split(by_table, [stack.groups for stack in self.tables])
        return {stack.name: part for stack, part in zip(self.tables, parts, strict=True)}

    def sum_by_block(self, flat: jax.Array) -> jax.Array:
        """Returns the sum over each block's groups, in the order of the blocks' names."""
        indices = {name: index for index, name in enumerate(sorted(rule.name for rule in self.rules))}
        owners = np.asarray(self.by_group(lambda _, block: indices[block.name], np.int32))
        return factors.sum_by_owner(flat, owners, len(indices)) if indices else flat


def _longest_path(end: Value, lengths: Mapping[Value, int]) -> int:
    """Returns the greatest sum of `lengths` along a path to `end`, going once through any scan."""
    longest: dict[Value, int] = {}
    pending = [(end, False)]
    while pending:
        value, has_sources = pending.pop()
        if has_sources:
            longest[value] = lengths.get(value, 0) + max((longest[x] for x in value.sources), default=0)
        elif value not in longest:
            longest[value] = 0  # a scan's carry leads back to this value, and that path ends here
            pending += [(value, True), *((source, False) for source in value.sources)]
    return longest[end]
