"""Running a function again with some arrays on the host, of which it only reads and writes rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._primitives import CALLS, CUSTOM, called, primitive_name
from kfac_jax_port._rows import gathered_by, takes_whole_rows, widen
from kfac_jax_port._tracing.evaluate import switch
from kfac_jax_port._tracing.pool import pool_p
from kfac_jax_port._tracing.program import carried_by
from kfac_jax_port._tracing.sparse_products import SPARSE_PRODUCTS, spelled_out

_SAME = ("copy", "device_put", "name", "stop_gradient", "convert_element_type", "reshape")


class Table(Protocol):
    """Its `ids` are flat, and its length stands for no row."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, ids: jax.Array) -> jax.Array: ...

    def write(self, ids: jax.Array, rows: jax.Array, add: bool) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    """A table's value at one point of the program. It is written in place, so only the newest can be read."""

    table: Table
    views: tuple[Any, ...] = ()  # the types that it was cast or reshaped to, row by row
    source: "Version | None" = None  # and what it is a view of


@dataclasses.dataclass(frozen=True, eq=False)
class Filled:
    """An array as long as a table, with one value throughout. It is made only if something reads it."""

    value: jax.Array
    shape: tuple[int, ...]

    def made(self) -> jax.Array:
        return jax.lax.broadcast(self.value, self.shape)


def run(
    fn: Callable[..., Any],
    tables: Sequence[Table],
    avals: Sequence[Any],
    should_stop: Callable[[], jax.Array],
) -> Any:
    """`fn(*tables)`, where a table among the results is itself, and a new array like one may be `Filled`.

    Each turn of a loop that carries a table asks `should_stop`. Once that is true, the results mean nothing.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    state = _Run({table: Version(table) for table in tables}, should_stop)
    results = with_default_promotion(state.body)(
        core.ClosedJaxpr(jaxpr, closed.consts), list(state.newest.values())
    )
    leaves = [x.table if isinstance(x, Version) else x for x in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _refuse(value: Version, what: str) -> NoReturn:
    raise ValueError(
        f"{value.table.name} is a NumPy array, so `offload` keeps it on the host and moves only the rows "
        f"that are looked up or updated. But {what}. Use `sparse_value_and_grad` and `lazy`, and see "
        "`describe` for why a gradient is dense. Any other array, or a table no longer than a batch's "
        "lookups in it, belongs on the device: pass it through `jnp.asarray`."
    )


def _arrays(values: Sequence[Any]) -> list[Any]:
    """Those that lie on the device."""
    return [x.made() if isinstance(x, Filled) else x for x in values if not isinstance(x, Version)]


def _like(values: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Undoes `_arrays`."""
    rest = iter(arrays)
    return [x if isinstance(x, Version) else next(rest) for x in values]


