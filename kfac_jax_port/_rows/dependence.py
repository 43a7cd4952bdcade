"""Following the rows of tables through a jaxpr, to find what needs rows that a batch did not touch.

Nothing is run, so hyperparameters may be traced, and a threshold that few steps reach hides nothing.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kfac_jax_port._primitives import called, primitive_name
from kfac_jax_port._rows import primitives

# What a value may have been computed from.
GRADIENT, PARAMETER = "a gradient", "a parameter"
COPY, SHARED = "state that starts from the parameters", "state that has no rows"
SUM, STEP_NORM = "a sum over rows", "a sum that leaves out what idle rows would coast"
IDS = "the rows' ids"

_SCATTERED = -1  # in place of an axis: the rows are all there, but on no axis of their own


class Known(NamedTuple):
    """What all entries of a value are, in three kinds of row. None is unknown."""

    idle: float | None = None  # with no gradient
    fresh: float | None = None  # and the state of `init`
    unused: float | None = None  # with zeros for the gradient, the state and the parameter


class Rows(NamedTuple):
    table: str
    length: int
    axis: int = 0  # after a reshape, each row may be a run of entries on it


class Turned(NamedTuple):
    """Stands among a value's sources for one whose columns were mixed, in a way that changes over time."""

    source: Hashable


@dataclasses.dataclass(frozen=True)
class Value:
    rows: Rows | None = None
    known: Known = dataclasses.field(default_factory=Known)
    sources: frozenset[Hashable] = frozenset()
    constants: frozenset[Hashable] = frozenset()  # and operations. They show a use of the number of rows
    fault: str = ""  # why it differs from the value for whole tables
    uniform: frozenset[int] = frozenset()  # axes along which it was broadcast
    is_size: bool = False  # a square or an absolute value


