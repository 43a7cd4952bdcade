"""Reading a convolution as a linear layer, whose inputs are the patches under its kernel."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.arrangement import Arrangement
from kfac_jax_port._tracing.linear import kernel_layer, over_loops, row_axes, widened
from kfac_jax_port._tracing.program import Step
from kfac_jax_port._tracing.uses import Chunks, Linear, Taps
from kfac_jax_port._tracing.views import Run, View, moving, regroup, repeats, size_of

_CHUNK_ELEMENTS = 1 << 22  # of patches held at a time, unless the layer's input and output are larger
_MOST_SLICES = 32  # a larger window is gathered, as a slice for each of its places is slow to compile


def convolution(step: Step, side: int, view: View) -> Linear | str:
    """The use of `view` as the kernel of a convolution, or why it is no layer."""
    params, operand, result = step.params, step.inputs[0], step.outputs[0]
    if side == 0 or params["batch_group_count"] > 1:
        return "it is convolved, but not as the kernel of a layer"
    if view.shape != step.inputs[1].shape or repeats(*view.axes):
        return "it is only a part of a convolution's kernel"
    _, kernel_spec, output_spec = params["dimension_numbers"]
    outputs, channels, *window = (tuple(moving(view.axes[i])) for i in kernel_spec)
    count = params["feature_group_count"]
    split = regroup(outputs, (count, view.shape[kernel_spec[0]] // count)) if count > 1 else ((), outputs)
    if split is None:
        return "its channels do not divide into the convolution's groups"
    groups, patches = tuple(moving(split[0], *view.loops, view.fixed)), _Patches(step)
    batch, _, *positions = row_axes([result.shape[i] for i in output_spec])
    output_axes = [batch, split[0] + split[1], *positions]
    after = Arrangement(
        tuple(output_axes[i] for i in patches.order), (0,) * len(output_spec), view.loops, groups
    )
    input_axes = (*(output_axes[i] for i in patches.row_order), sum(window, ()), split[0] + channels)
    before = Arrangement(input_axes, (0,) * len(input_axes), view.loops, groups)
    layer = kernel_layer("convolution", view, step, operand, patches.all, before, after)
    layer.chunks = _chunks(patches, before, view.gain)
    return layer


class _Patches:
    """Inside, axes are numbered as batch, channels and then space. Patches end in window and channels."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.input_spec, kernel_spec, output_spec = step.params["dimension_numbers"]
        self.window = [step.inputs[1].shape[i] for i in kernel_spec[2:]]
        self.positions = [step.outputs[0].shape[i] for i in output_spec[2:]]
        self.strides, self.gaps = step.params["window_strides"], step.params["rhs_dilation"]
        self.order = [output_spec.index(i) for i in range(len(output_spec))]
        self.row_order = [i for i in self.order if i != 1]  # rows must come in the order that the output has

    def all(self, image: jax.Array) -> jax.Array:
        return self._at(self._padded(image), self.positions)

    def _padded(self, image: jax.Array) -> jax.Array:
        edges = zip(self.step.params["padding"], self.step.params["lhs_dilation"], strict=True)
        padding = [(0, 0, 0)] * 2 + [(*pad, gap - 1) for pad, gap in edges]
        return jax.lax.pad(image.transpose(self.input_spec), jnp.zeros((), image.dtype), padding)

    def band(self, image: jax.Array, axis: int, start: jax.Array, length: int) -> jax.Array:
        """Those at `length` positions from `start`, along one axis of space."""
        stride, reach = self.strides[axis], (self.window[axis] - 1) * self.gaps[axis] + 1
        span = start * stride, (length - 1) * stride + reach
        part = jax.lax.dynamic_slice_in_dim(self._padded(image), *span, 2 + axis)
        return self._at(part, [length if i == axis else size for i, size in enumerate(self.positions)])

    def _at(self, image: jax.Array, positions: list[int]) -> jax.Array:
        axes = list(zip(positions, self.strides, self.gaps, strict=True))
        if math.prod(self.window) <= _MOST_SLICES:
            boxes = (
                [
                    slice(k * gap, k * gap + (n - 1) * by + 1, by)
                    for k, (n, by, gap) in zip(at, axes, strict=True)
                ]
                for at in itertools.product(*map(range, self.window))
            )
            return jnp.stack([image[(..., *box)].transpose(*self.row_order, 1) for box in boxes], axis=-2)
        offsets = jnp.indices(self.window).reshape(len(axes), -1)
        grid = jnp.indices(positions, sparse=True)
        places = [
            at[..., None] * by + k * gap for at, k, (_, by, gap) in zip(grid, offsets, axes, strict=True)
        ]
        patches = jnp.moveaxis(image, 1, -1).at[:, *places].get(mode="promise_in_bounds")
        return patches.transpose(*(max(i - 1, 0) for i in self.row_order), -2, -1)


def _chunks(patches: _Patches, before: Arrangement, gain: float) -> Chunks | None:
    """Bands of the longest axis of space. The batch stays whole, as devices may split it."""
    operand, result, positions = patches.step.inputs[0], patches.step.outputs[0], patches.positions
    loops, elements = math.prod(operand.body.loops), size_of(sum(before.axes, ()))
    most = max(_CHUNK_ELEMENTS // max(loops, 1), math.prod(operand.shape) + math.prod(result.shape))
    if elements <= most:
        return None
    size, axis = max(positions), positions.index(max(positions))
    count = -(-size // max(size * most // elements, 1))
    length, place = -(-size // count), patches.row_order.index(2 + axis)
    earlier = size_of(sum(before.axes[:place], ()))
    band = dataclasses.replace(before, axes=(*before.axes[:place], (Run(length),), *before.axes[place + 1 :]))

    def read(taps: Taps, live: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = jnp.minimum(index * length, size - length)  # so the last band may overlap the one before
        found = over_loops(lambda x: patches.band(x, axis, start, length), operand)(taps[operand])
        live = jax.lax.dynamic_slice_in_dim(live.reshape(len(live), earlier, size, -1), start, length, 2)
        live &= (start + jnp.arange(length) >= index * length)[:, None]
        return band(widened(found)) * gain, live.reshape(len(live), -1)

    return Chunks(count, read)
