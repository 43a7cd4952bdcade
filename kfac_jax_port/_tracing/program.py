"""A loss function as a graph of values and steps, with the calls that matter opened up."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import check_table_length
from kfac_jax_port._primitives import CALLS, CUSTOM, LINEAR, called, primitive_name, primitive_params
from kfac_jax_port._tracing.marks import mark_p
from kfac_jax_port._tracing.pool import pool_p
from kfac_jax_port._tracing.sparse_products import SPARSE_PRODUCTS, spelled_out
from kfac_jax_port._trees import PyTree, Split, is_array, is_trainable, named, replace

GATHERS = ("gather", "dynamic_slice")
LOOKUPS = (*GATHERS, pool_p.name)
_MOST_ROUNDS = 16  # of a graph's propagation in a scan that are unrolled, each at a cost in compiling


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    body: "Body"
    constant: Any = None
    producer: "Step | None" = None
    consumers: list["Step"] = dataclasses.field(default_factory=list)
    sources: list["Value"] = dataclasses.field(default_factory=list)  # where a cotangent goes next
    origins: frozenset[str] = frozenset()  # of "params", "batch" and "arrays" (those closed over)
    holds_rows: bool = False  # only linear steps lie between it and a lookup

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def tap_shape(self) -> tuple[int, ...]:
        """With a leading axis for each scan around it."""
        return (*self.body.loops, *self.shape)

    @property
    def tap_size(self) -> int:
        return math.prod(self.tap_shape)

    @property
    def is_float(self) -> bool:
        """Whether it is an array of real numbers, as a layer's operands must be."""
        return not self.is_mutable and jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_mutable(self) -> bool:
        """A reference, or anything else that is no array: a step that takes it may write to it."""
        return not isinstance(self.aval, jax.core.ShapedArray)

    @functools.cached_property
    def has_gradient(self) -> bool:
        return self.is_mutable or core.primal_dtype_to_tangent_dtype(self.aval.dtype) != jax.dtypes.float0

    @property
    def is_data(self) -> bool:
        return bool(self.origins - {"params"})


Users = dict[Value, list[Value]]


@dataclasses.dataclass(eq=False)
class Step:
    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    bodies: list["Body"]  # of a scan, a cond or a remat
    carried: range = range(0)  # a scan's carries among its inputs: constants come before, xs after

    @functools.cached_property
    def name(self) -> str:
        return primitive_name(self.eqn)

    @property
    def label(self) -> str:
        """The name, or that of the function if this is a call."""
        return self.params["name"] if self.name == "jit" else self.name

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return primitive_params(self.eqn)

    @property
    def written(self) -> list[Value]:
        """Every value that its inputs may reach."""
        return [*self.outputs, *(value for value in self.inputs if value.is_mutable)]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each part of a `concatenate` or a `split` begins."""
        parts, axis = (self.outputs, "axis") if self.name == "split" else (self.inputs, "dimension")
        return [0, *itertools.accumulate(value.shape[self.params[axis]] for value in parts)]

    @functools.cached_property
    def callee(self) -> "Body | None":
        """What a call that stays whole computes. It is there to be read, and is never run."""
        if self.name not in (*CALLS, *CUSTOM) or any(value.is_mutable for value in self.inputs):
            return None
        body = Body(self.outputs[0].body, self.outputs[0].body.loops)
        _fill(body, called(self.eqn), [value.origins for value in self.inputs])
        for inner, outer in zip(body.inputs, self.inputs, strict=True):
            inner.sources.append(outer)
        return body


class Body:
    def __init__(self, parent: "Body | None", loops: tuple[int, ...]) -> None:
        self.parent = parent
        self.step: Step | None = None  # the scan, cond or remat that it belongs to
        self.loops = loops  # the lengths of the scans around it, outermost first
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.steps: list[Step] = []
        self.ran = _constant(True, jax.typeof(True), self)  # reads as false in a branch not taken

    @functools.cached_property
    def explicit_meshes(self) -> list[Any]:
        """Those of the whole program's arguments."""
        if self.parent:
            return self.parent.explicit_meshes
        return [
            mesh for mesh in dict.fromkeys(x.aval.sharding.mesh for x in self.inputs) if mesh.explicit_axes
        ]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.walk()