def follow(closed: Any, inputs: Sequence[Value], final: Collection[int] = ()) -> list[Value]:
    """The jaxpr's results. What is computed from those at the places `final` has no `PARAMETER` by them."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ())), strict=True)
    ends = {id(jaxpr.outvars[place]) for place in final}

    def read(var: Any) -> Value:
        return _constant(var.val) if hasattr(var, "val") else values[var]

    for eqn in jaxpr.eqns:
        for var, value in zip(eqn.outvars, _results(eqn, [*map(read, eqn.invars)]), strict=True):
            values[var] = value
            if id(var) in ends:
                values[var] = dataclasses.replace(value, sources=value.sources - {PARAMETER})
    return [*map(read, jaxpr.outvars)]


def _constant(value: Any) -> Value:
    if isinstance(value, jax.core.Tracer | jax.Ref) or np.size(value) != 1 or not primitives.is_real(value):
        return Value()
    number = float(np.asarray(value).item())
    return Value(known=Known(number, number, number), constants=frozenset([repr(number)]))


def _results(eqn: Any, inputs: list[Value]) -> list[Value]:
    name = primitive_name(eqn)
    if name in primitives.CALLS:
        return follow(called(eqn), inputs)
    if name == "cond":
        branches = zip(*(follow(branch, inputs[1:]) for branch in eqn.params["branches"]), strict=True)
        return [
            _entrywise(_chosen, [inputs[0], *own], [(), *[var.aval.shape] * len(own)])
            for var, own in zip(eqn.outvars, branches, strict=True)
        ]
    if name in primitives.MOVES and len(inputs) == len(eqn.outvars):
        return inputs
    if any(IDS in value.sources for value in inputs):  # it knows which rows it has
        return [Value(sources=frozenset([IDS]))] * len(eqn.outvars)
    if name in primitives.ENTRYWISE:
        return [_arithmetic(eqn, inputs)]
    if name == "broadcast_in_dim":
        return [_broadcast(eqn, inputs[0])]
    if not any(value.rows for value in inputs):
        counts = name == "reduce_sum" and inputs[0].known.idle != 0  # as a sum of `ones_like` does
        return [_from(inputs, constants=eqn.invars[0].aval.shape if counts else ())] * len(eqn.outvars)
    rule = _reduced if name in primitives.REDUCTIONS else _product if name == "dot_general" else _rearranged
    result = rule(eqn, inputs)
    if _varies(inputs):
        turned = (x for value in inputs if value.rows for x in value.sources if not isinstance(x, Turned))
        result = dataclasses.replace(result, sources=result.sources.union(map(Turned, turned)))
    return [result] * len(eqn.outvars)


def _varies(inputs: Sequence[Value]) -> bool:
    """Whether an operand without rows may change from step to step."""
    return any(SHARED in value.sources for value in inputs if not value.rows)


def _from(
    inputs: Sequence[Value],
    sources: Collection[str] = (),
    constants: Collection[int] = (),
    fault: str = "",
    **fields: Any,
) -> Value:
    return Value(
        sources=frozenset(sources).union(*(value.sources for value in inputs)),
        constants=frozenset(constants).union(*(value.constants for value in inputs)),
        fault=next((value.fault for value in inputs if value.fault), fault),
        **fields,
    )


def _mixed(inputs: Sequence[Value], how: str) -> Value:
    table = next(value.rows.table for value in inputs if value.rows)
    return _from(inputs, fault=f"it mixes the rows of {table!r}, or may do so, in {how}")


def _known(fn: Callable[..., float | None], inputs: Sequence[Value]) -> Known:
    return Known._make(fn(*numbers) for numbers in zip(*(value.known for value in inputs), strict=True))


def _chosen(which: float | None, *cases: float | None) -> float | None:
    if which is not None and which in range(len(cases)):
        return cases[int(which)]
    return cases[0] if len(set(cases)) == 1 else None


def _entrywise(fn: Callable[..., Any], inputs: Sequence[Value], shapes: Sequence[tuple[int, ...]]) -> Value:
    if any(IDS in value.sources for value in inputs):
        return Value(sources=frozenset([IDS]))
    varied = {
        axis
        for value, shape in zip(inputs, shapes, strict=True)
        for axis, size in enumerate(shape)
        if not value.rows and size > 1 and axis not in value.uniform
    }
    if not any(value.rows for value in inputs):
        axes = frozenset(range(max(map(len, shapes))))
        return _from(inputs, known=_known(fn, inputs), uniform=axes - varied)
    rows, *others = {value.rows for value in inputs if value.rows}
    if others:
        return _mixed(inputs, "an operation on entries of different rows")
    fault = f"it gives each row of {rows.table!r} something by its place, such as noise"
    return _from(inputs, fault=fault * (rows.axis in varied), rows=rows, known=_known(fn, inputs))


def _arithmetic(eqn: Any, inputs: list[Value]) -> Value:
    name, with_itself = eqn.primitive.name, len(inputs) == 2 and inputs[0] is inputs[1]
    are_rows = [bool(value.rows) for value in inputs]
    fn = _chosen if name == "select_n" else primitives.on_numbers(eqn, are_rows, with_itself)
    result = _entrywise(fn, inputs, [var.aval.shape for var in eqn.invars])
    if not result.rows:
        return result
    table = result.rows.table
    if name == "select_n" and not inputs[0].rows:  # a constant case guards a norm's derivative, or a step
        cases = [value for value in inputs[1:] if value.rows]
        result = dataclasses.replace(result, known=_known(_chosen, [Value(), *cases]))
    spent = {SUM} if result.known.unused == 0 else set()  # it only scales rows that move anyway
    result = dataclasses.replace(result, sources=result.sources - spent, constants=result.constants | {name})
    is_weighted = name in ("mul", "div", "select_n") and _varies(inputs)
    if is_weighted and COPY in result.sources and result.known.idle != 0:
        return _from(
            [result], fault=f"it keeps a copy of {table!r}, and each step moves all rows between the two"
        )
    is_size = name in ("abs", "square") or eqn.params.get("y") == 2 or (name == "mul" and with_itself)
    keeps_size = name in ("add", "sqrt") and all(value.is_size for value in inputs if value.rows)
    return dataclasses.replace(result, is_size=is_size or keeps_size)


def _broadcast(eqn: Any, value: Value) -> Value:
    places, shape = eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape
    varied = {places[axis] for axis, size in enumerate(shape) if size > 1 and axis not in value.uniform}
    rows = value.rows
    if rows and rows.axis != _SCATTERED:
        rows = rows._replace(axis=places[rows.axis])
    return dataclasses.replace(value, rows=rows, uniform=frozenset(range(eqn.outvars[0].aval.ndim)) - varied)


def _reduced(eqn: Any, inputs: list[Value]) -> Value:
    (value,), name, axes = inputs, eqn.primitive.name, eqn.params["axes"]
    assert value.rows
    if value.rows.axis in axes or not eqn.outvars[0].aval.shape:
        return _over_rows(value, primitives.REDUCTIONS[name], eqn.outvars[0].aval.dtype == bool)
    if value.rows.axis == _SCATTERED:
        return _mixed(inputs, f"`{name}`")
    rows = value.rows._replace(axis=value.rows.axis - sum(axis < value.rows.axis for axis in axes))
    known = _known(lambda x: x if x == 0 or name in ("reduce_and", "reduce_or") else None, inputs)
    return _from(inputs, rows=rows, known=known, is_size=value.is_size)


def _over_rows(value: Value, neutral: float | None, is_flag: bool = False) -> Value:
    """It is that of the whole table if idle rows add nothing, as to the gradient's norm."""
    assert value.rows
    if neutral is not None and value.known.idle == neutral:
        return _from([value], [SUM] * (not is_flag))
    # Idle rows do not coast, so this is the norm of the step that is taken.
    is_step = value.is_size and GRADIENT in value.sources
    if is_step and value.known.fresh == value.known.unused == neutral == 0:
        return _from([value], [SUM, STEP_NORM])
    fault = f"it takes a norm or a sum over all rows of {value.rows.table!r}, to which idle rows add too"
    return _from([value], fault=fault)


