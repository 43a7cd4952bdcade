"""The description of one block, and how its parameters fold into matrices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from kfac_jax_port._tracing import Folding


class Block(NamedTuple):
    kind: str  # its label in `blocks=`
    layer: str  # "dense", "convolution", "table", "tied table", "bias", "scale" or "unknown"
    names: tuple[str, ...]  # a kernel and then its bias, or one parameter
    shapes: tuple[tuple[int, ...], ...]
    foldings: tuple[Folding, ...]
    dtype: Any
    estimator: str
    input_full: bool = False
    output_full: bool = False
    flipped: bool = False  # some use has the inputs and outputs the other way round
    can_grow: bool = False  # ids index the parameter's first axis, so it may gain rows there
    gain: float = 1.0  # the constant that a table's rows are multiplied by
    note: str = ""
    reads_data: bool = False  # its input depends on no parameter. Set for the optimizer alone
    role: str = ""  # unused: a released pickle of a `Fisher` holds this many fields

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Groups, inputs and outputs."""
        groups, inputs, outputs = self.foldings[0].shape
        return groups, inputs + len(self.names) - 1, outputs

    @property
    def is_lookup(self) -> bool:
        """Whether ids index it, as they do a tied table too."""
        return "table" in self.layer

    @property
    def is_table(self) -> bool:
        """Whether it is only looked up, so that a step need touch no other rows than the batch's."""
        return self.layer == "table"

    @property
    def by_rows(self) -> bool:
        """Whether the inputs are the parameter's first axis, and the outputs the rest."""
        return self.foldings[0] == Folding.by_rows(self.shapes[0])

    @property
    def is_vector(self) -> bool:
        return self.layer in ("bias", "scale")

    @property
    def factor_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one group's input factor and output factor."""
        _, inputs, outputs = self.shape
        return (inputs,) * (1 + self.input_full), (outputs,) * (1 + self.output_full)

    def fold(self, leaves: Mapping[str, jax.Array]) -> jax.Array:
        parts = [folding.fold(leaves[name]) for name, folding in zip(self.names, self.foldings, strict=True)]
        return jax.lax.concatenate([part.astype(self.dtype) for part in parts], 1)

    def unfold(self, matrices: jax.Array) -> dict[str, jax.Array]:
        parts = [matrices] if len(self.names) == 1 else jax.lax.split(matrices, [self.shape[1] - 1, 1], 1)
        rows = zip(self.names, self.foldings, parts, self.shapes, strict=True)
        return {name: folding.unfold(part, shape) for name, folding, part, shape in rows}