@dataclasses.dataclass
class Program:
    body: Body
    params: dict[str, Value]  # the trainable ones
    arguments: dict[Value, Any]
    aux: Split
    axis_name: Hashable | None  # inside `shard_map`, the axis that splits the batch
    differentiated: frozenset[Value] = frozenset()  # the parameters whose whole gradient is being taken

    @property
    def loss(self) -> Value:
        return self.body.outputs[0]

    @functools.cached_property
    def spread(self) -> placement.Spread:
        return placement.Spread.of(list(self.arguments.values()))

    @property
    def marks(self) -> list[Step]:
        """The marked losses that count toward the loss."""
        useful = upstream([self.loss])
        return [s for s in self.body.walk() if s.eqn.primitive is mark_p and s.outputs[0] in useful]

    @property
    def empty_lookups(self) -> list[Value]:
        found = [value for step in self.body.walk() for value in step.outputs if _is_empty_lookup(value)]
        useful = upstream([self.loss]) if found else set()
        return [value for value in found if value in useful]


def upstream(values: Iterable[Value]) -> set[Value]:
    """Every value that a cotangent on `values` reaches."""
    found = set(values)
    pending = list(found)
    while pending:
        for source in pending.pop().sources:
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def users(values: Iterable[Value]) -> Users:
    """For each of `values` and their sources, those among them that are made from it."""
    found: Users = {}
    for value in values:
        found.setdefault(value, [])
        for source in dict.fromkeys(value.sources):
            found.setdefault(source, []).append(value)
    return found


def downstream(program: Program, values: Iterable[Value]) -> set[Value]:
    """`values`, and all that lies between them and the loss."""
    found, after = set(values), users(upstream([program.loss]))
    pending = list(found)
    while pending:
        new = [user for user in after.get(pending.pop(), ()) if user not in found]
        found.update(new)
        pending += new
    return found


def trace(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    has_aux: bool,
    axis_name: Hashable | None = None,
    bind_axis: bool = False,
) -> Program:
    """Traces `loss_fn(params, batch)`. With `bind_axis` it may use `axis_name` outside `shard_map`."""
    leaves = {name: leaf for name, leaf in named(params).items() if is_array(leaf)}
    for name, leaf in leaves.items():
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.complexfloating):
            raise TypeError(f"Parameter {name!r} is complex. Store its real and imaginary parts apart.")
        placement.check_on_device(f"Parameter {name!r}", leaf)
        if is_trainable(leaf):
            check_table_length(f"Parameter {name!r}", max(jax.typeof(leaf).shape, default=0))
    data, axis_name = Split.of(batch), None if axis_name == () else axis_name
    aux: list[Split] = []

    def flat(values: list[Any], arrays: list[Any]) -> list[Any]:
        try:
            result = loss_fn(replace(params, dict(zip(leaves, values, strict=True))), data.join(arrays))
        except (TypeError, AttributeError) as error:
            _explain_nnx_state(params, error)
            raise
        loss, extra = _check_result(result, has_aux)
        aux.append(Split.of(extra))
        return [loss, *aux[0].arrays]

    axes = [(axis, 1) for axis in placement.axis_names(axis_name)] if bind_axis else None
    jaxpr = jax.make_jaxpr(flat, axis_env=axes or None)(list(leaves.values()), data.arrays)
    body = Body(None, ())
    origins = [{"params"} if is_trainable(leaf) else {"arrays"} for leaf in leaves.values()]
    origins += [{"batch"}] * len(data.arrays)
    _fill(body, jaxpr, [frozenset(origin) for origin in origins])
    trainable = {n: v for n, v in zip(leaves, body.inputs, strict=False) if "params" in v.origins}
    arguments = dict(zip(body.inputs, [*leaves.values(), *data.arrays], strict=True))
    return Program(body, trainable, arguments, dataclasses.replace(aux[0], arrays=[]), axis_name)


