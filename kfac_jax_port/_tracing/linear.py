"""Reading a product or a sum with a parameter as a linear layer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.arrangement import Arrangement
from kfac_jax_port._tracing.program import Step, Value
from kfac_jax_port._tracing.rearrange import static_fill
from kfac_jax_port._tracing.uses import Linear, Taps
from kfac_jax_port._tracing.views import Axis, Folding, Run, View, moving, regroup, repeats
from kfac_jax_port._trees import working_dtype


def widened(array: jax.Array) -> jax.Array:
    return array.astype(working_dtype(array.dtype))


def times(array: jax.Array, gain: float) -> jax.Array:
    return array if gain == 1 else array * gain


def over_loops(fn: Callable[..., Any], value: Value, out_axes: int = 0) -> Callable[..., Any]:
    """Maps `fn` over the scans around `value`. With `out_axes=-1` their axes come last, in order."""
    for depth in range(len(value.body.loops)):
        fn = jax.vmap(fn, out_axes=out_axes and -1 - depth)
    return fn


def row_axes(sizes: Sequence[int]) -> list[Axis]:
    return [(Run(size),) for size in sizes]


def kernel_layer(
    kind: Any, view: View, step: Step, operand: Value, prepare: Callable[[jax.Array], jax.Array],
    before: Arrangement, after: Arrangement,
) -> Linear:  # fmt: skip
    def columns(arrangement: Arrangement) -> list[Run]:
        return [run for run in moving(*arrangement.axes) if run not in after.groups]

    return Linear(
        view.name,
        step.outputs[0],
        kind,
        Folding.of(after.groups, columns(before), columns(after)),
        (operand,),
        lambda taps: times(before(widened(over_loops(prepare, operand)(taps[operand]))), view.gain),
        lambda _, cotangent: after(widened(cotangent)),
        after,
        gain=view.gain,
    )


def dense(step: Step, side: int, view: View) -> Linear | str:
    """The use of `view` as operand `side` of a `dot_general`, or why it is no layer."""
    return product(step, side, view, step.params["dimension_numbers"], step.inputs[1 - side].shape)


def scaled(step: Step, side: int, view: View) -> Linear | str:
    """The same for a `scaled_dot`. Scales that differ by block would leave no Kronecker product."""
    first, second = map(static_fill, step.inputs[2:])
    if side > 1 or not first or not second:
        return "it is in a `scaled_dot` whose scales are not constants"
    return dense(step, side, dataclasses.replace(view, gain=view.gain * first * second))


def product(
    step: Step, side: int, view: View, numbers: Any, shape: Sequence[int],
    prepare: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> Linear | str:  # fmt: skip
    """A product with these dimension `numbers`, whose other operand has `shape` once it is prepared."""
    (contracting, batch), operand = numbers, step.inputs[1 - side]
    free = [i for i in range(len(view.axes)) if i not in (*contracting[side], *batch[side])]
    rows = [i for i in range(len(shape)) if i not in (*contracting[1 - side], *batch[1 - side])]
    if repeats(*(view.axes[i] for i in (*free, *contracting[side]))):
        return "it is broadcast inside a matrix product"
    groups = tuple(moving(*(view.axes[i] for i in batch[side]), *view.loops, view.fixed))

    def part(indices: Sequence[int], keep_rows: bool = False) -> list[tuple[Axis, int]]:
        return [(view.axes[i] if keep_rows else tuple(moving(view.axes[i])), view.starts[i]) for i in indices]

    def arrange(parts: list[tuple[Axis, int]]) -> Arrangement:
        return Arrangement(tuple(a for a, _ in parts), tuple(s for _, s in parts), view.loops, groups)

    shared = part(batch[side], keep_rows=True)
    own_rows = [(axis, 0) for axis in row_axes([shape[i] for i in rows])]
    before = arrange(shared + own_rows + part(contracting[side]))
    after = arrange(shared + (own_rows + part(free) if side else part(free) + own_rows))
    order = (*batch[1 - side], *rows, *contracting[1 - side])
    return kernel_layer("dense", view, step, operand, lambda x: prepare(x).transpose(order), before, after)


def spread(view: View, value: Value, result: Value) -> View:
    """`view`, of an operand of an elementwise operation, broadcast to the result."""
    rank = len(result.shape)
    return view.broadcast(value.shape, result.shape, range(rank - len(value.shape), rank))


def elementwise(view: View, output: Value, multipliers: tuple[Value, ...] = ()) -> Linear:
    """The use of `view`, shaped like `output`, as a bias, or as a scale of the `multipliers`' product."""
    groups = tuple(moving(*view.loops, view.fixed))
    after = Arrangement(view.axes, view.starts, view.loops, groups)

    def gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        cotangent = times(widened(cotangent), view.gain)
        for value in multipliers:
            cotangent = over_loops(jnp.multiply, output)(cotangent, taps[value])
        return after(cotangent)

    folding = Folding.of(groups, (), moving(*view.axes))
    return Linear(
        view.name, output, "scale" if multipliers else "bias", folding, multipliers, None, gradients, after
    )