@dataclasses.dataclass
class _Run:
    newest: dict[Table, Version]
    should_stop: Callable[[], jax.Array]

    def body(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        """A whole function, a branch or a turn of a loop."""
        before, results = dict(self.newest), self._inlined(closed, args)
        returned = [self._checked(x) for x in results if isinstance(x, Version)]
        for table, value in self.newest.items():
            if value is not before[table] and value not in returned:
                _refuse(value, "its updated value is not returned")
        for value in (x for x in returned if x.views):
            _refuse(value, "all of it is returned in another type or shape")
        return results

    def _inlined(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *args), strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                values.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name, avals, lengths = (
            primitive_name(eqn),
            [x.aval for x in eqn.outvars],
            [x.shape[:1] for x in self.newest],
        )
        is_long = any(getattr(aval, "shape", ())[:1] in lengths for aval in avals)
        hosts = [x for x in operands if isinstance(x, Version)]
        if (name in CALLS and is_long) or (hosts and name in (*CALLS, *CUSTOM, "remat")):
            return self._inlined(called(eqn), operands)
        if hosts and name in SPARSE_PRODUCTS:
            rewritten = jax.make_jaxpr(functools.partial(spelled_out, eqn))(*(x.aval for x in eqn.invars))
            return self._inlined(rewritten, operands)
        if hosts and name in ("cond", "while", "scan"):
            return getattr(self, f"_{name}")(eqn, operands)
        if hosts:
            found = self._rows(eqn, hosts[0], *_arrays(operands[1:])) if hosts == operands[:1] else None
            return [
                _refuse(hosts[0], f"`{name}` needs more than whole rows by id") if found is None else found
            ]
        if name in _SAME and len(operands) == 1 and isinstance(operands[0], Filled) and is_long:
            return [Filled(operands[0].value.astype(avals[0].dtype), avals[0].shape)]
        if name == "broadcast_in_dim" and is_long and eqn.invars[0].aval.size == 1:
            return [Filled(jnp.reshape(_arrays(operands)[0], ()).astype(avals[0].dtype), avals[0].shape)]
        results = eqn.primitive.bind(*_arrays(operands), **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]

    def _rows(self, eqn: Any, value: Version, *others: Any) -> Any:
        """An operation on a table, or None if it is not one on rows."""
        name, params, before, after = primitive_name(eqn), eqn.params, eqn.invars[0].aval, eqn.outvars[0].aval
        take = functools.partial(self._take, value)
        if name in _SAME and after.shape[:1] == before.shape[:1] and params.get("dimensions") is None:
            is_same = (after.shape, after.dtype) == (before.shape, before.dtype)
            return value if is_same else Version(value.table, (*value.views, after), value.source or value)
        if name == "gather" and takes_whole_rows(before.shape, params):
            return gathered_by(take, before, others[0], params)
        if name == "dynamic_slice" and after.shape == (1, *before.shape[1:]):
            return take(widen(jnp.clip(others[0], 0, before.shape[0] - 1)[None], before.shape[0]))
        if name == "slice" and after.shape[1:] == before.shape[1:]:
            span = params["start_indices"][0], params["limit_indices"][0], (params["strides"] or [1])[0]
            return take(jnp.arange(*span, dtype=jnp.int32))
        if name == pool_p.name:
            ids, *rest = others
            return params["pooling"].combine(take(ids.ravel()).reshape(*ids.shape, -1), *rest)
        if name in ("scatter", "scatter-add") and not value.views and _writes_whole_rows(eqn):
            ids, rows = widen(others[0].ravel(), before.shape[0]), others[1].reshape(-1, *before.shape[1:])
            self._checked(value).table.write(ids, rows, add=name == "scatter-add")
            return self._renewed([value])[0]
        return None

    def _take(self, value: Version, ids: jax.Array) -> jax.Array:
        rows = self._checked(value).table.take(ids)
        for view in value.views:
            rows = rows.astype(view.dtype).reshape(len(ids), *view.shape[1:])
        return rows

    def _checked(self, value: Version) -> Version:
        if (value.source or value) is not self.newest[value.table]:
            raise ValueError(
                f"The old value of {value.table.name} is used after its update, but `offload` updates it in "
                "place. Move that use before the update, or use the new value."
            )
        return value

    def _renewed(self, values: Sequence[Any]) -> list[Any]:
        """After the tables among them were written, or may have been."""
        self.newest |= {x.table: Version(x.table) for x in values if isinstance(x, Version)}
        return [self.newest[x.table] if isinstance(x, Version) else x for x in values]

    def _apart(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        """A branch, or a turn of a loop, which may not run."""
        return _Run(dict(self.newest), self.should_stop).body(closed, args)

    def _cond(self, eqn: Any, operands: list[Any]) -> list[Any]:
        found = []

        def branch(closed: Any) -> list[Any]:
            found.append(self._apart(closed, operands[1:]))
            _check_alike(found[0], found[-1], "a conditional")
            return _arrays(found[-1])

        arrays = switch(
            eqn.params, operands[0], [functools.partial(branch, x) for x in eqn.params["branches"]]
        )
        return self._renewed(_like(found[0], arrays))

    def _turn(self, closed: Any, fixed: list[Any], first: list[Any], carry: Any, sliced: Any = ()) -> Any:
        results = self._apart(closed, [*fixed, *_like(first, carry), *sliced])
        _check_alike([*first, *[None] * (len(results) - len(first))], results, "a loop")
        for value in (x for x in fixed if isinstance(x, Version)):
            if any(isinstance(x, Version) and x.table == value.table and x not in first for x in results):
                _refuse(value, "a loop both updates it and reads its old value")
        return _arrays(results[: len(first)]), _arrays(results[len(first) :])

    def _loop(self, condition: Callable[[Any], Any], turn: Callable[[Any], Any], start: Any) -> Any:
        """`while_loop`, which also ends after a turn if `should_stop` says so."""
        return jax.lax.while_loop(
            lambda state: condition(state[0]) & ~state[1],
            lambda state: (turn(state[0]), self.should_stop()),
            (start, jnp.asarray(False)),
        )[0]

    def _while(self, eqn: Any, operands: list[Any]) -> list[Any]:
        params = eqn.params
        start, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        first = operands[stop:]
        arrays = (self._loop if _has_table(first) else jax.lax.while_loop)(
            lambda carry: self._apart(params["cond_jaxpr"], [*operands[:start], *_like(first, carry)])[0],
            lambda carry: self._turn(params["body_jaxpr"], operands[start:stop], first, carry)[0],
            _arrays(first),
        )
        return self._renewed(_like(first, arrays))

    def _scan(self, eqn: Any, operands: list[Any]) -> list[Any]:
        carried = carried_by(eqn)
        fixed, first, sliced = (
            operands[: carried.start],
            operands[carried.start : carried.stop],
            operands[carried.stop :],
        )
        for value in (x for x in sliced if isinstance(x, Version)):
            _refuse(value, "a `scan` goes through all of it")
        turn = functools.partial(self._turn, eqn.params["jaxpr"], fixed, first)
        if _has_table(first) and eqn.params["length"]:
            arrays, stacked = self._scan_as_loop(eqn, turn, _arrays(first), _arrays(sliced))
        else:
            options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
            arrays, stacked = jax.lax.scan(turn, _arrays(first), _arrays(sliced), **options)
        return [*self._renewed(_like(first, arrays)), *stacked]

    def _scan_as_loop(self, eqn: Any, turn: Callable[..., Any], first: list[Any], sliced: list[Any]) -> Any:
        """The last carry and the stacked results of a `scan`, from a loop that can end early."""
        length = eqn.params["length"]

        def counted_turn(state: Any) -> Any:
            count, carry, stacked = state
            index = length - 1 - count if eqn.params["reverse"] else count
            carry, results = turn(carry, [jax.lax.dynamic_index_in_dim(x, index, 0, False) for x in sliced])
            pairs = zip(stacked, results, strict=True)
            return count + 1, carry, [jax.lax.dynamic_update_index_in_dim(*pair, index, 0) for pair in pairs]

        stacked = [jnp.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[len(carried_by(eqn)) :]]
        return self._loop(lambda state: state[0] < length, counted_turn, (0, first, stacked))[1:]


def _has_table(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Version) for x in values)


def _check_alike(expected: Sequence[Any], found: Sequence[Any], what: str) -> None:
    for pair in zip(expected, found, strict=True):
        tables = [x.table if isinstance(x, Version) else None for x in pair]
        if tables[0] != tables[1]:
            _refuse(
                next(x for x in pair if isinstance(x, Version)), f"{what} puts another array in its place"
            )


def _writes_whole_rows(eqn: Any) -> bool:
    numbers, (table, ids, rows) = eqn.params["dimension_numbers"], (x.aval.shape for x in eqn.invars)
    window = tuple(range(len(ids) - 1, len(rows)))
    is_plain = numbers == jax.lax.ScatterDimensionNumbers(window, (0,), (0,))
    return (
        is_plain and rows == (*ids[:-1], *table[1:]) and eqn.params["mode"] != jax.lax.GatherScatterMode.CLIP
    )
