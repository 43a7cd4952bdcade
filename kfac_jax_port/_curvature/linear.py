"""Kronecker statistics of dense layers, convolutions, biases and scales."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._tracing import Linear, Taps
from kfac_jax_port._trees import working_dtype

_OfEntries = Callable[[jax.Array], jax.Array]


def in_all_groups(layer: Linear, present: jax.Array) -> jax.Array:
    """Statistics of the groups that a slice of the parameter holds, among zeros for the others."""
    groups = layer.folding.shape[0]
    if len(present) == groups:
        return present
    zeros = jnp.zeros((groups, *present.shape[1:]), present.dtype)
    return zeros.at[layer.arrangement.group_index].set(present)


def output_sums(
    layer: Linear, taps: Taps, cotangent: jax.Array, full: bool, fast: bool
) -> tuple[jax.Array, jax.Array]:
    """`Σ gᵀg`, and which rows have any weight."""
    gradients = layer.gradients(taps, cotangent)
    return in_all_groups(layer, factors.second_moment(gradients, full, fast)), factors.nonzero_rows(gradients)


def multiplier_totals(layer: Linear, taps: Taps, live: jax.Array, fn: _OfEntries) -> jax.Array:
    """The sum over the live rows of `fn` of what multiplies each entry of a bias or a scale."""
    ones = jnp.ones((*layer.output.body.loops, *layer.output.shape), working_dtype(layer.output.aval.dtype))
    multipliers = layer.arrangement(ones) if layer.standardized else layer.gradients(taps, ones)
    return jnp.where(live[..., None], fn(multipliers), 0).sum(1)


def multiplier_sums(layer: Linear, taps: Taps, live: jax.Array) -> tuple[jax.Array, ...]:
    """The multipliers' squares, and the number of live rows."""
    squares = multiplier_totals(layer, taps, live, jnp.square)
    return in_all_groups(layer, squares), in_all_groups(layer, live.sum(1, dtype=squares.dtype))


def input_totals(layer: Linear, taps: Taps, live: jax.Array, fn: _OfEntries) -> jax.Array:
    """The sum of `fn(a)` over the live rows."""
    return over_chunks(layer, taps, live, lambda a, live: jnp.where(live[..., None], fn(a), 0).sum(1))


def input_sums(
    layer: Linear, taps: Taps, live: jax.Array, full: bool, bias: bool, fast: bool
) -> tuple[jax.Array, ...]:
    """`Σ aᵀa` over the live rows, and their number. With `bias`, `a` ends in a one."""

    def of(inputs: jax.Array, live: jax.Array) -> jax.Array:
        if bias:
            inputs = jax.lax.pad(inputs, jnp.ones((), inputs.dtype), [(0, 0, 0), (0, 0, 0), (0, 1, 0)])
        return factors.second_moment(jnp.where(live[..., None], inputs, 0), full, fast)

    moment = over_chunks(layer, taps, live, of)
    rows = moment[(..., *[-1] * (moment.ndim - 1))] if bias else live.sum(1, dtype=moment.dtype)
    return in_all_groups(layer, moment), in_all_groups(layer, rows)


def over_chunks(layer: Linear, taps: Taps, live: jax.Array, of: Callable[..., jax.Array]) -> jax.Array:
    """`of(inputs, live)`, which is a sum over rows."""
    assert layer.inputs is not None
    if not (chunks := layer.chunks):
        return of(layer.inputs(taps), live)
    zeros = jnp.zeros_like(of(*chunks.read(taps, live, jnp.int32(0))))  # typed as the terms are
    return jax.lax.fori_loop(0, chunks.total, lambda i, x: x + of(*chunks.read(taps, live, i)), zeros)
