"""The factors that the rules declare, and what a step keeps of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from kfac_jax_port._factors.buckets import Buckets, Layout, concatenate

_SLACK = 2**22  # of a side cubed: padding that takes less time to invert, in a long run, than to compile


class Factors(NamedTuple):
    """What a rule declares of its stack's averaged statistics.

    Features are the entries of the input, or if that has no factor, those of the output.
    """

    input: jax.Array | None
    output: jax.Array
    output_damping: float
    squares: jax.Array | None = None  # each feature's mean square
    deviations: jax.Array | None = None  # its mean distance from its mean; None damps all features alike
    rows: jax.Array | None = None  # if those two and `input` are sums, of how many terms
    input_mean: jax.Array | None = None  # the mean eigenvalue of an input factor that the rule applies itself


class Sides(NamedTuple):
    """The inverses of factors that were divided by their mean eigenvalues, and then damped."""

    input: jax.Array | None
    output: jax.Array


class Inverses(NamedTuple):
    """What a step needs of the factors. From `input_mean` on, each field has a number for every group."""

    sides: dict[str, Sides]  # by stack
    scales: Buckets  # for each feature: the mean square that it counts as having, over the mean of all
    whitening: Buckets  # and what the square of its gradient counts for
    input_mean: jax.Array
    output_mean: jax.Array
    shift: jax.Array  # what damping adds to the input factor's diagonal, times `scales`
    feature_mean: jax.Array


@dataclasses.dataclass
class Declared:
    """All measured stacks' factors. In a flat vector like `ones`, a stack's groups start at its offset."""

    stacks: Mapping[str, Factors]
    offsets: Mapping[str, int]
    features: Layout
    ones: np.ndarray

    @functools.cached_property
    def sides(self) -> dict[tuple[str, int], jax.Array]:
        return {
            (name, i): x for name, own in self.stacks.items() for i, x in enumerate(own[:2]) if x is not None
        }

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(self.sides, lambda name: self.offsets[name[0]], _SLACK, cubic=True)

    def flat(self, value: Callable[[Factors], Any], default: float) -> jax.Array:
        """Of a number for each stack or each of its groups, or None."""
        parts, end = [], 0
        for name, own in sorted(self.stacks.items(), key=lambda item: self.offsets[item[0]]):
            found: Any = default if (given := value(own)) is None else given
            start = self.offsets[name]
            parts += [default * self.ones[end:start]] * (start > end)
            end = start + len(own.output)
            parts.append(found.astype(self.ones.dtype) if np.ndim(found) else found * self.ones[start:end])
        return concatenate(parts + [default * self.ones[end:]] * (end < len(self.ones)))