def _explain_nnx_state(params: PyTree, error: Exception) -> None:
    """NNX's users write their loss for the module, and its optimizer hands on the module's state."""
    if type(params).__module__.startswith("flax.nnx") and type(params).__name__ in str(error):
        raise TypeError(
            f"`loss_fn` was given the model's `nnx.State`, and failed on it: {error}. For a loss that takes "
            "the module, use `kj.nnx.Optimizer(model, learning_rate, loss_fn, example_batch)`. Or else "
            "rebuild the module inside the loss, with `nnx.merge`."
        ) from error


def _check_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not pair:
        raise TypeError("`has_aux` is set, but `loss_fn` returned no pair. Return `(loss, aux)`.")
    loss, aux = result if has_aux else (result, None)
    if not is_array(loss):
        remedy = "Pass `has_aux=True`." if pair else "Return the loss alone."
        raise TypeError(f"`loss_fn` must return a scalar, but returned a {type(loss).__name__}. {remedy}")
    aval = jax.typeof(loss)
    if aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
        raise TypeError(
            f"`loss_fn` must return a floating-point scalar, but returned {aval.dtype} of shape "
            f"{aval.shape}. Reduce it, for example with `.mean()`."
        )
    return loss, aux


def _constant(value: Any, aval: Any, body: Body) -> Value:
    return Value(aval, body, value, origins=frozenset({"arrays"} if getattr(aval, "shape", ()) else ()))


def _fill(body: Body, closed: Any, origins: Sequence[frozenset[str]], outer: Sequence[Value] = ()) -> None:
    variables = getattr(closed, "jaxpr", closed).invars
    body.inputs = [Value(v.aval, body, origins=o) for v, o in zip(variables, origins, strict=True)]
    for inner, operand in zip(body.inputs, outer, strict=False):
        inner.holds_rows = operand.holds_rows
    body.outputs = _inline(body, closed, body.inputs)


