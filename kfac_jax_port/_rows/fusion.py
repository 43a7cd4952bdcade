"""Joining the exchanges of tables on a mesh, so that their number need not grow with that of the tables.

Code that reads and writes rows is written for one table at a time. Here it is traced, and run again in
stages: an operation's stage is the largest number of exchanges on a path to it. The exchanges of one stage
cannot depend on each other, so those of tables with one width, dtype and sharding become one.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.extend.core

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows.partitioned import rows_p
from kfac_jax_port._trees import PyTree, Split

Function = TypeVar("Function", bound=Callable[..., Any])


def fusing_exchanges(fn: Function) -> Function:
    """Wraps a function of pytrees, so that under `jit` on a mesh its tables share their exchanges.

    That does not reach into a loop or a conditional, whose body must be wrapped by itself.
    """

    @functools.wraps(fn)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not placement.Spread.of(args, kwargs) or placement.is_eager():
            return fn(*args, **kwargs)
        traced, shapes = jax.make_jaxpr(
            lambda: Split.of(fn(*args, **kwargs), lambda leaf: isinstance(leaf, jax.Array)), return_shape=True
        )()
        schedule = _Schedule()
        results = schedule.add(traced, [])
        schedule.run()
        return shapes.join([result.array for result in results])

    return cast(Function, wrapped)


def map_fused(fn: Callable[..., PyTree], arguments: Mapping[Any, Sequence[PyTree]]) -> dict[Any, PyTree]:
    """Returns `fn(*own)` for each entry of `arguments`, under the same keys. The calls share exchanges."""
    results = fusing_exchanges(lambda each: [fn(*own) for own in each])(list(arguments.values()))
    return dict(zip(arguments, results, strict=True))


@dataclasses.dataclass
class _Value:
    array: Any = None  # once it is computed
    stage: int = 0  # the first that can read it
    spec: jax.sharding.PartitionSpec | None = None  # its sharding, if a type showed that before it was cast


class _Operation(NamedTuple):
    eqn: Any
    inputs: list[_Value]
    outputs: list[_Value]


class _Schedule:
    """The operations of a traced function, by stage."""

    def __init__(self) -> None:
        self.stages = collections.defaultdict[int, list[_Operation]](list)
        self.last_effect = 0  # the stage of the latest operation with a side effect; those keep their order

    def add(self, traced: Any, arguments: Sequence[_Value]) -> list[_Value]:
        """Adds a closed jaxpr's operations, opening the calls that exchange rows, and returns its results."""
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.constvars, map(_Value, traced.consts), strict=True))
        values |= zip(jaxpr.invars, arguments, strict=True)

        def read(var: Any) -> _Value:
            return _Value(var.val) if isinstance(var, jax.extend.core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            inputs = [*map(read, eqn.invars)]
            if _calls_exchange(eqn):
                outputs = self.add(eqn.params["jaxpr"], inputs)
            else:
                stage = max((value.stage for value in inputs), default=0)
                if eqn.effects:
                    stage = self.last_effect = max(stage, self.last_effect)
                outputs = [_Value(stage=stage + (eqn.primitive is rows_p)) for _ in eqn.outvars]
                self.stages[stage].append(_Operation(eqn, inputs, outputs))
            values |= zip(eqn.outvars, outputs, strict=True)
        return [*map(read, jaxpr.outvars)]

    def run(self) -> None:
        """Gives every value its array."""
        for _, operations in sorted(self.stages.items()):
            exchanges = collections.defaultdict[Any, list[Any]](list)
            for eqn, inputs, outputs in operations:
                if eqn.primitive is not rows_p:
                    _run(eqn, inputs, outputs)
                    continue
                access = eqn.params["access"]
                for table, *others in zip(*access.grouped(inputs), outputs, strict=True):
                    key = access if access.spec is not None else dataclasses.replace(access, spec=table.spec)
                    exchanges[key, table.array.shape[1:], table.array.dtype].append((table, *others))
            for (access, *_), by_table in exchanges.items():
                *operands, results = zip(*by_table, strict=True)
                with jax.sharding.use_abstract_mesh(access.spread.mesh):
                    arrays = access(*([value.array for value in own] for own in operands))
                for result, array in zip(results, arrays, strict=True):
                    result.array, result.spec = array, None if access.how == "take" else access.spec


def _calls_exchange(eqn: Any) -> bool:
    inner = eqn.params["jaxpr"].eqns if eqn.primitive.name == "jit" else ()
    return any(own.primitive is rows_p or _calls_exchange(own) for own in inner)


def _run(eqn: Any, inputs: list[_Value], outputs: list[_Value]) -> None:
    with eqn.ctx.manager:
        found = eqn.primitive.bind(*(x.array for x in inputs), **eqn.primitive.get_bind_params(eqn.params))
    for value, array in zip(outputs, found if eqn.primitive.multiple_results else [found], strict=True):
        value.array = array
    if eqn.primitive.name == "reshard":  # as into `auto_sharded`, where a type no longer shows the sharding
        outputs[0].spec = placement.known_spec(inputs[0].array)
