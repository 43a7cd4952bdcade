"""Running a program again, with probes added to some values and others handed back."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows import fusing_exchanges, gathered_by, take_rows, takes_whole_rows
from kfac_jax_port._tracing.pool import pool_forward, pool_p
from kfac_jax_port._tracing.program import GATHERS, LOOKUPS, Body, Program, Step, Value, upstream

Values = dict[Value, Any]


def zeros(value: Value, skip: int = 0) -> jax.Array:
    """Zeros for a value in every iteration of the scans around it, but for the outer `skip`."""
    aval = value.aval if (outer := _outer_sharding(value)) is None else value.aval.update(sharding=outer)
    array, loops = ad.zeros_like_aval(aval), value.body.loops[skip:]
    return jax.lax.broadcast(array, loops) if loops else array


def zeros_for(values: Sequence[Value]) -> list[jax.Array]:
    """Zeros for each of `values`. Those of one type share an array."""
    keys = [(value.aval, value.body.loops) for value in values]
    arrays = {key: zeros(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return [arrays[key] for key in keys]


def _outer_sharding(value: Value) -> jax.NamedSharding | None:
    """For a value inside `auto_axes`, a sharding on the explicit mesh, where probes and taps belong.

    JAX 0.10 puts every lookup that has an `out_sharding` there.
    """
    own = value.aval.sharding.mesh
    for mesh in value.body.explicit_meshes:
        if not own.empty and own != mesh:
            spec = placement.shares_of(value.aval, mesh) if "batch" in value.origins else jax.P()
            return jax.NamedSharding(mesh, jax.P(*spec, *[None] * (len(value.shape) - len(spec))))
    return None


def _probed(result: Any, probe: Any, value: Value) -> Any:
    if _outer_sharding(value) is None:
        return jax.lax.add(result, probe)
    with jax.sharding.use_abstract_mesh(value.aval.sharding.mesh):
        return result + jax.sharding.reshard(probe, value.aval.sharding)


def _tapped(result: Any, value: Value) -> Any:
    array, outer = _as_array(result, value), _outer_sharding(value)
    return array if outer is None else jax.sharding.reshard(array, outer)


def evaluate(
    program: Program, wanted: Collection[Value], probes: Mapping[Value, Any], *, effects: bool = False
) -> Values:
    """The `wanted` values, each with one leading axis for each scan around it.

    A probe is added to its value, so its cotangent is the value's. Values in a branch that is not
    taken are zero. Without `effects`, what no wanted value needs, such as printing, is left out, and the
    caller's references keep their values.
    """
    run = _Run(program, wanted, probes, effects)
    return run.body(program.body, [program.arguments[value] for value in program.body.inputs], probes)[1]


def probed_function(
    program: Program, probed: Sequence[Value], outputs: Sequence[Value], tapped: Sequence[Value]
) -> tuple[Callable[[list[Any]], tuple[list[Any], list[Any]]], list[Any]]:
    """A function from probes to `outputs` and taps, and zeros to call it with, first those of `probed`."""
    # JAX 0.10 cannot differentiate a function that stores a value without a tangent in a reference.
    steps = (step for step in program.body.walk() if any(value.is_mutable for value in step.written))
    stored = [x for step in steps for x in step.inputs if x.is_float and x.constant is None]
    every = list(dict.fromkeys([*probed, *stored]))

    def run(probes: list[Any]) -> tuple[list[Any], list[Any]]:
        taps = evaluate(program, [*outputs, *tapped], dict(zip(every, probes, strict=True)))
        return [taps[value] for value in outputs], [taps[value] for value in tapped]

    return run, zeros_for(every)


class _Run:
    def __init__(
        self, program: Program, wanted: Iterable[Value], probed: Iterable[Value], effects: bool
    ) -> None:
        self.program, self.effects = program, effects
        self.wanted, self.probed = _by_body(wanted), _by_body(probed)

    def body(self, body: Body, args: Sequence[Any], probes: Mapping[Value, Any]) -> tuple[list[Any], Values]:
        """Returns the body's outputs, and the wanted values in it."""
        run = partial(self._steps, body, probes)
        return (fusing_exchanges(run) if any(step.name in LOOKUPS for step in body.steps) else run)(args)

    def _steps(
        self, body: Body, probes: Mapping[Value, Any], args: Sequence[Any]
    ) -> tuple[list[Any], Values]:
        values: Values = {}
        nested: Values = {}

        def write(targets: Sequence[Value], results: Sequence[Any]) -> None:
            for value, result in zip(targets, results, strict=True):
                values[value] = _probed(result, probes[value], value) if value in probes else result

        def read(value: Value) -> Any:
            return values.get(value, value.constant)

        write(body.inputs, args)
        steps = self._needed(body)
        if not (self.effects or body.parent):
            outside = (x for step in steps for x in step.inputs if x.is_mutable and not x.producer)
            values |= {value: jax.new_ref(read(value)[...]) for value in dict.fromkeys(outside)}
        for step in steps:
            operands = [read(value) for value in step.inputs]
            with step.eqn.ctx.manager:
                if step.bodies:
                    results, taps = self._nested(step, operands, probes)
                    nested.update(taps)
                elif self._pools_on_a_mesh(step):
                    results = [pool_forward(*operands, **step.params)]
                else:
                    results = operands if self._casts_a_table(step) else _apply(step, operands)
            write(step.outputs, results)
        taps = {value: _tapped(read(value), value) for value in self.wanted[body] if value.body is body}
        outputs = [read(value) for value in body.outputs] if body.parent else []
        return outputs, collections.OrderedDict(nested | taps)  # JAX would sort the keys of a plain dict

    def _needed(self, body: Body) -> list[Step]:
        if self.effects:
            return body.steps
        visible = [*body.outputs, *(value for value in body.inputs if value.is_mutable)]
        needed = {*self.wanted[body], *(visible if body.parent else ())}
        steps = []
        for step in reversed(body.steps):
            if not needed.isdisjoint(step.written) or _within(step, self.wanted):
                needed.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def _pools_on_a_mesh(self, step: Step) -> bool:
        """Such a bag is opened, so that it can share an exchange. Only a dense gradient needs it whole."""
        is_bag = step.eqn.primitive is pool_p and bool(self.program.spread)
        return is_bag and not upstream(step.inputs[:1]) & self.program.differentiated

    def _casts_a_table(self, step: Step) -> bool:
        """Flax casts a whole table before it looks rows up. Casting the rows gives the same values."""
        if step.name != "convert_element_type":
            return False
        (table,), (cast,) = step.inputs, step.outputs
        if not (table.is_float and cast.is_float and _only_looked_up(cast)) or table.is_data:
            return False
        # A dense gradient would add up repeated rows in the narrower type.
        widens = table.aval.dtype.itemsize < cast.aval.dtype.itemsize
        return not (widens and upstream([table]) & self.program.differentiated)

    def _nested(self, step: Step, operands: list[Any], probes: Mapping[Value, Any]) -> tuple[Any, Values]:
        probed, tapped = _within(step, self.probed), _within(step, self.wanted)
        inner = [probes[value] for value in probed]

        def call(body: Body, args: Sequence[Any], inner: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results, taps = self.body(body, args, dict(zip(probed, inner, strict=True)))
            results = [_as_array(*pair) for pair in zip(results, body.outputs, strict=True)]
            return results, [taps[v] if v in taps else zeros(v, skip=len(body.loops)) for v in tapped]

        if step.name == "cond":
            branches = [lambda args, inner, body=body: call(body, args, inner) for body in step.bodies]
            results, taps = switch(step.params, operands[0], branches, operands[1:], inner)
        elif step.name == "remat":
            prevent_cse = step.params.get("prevent_cse", True)
            results, taps = jax.checkpoint(
                lambda args, inner: call(step.bodies[0], args, inner),
                policy=step.params["policy"],
                prevent_cse=prevent_cse if isinstance(prevent_cse, bool) else any(prevent_cse),
            )(operands, inner)
        else:
            start, stop = step.carried.start, step.carried.stop

            def iterate(carry: list[Any], sliced: Any) -> tuple[list[Any], Any]:
                results, taps = call(step.bodies[0], [*operands[:start], *carry, *sliced[0]], sliced[1])
                return results[: len(carry)], (results[len(carry) :], taps)

            options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
            first = [_as_array(operands[index], step.inputs[index]) for index in step.carried]
            carry, (stacked, taps) = jax.lax.scan(iterate, first, (operands[stop:], inner), **options)
            results = [*carry, *stacked]
        return results, dict(zip(tapped, taps, strict=True))


def switch(params: Any, index: Any, branches: list[Any], *operands: Any) -> Any:
    """A `cond` with these `params`, and other branches."""
    platforms = params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(index, branches, *operands)
    # A switch would lower every platform's branch on this one.
    chosen = {
        name: fn for names, fn in zip(platforms, branches, strict=True) for name in names or ["default"]
    }
    return jax.lax.platform_dependent(*operands, **chosen)


def _by_body(values: Iterable[Value]) -> dict[Body, list[Value]]:
    """For each body, the values that lie in it at any depth."""
    found = collections.defaultdict(list)
    for value in dict.fromkeys(values):
        body: Body | None = value.body
        while body:
            found[body].append(value)
            body = body.parent
    return found


def _within(step: Step, values: Mapping[Body, list[Value]]) -> list[Value]:
    return [value for body in step.bodies for value in values[body]]


def _as_array(result: Any, value: Value) -> Any:
    return (
        result if value.is_mutable or isinstance(result, jax.Array) else jnp.asarray(result, value.aval.dtype)
    )


def _only_looked_up(value: Value) -> bool:
    steps = value.consumers
    return value not in value.body.outputs and all(s.name in GATHERS and s.inputs[0] is value for s in steps)


def _apply(step: Step, operands: list[Any]) -> Sequence[Any]:
    primitive = step.eqn.primitive
    results: Any = _exchanged(step, *operands) if step.name == "gather" else None
    if results is None:
        results = primitive.bind(*operands, **primitive.get_bind_params(step.eqn.params))
    if step.name in GATHERS and results.dtype != step.outputs[0].aval.dtype:
        results = results.astype(step.outputs[0].aval.dtype)
    return results if primitive.multiple_results else [results]


def _exchanged(step: Step, table: jax.Array, indices: jax.Array) -> jax.Array | None:
    """A batch's rows on a mesh. For a sharded table, the compiler would send all ids to every device."""
    if step.inputs[0].origins != {"params"} or "batch" not in step.inputs[1].origins:
        return None

    def rows(table: jax.Array, indices: jax.Array) -> Any:
        return gathered_by(partial(take_rows, table), table, indices, step.params)

    if not (placement.Spread.of(table, indices) and takes_whole_rows(table.shape, step.params)):
        return None
    return placement.auto_sharded(rows, table, indices, specs=step.outputs[0].aval.sharding.spec)
