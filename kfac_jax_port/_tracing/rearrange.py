"""What the operations that only move or rescale elements do to a view."""

import dataclasses
import itertools
from typing import Any

import jax

from kfac_jax_port._primitives import ELEMENTWISE, MOVES, UNCHANGED
from kfac_jax_port._tracing.program import Step, Users, Value
from kfac_jax_port._tracing.views import Run, View


def static_scalar(value: Value) -> float | None:
    """The number that a scalar is, if that is known while tracing."""
    step = value.producer
    if value.origins or value.shape or isinstance(value.constant, jax.core.Tracer) or not value.is_float:
        return None
    if step is None:
        return None if value.constant is None else float(value.constant)
    operands = [static_scalar(v) if v.has_gradient or v.origins else v.constant for v in step.inputs]
    if step.name not in _FOLDS or any(x is None or isinstance(x, jax.core.Tracer) for x in operands):
        return None
    return _FOLDS[step.name](*map(float, operands))  # type: ignore[arg-type]


def static_fill(value: Value) -> float | None:
    """The number that all of an array's entries are, if that is known while tracing."""
    step = value.producer
    if value.shape and step is not None and step.name in ("broadcast_in_dim", "convert_element_type"):
        return static_fill(step.inputs[0])
    return static_scalar(value)


_FOLDS: dict[str, Any] = {
    "convert_element_type": float,
    "pvary": float,
    "sqrt": lambda x: x**0.5 if x >= 0 else None,
    "rsqrt": lambda x: x**-0.5 if x > 0 else None,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y if y else None,
}


def constant_after(value: Value, users: Users) -> float:
    """The product of the constants that multiply `value` while it is only moved, masked and added to."""
    gain = 1.0
    while len(after := users.get(value, [])) == 1:
        step = after[0].producer
        if step is None and len(after[0].sources) > 1:  # a scan's carry
            break
        if step and step.name in ("mul", "div"):
            side = step.inputs.index(value)
            if "params" in step.inputs[1 - side].origins or (step.name, side) == ("div", 1):
                break
            factor = static_scalar(step.inputs[1 - side]) or 1
            gain *= factor if step.name == "mul" else 1 / factor
        elif step and not step.bodies and step.name not in (*UNCHANGED, *MOVES, *ELEMENTWISE):
            break
        value = after[0]
    return gain


def rearranged(step: Step, side: int, view: View) -> list[list[View]] | None:
    """The views of each output of a step that only moves or rescales elements, or None for any other."""
    params, old, new = step.params, step.inputs[side].shape, step.outputs[0].shape
    result: View | None = None
    if step.name in UNCHANGED:
        index = side if len(step.outputs) > 1 else 0
        return [[view] if i == index else [] for i in range(len(step.outputs))]
    if step.name in ("stop_gradient", "neg"):
        result = dataclasses.replace(view, gain=-view.gain if step.name == "neg" else 0.0)
    elif step.name == "mul" or (step.name, side) == ("div", 0):
        if factor := static_scalar(step.inputs[1 - side]):
            gain = view.gain * (factor if step.name == "mul" else 1 / factor)
            result = dataclasses.replace(view, gain=gain)
    elif step.name == "transpose":
        result = view.transpose(params["permutation"])
    elif step.name == "broadcast_in_dim":
        result = view.broadcast(old, new, params["broadcast_dimensions"])
    elif step.name == "squeeze" or (step.name == "reshape" and params["dimensions"] is None):
        result = view.reshape(old, new)
    elif step.name == "tile" and view.shape == old:
        pairs = zip(params["reps"], view.axes, strict=True)
        axes = tuple((Run(count), *axis) if count > 1 else axis for count, axis in pairs)
        result = dataclasses.replace(view, axes=axes)
    elif step.name == "rev":
        result = view.flip(old, params["dimensions"])
    elif step.name == "concatenate":
        result = _shifted(view, params["dimension"], step.offsets[side])
    elif step.name == "stack":
        axis = params["axis"]
        kept = [i for i in range(len(new)) if i != axis]
        result = _shifted(view.broadcast(old, (*old[:axis], 1, *old[axis:]), kept), axis, side)
    elif step.name == "slice" and set(params["strides"] or [1]) == {1}:
        part = view.window(params["start_indices"], params["limit_indices"])
        return None if part is None else [part]
    elif step.name in ("split", "unstack"):
        return _pieces(step, view)
    return None if result is None else [[result]]


def _shifted(view: View, axis: int, offset: int) -> View:
    starts = tuple(start + offset * (index == axis) for index, start in enumerate(view.starts))
    return dataclasses.replace(view, starts=starts)


def _pieces(step: Step, view: View) -> list[list[View]] | None:
    axis, old = step.params["axis"], step.inputs[0].shape
    edges = [0, *itertools.accumulate(step.params.get("sizes", [1] * old[axis]))]
    pieces = []
    for (low, high), output in zip(itertools.pairwise(edges), step.outputs, strict=True):
        begins, ends = [low * (i == axis) for i in range(len(old))], [*old[:axis], high, *old[axis + 1 :]]
        if (parts := view.window(begins, ends)) is None:
            return None
        shape = [end - begin for begin, end in zip(begins, ends, strict=True)]
        pieces.append([moved for part in parts if (moved := part.reshape(shape, output.shape))])
        if len(pieces[-1]) < len(parts):
            return None
    return pieces
