"""A block's second moments on one batch, summed over its uses and over the devices."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import linear, table
from kfac_jax_port._tracing import Layer, Lookup, Taps


class Moments(NamedTuple):
    input: jax.Array  # Σ aᵀa
    rows: jax.Array  # how many were summed
    output: jax.Array  # Σ gᵀg

    @property
    def mean_input(self) -> jax.Array:
        return factors.ratio(self.input, factors.per_group(self.rows, self.input))


class LayerMoments(NamedTuple):
    """`Moments`, and what tells a feature that is small from one that is rare."""

    input: jax.Array
    rows: jax.Array
    output: jax.Array
    deviations: jax.Array  # Σ |a − its mean| for each feature, if the input is data; else zeros

    @property
    def mean_input(self) -> jax.Array:
        return Moments(*self[:3]).mean_input


class OutputMoment(NamedTuple):
    output: jax.Array


class Outputs(NamedTuple):
    """What a backward pass finds. Those of several passes add up."""

    moment: jax.Array  # Σ gᵀg
    live: list[jax.Array]  # for each use, the rows that have any weight; the others are padding


class Activations(NamedTuple):
    """The layers that use a block, with their values on the batch."""

    layers: Sequence[Layer]
    taps: Taps
    dtype: Any
    axis_name: Hashable | None

    def total(self, terms: Iterable[Any]) -> Any:
        add = functools.partial(jax.tree.map, operator.add)
        return functools.reduce(add, (placement.sum_across(term, self.axis_name) for term in terms))

    def outputs(self, cotangents: Taps, full: bool) -> Outputs:
        found = [
            table.output_sums(layer, self.taps, cotangents[layer.output], full)
            if isinstance(layer, Lookup)
            else linear.output_sums(layer, self.taps, cotangents[layer.output], full)
            for layer in self.layers
        ]
        return Outputs(self.total(moment for moment, _ in found), [live for _, live in found])

    def moments(self, outputs: Outputs, full: bool, bias: bool = False) -> Moments:
        inputs, rows = self.total(
            table.input_sums(layer, self.taps, live, self.dtype)
            if isinstance(layer, Lookup)
            else linear.input_sums(layer, self.taps, live, full, bias)
            for layer, live in zip(self.layers, outputs.live, strict=True)
        )
        return Moments(inputs, rows, outputs.moment)

    def deviations(self, totals: Callable[..., jax.Array], outputs: Outputs) -> jax.Array:
        """Of `LayerMoments`. `totals(layer, taps, live, fn)` adds up `fn` of a use's live rows."""

        def of(layer: Any, live: jax.Array) -> jax.Array:
            sums = totals(layer, self.taps, live, lambda x: x), live.sum(1, dtype=self.dtype, keepdims=True)
            mean = factors.ratio(*placement.sum_across(sums, self.axis_name))[:, None]
            return linear.in_all_groups(layer, totals(layer, self.taps, live, lambda x: jnp.abs(x - mean)))

        return self.total(map(of, self.layers, outputs.live))