def _inline(body: Body, closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[var] = _constant(constant, var.aval, body)

    def read(atom: Any) -> Value:
        return _constant(atom.val, atom.aval, body) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        inner = _in_place_of(eqn, operands)
        results = _add_step(body, eqn, operands) if inner is None else _inline(body, inner, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _in_place_of(eqn: Any, operands: Sequence[Value]) -> Any:
    """Returns the jaxpr that the graph holds in place of `eqn`, or None if `eqn` is a step as it stands."""
    name = eqn.primitive.name
    if name in CALLS:
        return called(eqn) if _worth_opening(eqn, operands) else None
    if name in SPARSE_PRODUCTS and "params" in operands[-1].origins:
        rewritten: Callable[..., list[jax.Array]] = spelled_out
    elif name == "scan" and _propagates(eqn, operands):
        rewritten = _unrolled
    else:
        return None
    with eqn.ctx.manager:
        return jax.make_jaxpr(functools.partial(rewritten, eqn))(*(value.aval for value in operands))


def _propagates(scan: Any, operands: Sequence[Value]) -> bool:
    """Whether a short scan passes weights along a graph's edges. Only its first turn reads the table."""
    return (
        0 < scan.params["length"] <= _MOST_ROUNDS
        and any(_is_weights(operands[index]) for index in carried_by(scan))
        and any(eqn.primitive.name in (*SPARSE_PRODUCTS, "scatter-add") for eqn in equations(scan))
    )


def _unrolled(scan: Any, *operands: jax.Array) -> list[jax.Array]:
    carried, turn = carried_by(scan), core.jaxpr_as_fun(scan.params["jaxpr"])
    constants, carry, xs = operands[: carried.start], [operands[i] for i in carried], operands[carried.stop :]
    order, ys = -1 if scan.params["reverse"] else 1, []
    for index in range(scan.params["length"])[::order]:
        results = turn(*constants, *carry, *(x[index] for x in xs))
        carry = results[: len(carried)]
        ys.append(results[len(carried) :])
    return [*carry, *map(jnp.stack, zip(*ys[::order], strict=True))]


def _worth_opening(eqn: Any, operands: Sequence[Value]) -> bool:
    """A call stays whole, which traces faster, unless it may hold a layer, a bag or a part of the loss."""
    takes_weights = any(_is_weights(v) or v.holds_rows for v in operands)
    gives_scalar = any(getattr(v.aval, "shape", None) == () for v in eqn.outvars)
    return takes_weights or gives_scalar or any(own.primitive is mark_p for own in equations(eqn))


def _is_weights(value: Value) -> bool:
    return "params" in value.origins and "batch" not in value.origins


def equations(eqn: Any) -> Iterator[Any]:
    """`eqn` and all that it holds, at any depth: also inside what the program does not open."""
    yield eqn
    for jaxpr in core.jaxprs_in_params(primitive_params(eqn)):
        for inner in jaxpr.eqns:
            yield from equations(inner)


def _add_step(body: Body, eqn: Any, inputs: list[Value]) -> list[Value]:
    joins = eqn.primitive.name == "concatenate"  # a list of weights may start with an empty array
    origins = frozenset().union(*(x.origins for x in inputs if not (joins and _is_empty_lookup(x))))
    step = Step(eqn, inputs, [], [])
    step.outputs = [Value(var.aval, body, producer=step) for var in eqn.outvars]
    looks_up = step.name in LOOKUPS and _is_weights(inputs[0])
    holds_rows = looks_up or (step.name in LINEAR and any(value.holds_rows for value in inputs))
    for value in step.written:
        value.origins |= {"batch"} if _is_empty_lookup(value) else origins
        value.holds_rows = holds_rows
    for value in inputs:
        value.consumers.append(step)
    body.steps.append(step)
    if step.name in ("scan", "cond", "remat"):
        _open(body, step, origins)
    elif step.name != "stop_gradient":
        sources = inputs[:1] if eqn.primitive is mark_p else [value for value in inputs if value.has_gradient]
        for value in step.written:
            value.sources += sources if value.has_gradient else []
    return step.outputs


def _is_empty_lookup(value: Value) -> bool:
    """JAX leaves a lookup of no ids out of the program, and puts an empty array of zeros in its place."""
    step = value.producer
    is_filled = step is not None and step.name == "broadcast_in_dim" and not step.inputs[0].origins
    return is_filled and 0 in value.shape and value.is_float


def _open(parent: Body, step: Step, everything: frozenset[str]) -> None:
    """Builds the bodies of a scan, a cond or a remat. Custom derivatives are never opened."""
    operands = step.inputs[1:] if step.name == "cond" else step.inputs
    loops = (*parent.loops, step.params["length"]) if step.name == "scan" else parent.loops
    for closed in step.params["branches"] if step.name == "cond" else [step.params["jaxpr"]]:
        origins = [value.origins for value in operands]
        carried = range(0)
        if step.name == "scan":
            carried = carried_by(step.eqn)
            origins = [everything if index in carried else old for index, old in enumerate(origins)]
        body = Body(parent, loops)
        _fill(body, closed, origins, operands)
        step.bodies.append(body)
        body.step = step
        for inner, outer in zip(body.inputs, operands, strict=True):
            inner.sources.append(outer)
            if outer.is_mutable:
                outer.sources.append(inner)
        for inner, outer in zip(body.outputs, step.outputs, strict=True):
            outer.sources.append(inner)
            outer.origins |= inner.origins
            outer.holds_rows |= inner.holds_rows
        for position, index in enumerate(carried):
            body.inputs[index].sources.append(body.outputs[position])
        step.carried = carried


def carried_by(scan: Any) -> range:
    """Its carries among its operands."""
    jaxpr = getattr(scan.params["jaxpr"], "jaxpr", scan.params["jaxpr"])
    kept = _same_rank(scan.invars, jaxpr.invars)
    return range(kept - _same_rank(scan.outvars, jaxpr.outvars), kept)


def _same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """Only a scan's constants and carries keep their rank in its body. JAX 0.12 does not count them."""
    ranks = ([len(getattr(var.aval, "shape", ())) for var in own] for own in (outer, inner))
    return sum(a == b for a, b in zip(*ranks, strict=True))
