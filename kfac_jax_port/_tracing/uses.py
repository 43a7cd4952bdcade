"""The ways in which a model uses a parameter."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax

from kfac_jax_port._tracing.arrangement import Arrangement
from kfac_jax_port._tracing.program import Value
from kfac_jax_port._tracing.views import Axis, Folding

Taps = Mapping[Value, Any]


@dataclasses.dataclass(eq=False)
class Opaque:
    """A use that is no layer."""

    name: str
    output: Value
    reason: str


class Chunks(NamedTuple):
    """A layer's inputs a part at a time."""

    total: int
    # From the mask of live rows, `(groups, rows)`, and a chunk's number to its inputs and their mask.
    read: Callable[[Taps, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(eq=False)
class Linear:
    """A layer `y = aW`. A bias has no input, and neither has a scale, whose input is in its gradient."""

    name: str
    output: Value  # where the probe goes
    kind: Literal["dense", "convolution", "bias", "scale"]
    folding: Folding
    operands: tuple[Value, ...]  # the values that the two functions read
    inputs: Callable[[Taps], jax.Array] | None  # to (groups, rows, inputs)
    gradients: Callable[[Taps, jax.Array], jax.Array]  # a cotangent to (groups, rows, outputs)
    arrangement: Arrangement
    bias: "Linear | None" = None  # the bias that is added to this layer's output and nothing else
    standardized: bool = False  # a scale that meets 1/σ here, and so multiplies values of unit size later
    chunks: Chunks | None = None  # if `inputs` would take much more memory than the layer does
    gain: float = 1.0  # the constant that multiplies a kernel, and so is a part of `inputs`
    later_weights: tuple[Value, ...] = ()  # the `operands` that are weights which only `gradients` reads
    gain_after: float = 1.0  # a constant that multiplies its result on the way to `output`


class Entries(NamedTuple):
    """The non-zero entries of a table's input, which is one-hot or a bag."""

    ids: jax.Array  # the table's length for an entry that takes no gradient
    weights: jax.Array
    rows: jax.Array  # the row of the input that holds the entry
    examples: jax.Array


class Features(NamedTuple):
    """Where a lookup's output holds the table's columns."""

    places: tuple[int, ...]  # the output's axes
    shape: tuple[int, ...]  # and their lengths
    axes: tuple[Axis, ...]  # this and the next two are as in the table's `View`
    starts: tuple[int, ...]
    gain: float


@dataclasses.dataclass(eq=False)
class Lookup:
    """A layer that reads rows of a table, one at a time or pooled in bags."""

    name: str
    output: Value
    kind: Literal["lookup", "bag", "position"]
    folding: Folding
    operands: tuple[Value, ...]
    entries: Callable[[Taps], Entries]
    gradients: Callable[[Taps, jax.Array], jax.Array]  # a cotangent to (rows, outputs)
    by_rows: Callable[[jax.Array], jax.Array]  # an array like `output` to (rows, anything)
    num_rows: int  # of the input
    num_examples: int
    # A cotangent to the gradient of each entry's row of the table, and what else that reads.
    entry_gradients: Callable[[Taps, jax.Array], jax.Array]
    gradient_operands: tuple[Value, ...] = ()
    is_padded: bool = True  # the entries are whole rows of one length, one after the other
    features: Features | None = None  # if its output is linear in the table, and so may go into a bag
    as_bias: Linear | None = None  # if it adds one fixed row
    gain: float = 1.0  # the size of the constants that multiply the rows, before and after the lookup
    is_learned: bool = False  # the entries' weights depend on parameters
    is_projected: bool = False  # `output` holds the rows times a matrix, so later constants are no `gain`


Layer = Linear | Lookup
Use = Layer | Opaque