def _product(eqn: Any, inputs: list[Value]) -> Value:
    summed, batch = eqn.params["dimension_numbers"]
    places, start = [], len(batch[0])
    for value, var, own_summed, own_batch in zip(inputs, eqn.invars, summed, batch, strict=True):
        free = [axis for axis in range(var.aval.ndim) if axis not in (*own_summed, *own_batch)]
        axes = {axis: place for place, axis in (*enumerate(own_batch), *enumerate(free, start))}
        if value.rows and value.rows.axis == _SCATTERED and eqn.outvars[0].aval.shape:
            return _mixed(inputs, "a product of matrices")
        if value.rows:
            places.append(value.rows._replace(axis=axes.get(value.rows.axis, _SCATTERED)))  # or summed over
        start += len(free)
    rows, both = places[0], len(places) == 2
    if rows != places[-1] or (not both and rows.axis < len(batch[0])):
        return _mixed(inputs, "a product of matrices")
    is_size = inputs[0] == inputs[1] and eqn.outvars[0].aval.ndim == (rows.axis >= 0)
    result = _from(inputs, rows=rows, known=_known(lambda *x: 0 if 0 in x else None, inputs), is_size=is_size)
    return result if rows.axis >= 0 else _over_rows(result, 0)


def _rearranged(eqn: Any, inputs: list[Value]) -> Value:
    name, own = eqn.primitive.name, [value for value in inputs if value.rows]
    rows, shape = own[0].rows, eqn.invars[inputs.index(own[0])].aval.shape
    assert rows
    keeps = name in primitives.KEEP_ENTRIES
    known = _known(lambda *x: _chosen(None, *x) if keeps or set(x) == {0} else None, own)
    axis = None if rows.axis == _SCATTERED else primitives.axis_after(eqn, shape, rows.axis, rows.length)
    if axis is not None and all(value.rows == rows for value in own):
        return _from(inputs, rows=rows._replace(axis=axis), known=known)
    if name in ("reshape", "concatenate", "transpose"):  # a norm may follow, which needs no order
        return _from(inputs, rows=rows._replace(axis=_SCATTERED), known=known)
    return _mixed(inputs, f"`{name}`")