def scale(step: Step, side: int, view: View) -> Linear:
    """The use of `view` in a product with another value."""
    output, other = step.outputs[0], step.inputs[1 - side]
    view = spread(view, step.inputs[side], output)
    # Normalization layers multiply their scale by 1/σ first. The rows appear in the next product.
    if len(output.consumers) == 1 and (then := output.consumers[0]).name == "mul":
        outer, rows = then.outputs[0], then.inputs[then.inputs[0] is output]
        if (outer.shape != output.shape or "batch" in rows.origins) and output not in output.body.outputs:
            return elementwise(spread(view, output, outer), outer, (other, rows))
    layer = elementwise(view, output, (other,))
    # Keras goes on with two products, one for the rows and one for their mean.
    layer.standardized = other.producer is not None and other.producer.name == "rsqrt"
    return layer


def whole(name: str, parameter: Value) -> Linear:
    """Any parameter, seen as a bias with one row: its cotangent is the batch's gradient."""
    return elementwise(View.of(name, parameter.shape), parameter)


def product_view(layer: Linear) -> View:
    """A kernel's output, with each axis labelled by the kernel's own axes."""
    after = layer.arrangement
    fixed = tuple(run for run in after.groups if run not in moving(*after.axes, *after.loops))
    return View(layer.name, after.axes, after.starts, after.loops, fixed)


def completes(bias: View, product: View, kernel: Linear) -> Folding | None:
    """The folding that makes `bias` one more row of `kernel`, if it has one entry for each output."""
    if (bias.shape, bias.starts, bias.gain) != (product.shape, product.starts, 1):
        return None
    if len(bias.fixed) != len(product.fixed):
        return None
    pairs: list[tuple[Run, Run]] = list(zip(product.fixed, bias.fixed, strict=True))
    for theirs, ours in zip((*product.axes, *product.loops), (*bias.axes, *bias.loops), strict=True):
        if not moving(theirs) and not moving(ours):
            continue
        parts = regroup(ours, [run.size for run in theirs])
        if parts is None or any(len(part) != 1 for part in parts):
            return None
        pairs += [(run, part[0]) for run, part in zip(theirs, parts, strict=True)]
    if any(bool(a.stride) != bool(b.stride) or a[2:] != b[2:] for a, b in pairs):
        return None
    roles: tuple[list[Run], list[Run]] = ([], [])
    for their_run, our_run in sorted((pair for pair in pairs if pair[0].stride), key=lambda p: -p[0].stride):
        # A reshape may have split the kernel's runs since; a part lies within the span of its whole.
        in_group = any(g.stride <= their_run.stride < g.stride * g.full for g in kernel.arrangement.groups)
        roles[not in_group].append(our_run)
    in_order = all(runs == sorted(runs, key=lambda run: -run.stride) for runs in roles)
    folding = Folding.of(roles[0], (), roles[1])
    return folding if in_order and folding.shape[::2] == kernel.folding.shape[::2] else None
