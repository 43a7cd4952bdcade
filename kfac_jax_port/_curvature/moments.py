"""A block's second moments on one batch, summed over its uses and over the devices."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._curvature import linear, lookups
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


class Scatter(NamedTuple):
    """`Σ aᵀa` as `squares + rows · meanᵀ mean`, which keeps a spread that is small beside the mean."""

    squares: jax.Array
    rows: jax.Array
    mean: jax.Array

    def merge(self, other: "Scatter") -> "Scatter":
        rows, gap = self.rows + other.rows, other.mean - self.mean
        share = factors.ratio(other.rows, rows)
        between = factors.per_group(self.rows * share, self.squares) * factors.outer(gap)
        return Scatter(self.squares + other.squares + between, rows, self.mean + share[:, None] * gap)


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
    fast: bool  # whether an accelerator may round the rows that `outputs` and `moments` multiply
    # What `deviations` adds up, from a feature's value and its mean.
    summand: Callable[[jax.Array, jax.Array], jax.Array] = lambda x, mean: jnp.abs(x - mean)

    def total(self, terms: Iterable[Any]) -> Any:
        add = functools.partial(jax.tree.map, operator.add)
        return functools.reduce(add, (placement.sum_across(term, self.axis_name) for term in terms))

    def outputs(self, cotangents: Taps, full: bool) -> Outputs:
        found = [
            lookups.output_sums(layer, self.taps, cotangents[layer.output], full, self.fast)
            if isinstance(layer, Lookup)
            else linear.output_sums(layer, self.taps, cotangents[layer.output], full, self.fast)
            for layer in self.layers
        ]
        return Outputs(self.total(moment for moment, _ in found), [live for _, live in found])

    def moments(self, outputs: Outputs, full: bool, bias: bool = False) -> Moments:
        inputs, rows = self.total(
            lookups.input_sums(layer, self.taps, live, self.dtype)
            if isinstance(layer, Lookup)
            else linear.input_sums(layer, self.taps, live, full, bias, self.fast)
            for layer, live in zip(self.layers, outputs.live, strict=True)
        )
        return Moments(inputs, rows, outputs.moment)

    def scatter(self, outputs: Outputs, bias: bool) -> Scatter:
        """The full input factor of `moments`, for layers that are no lookups."""

        def of(layer: Any, live: jax.Array) -> Scatter:
            def shifted_moment(inputs: jax.Array, live: jax.Array) -> jax.Array:
                inputs = jnp.pad(inputs - guess[:, None], [(0, 0), (0, 0), (0, 1)], constant_values=1)
                return factors.second_moment(jnp.where(live[..., None], inputs, 0), full=True)

            guess = self._mean(linear.input_totals, layer, live)
            moment = self.total([linear.over_chunks(layer, self.taps, live, shifted_moment)])
            rows = moment[:, -1, -1]
            error = factors.ratio(moment[:, -1, :-1], rows[:, None])  # the guess is a long sum, so it has one
            squares, mean = moment[:, :-1, :-1] - rows[:, None, None] * factors.outer(error), guess + error
            if bias:
                squares = jnp.pad(squares, [(0, 0), (0, 1), (0, 1)])
                mean = jnp.concatenate([mean, jnp.sign(rows)[:, None]], axis=1)
            return Scatter(*(linear.in_all_groups(layer, x) for x in (squares, rows, mean)))

        return functools.reduce(Scatter.merge, map(of, self.layers, outputs.live))

    def deviations(self, totals: Callable[..., jax.Array], outputs: Outputs) -> jax.Array:
        """Of `LayerMoments`. `totals(layer, taps, live, fn)` adds up `fn` of a use's live rows."""

        def of(layer: Any, live: jax.Array) -> jax.Array:
            mean = self._mean(totals, layer, live)[:, None]
            return linear.in_all_groups(
                layer, totals(layer, self.taps, live, lambda x: self.summand(x, mean))
            )

        return self.total(map(of, self.layers, outputs.live))

    def _mean(self, totals: Callable[..., jax.Array], layer: Any, live: jax.Array) -> jax.Array:
        sums = totals(layer, self.taps, live, lambda x: x), live.sum(1, dtype=self.dtype, keepdims=True)
        return factors.ratio(*placement.sum_across(sums, self.axis_name))
