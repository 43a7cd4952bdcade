"""Reading a `ragged_dot` as one dense layer for each expert."""

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing import linear
from kfac_jax_port._tracing.program import Step
from kfac_jax_port._tracing.uses import Linear, Taps
from kfac_jax_port._tracing.views import View


def ragged(step: Step, side: int, view: View) -> Linear | str:
    """The use of `view` as the experts' kernels, or why it is no layer.

    Every expert is given all rows, with no gradient in those of the others, so these count as padding.
    """
    numbers, (operand, kernels, sizes), output = (
        step.params["ragged_dot_dimension_numbers"], step.inputs[:3], step.outputs[0],
    )  # fmt: skip
    if side != 1 or not numbers.rhs_group_dimensions or step.params["group_offset"] is not None:
        return "it is in a `ragged_dot`, but not as the experts' kernels"
    (contracting, batch), (expert_axis,) = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    count, rank, (ragged_axis,) = (
        kernels.shape[expert_axis],
        len(operand.shape),
        numbers.lhs_ragged_dimensions,
    )
    # As a batched product, whose first batch axis is a new last axis of the operand.
    batched = contracting, ((rank, *batch[0]), (expert_axis, *batch[1]))
    shape = (*operand.shape, count)
    layer = linear.product(step, side, view, batched, shape, lambda x: jnp.broadcast_to(x[..., None], shape))
    if isinstance(layer, str):
        return layer
    rows = [axis for axis in range(rank) if axis not in (*contracting[0], *batch[0])]
    place = len(batch[0]) + rows.index(ragged_axis)  # in the output

    def by_expert(cotangent: jax.Array, sizes: jax.Array) -> jax.Array:
        sizes = jnp.moveaxis(jnp.broadcast_to(sizes, (*output.shape[:place], count)), -1, 0)[..., None]
        ends, row = jnp.cumsum(sizes, axis=0), jnp.arange(output.shape[place])
        own = (ends - sizes <= row) & (row < ends)
        return jnp.where(jnp.expand_dims(own, range(own.ndim, cotangent.ndim + 1)), cotangent, 0)

    def gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        return layer.arrangement(linear.over_loops(by_expert, output)(linear.widened(cotangent), taps[sizes]))

    layer.operands, layer.gradients = (operand, sizes), gradients
    return layer
