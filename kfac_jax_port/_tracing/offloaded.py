"""Runs a training step whose tables stay on the host, so that only the rows which it uses are moved.

A *table* here is any NumPy array that `offload` was given. `_offload` calls `run`, which traces the step as
if the tables were ordinary arrays, and then interprets the jaxpr with a `_Version` in place of each table:

- A lookup, a slice of whole rows or an `embedding_bag` becomes `Table.take`, and a scatter of whole rows
  becomes `Table.write`.
- A cast, a copy or a reshape within the rows is put off, and applied to the rows that are taken later.
- A call that takes a table is inlined. A cond or a loop is rebuilt around its interpreted body.
- Any other operation on a table is an error.

An equation that takes no table is bound as it is, unless its result is as long as a table. Then a call is
inlined, and a constant array becomes a `Filled`.

`take` and `write` each bind a `Transfer`. A callback costs more than a small batch's rows, so a second pass
over each body gives one callback to all transfers that can run together. No array links a write to a later
read: the transfers of a table keep the order of the jaxpr, and the callbacks are ordered.

This reads the jaxpr and not a `Program`, because it must enter while loops and custom derivatives.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from kfac_jax_port import _primitives as primitives
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._primitives import Kind, called, primitive_name
from kfac_jax_port._rows import gather_with, takes_whole_rows, widen
from kfac_jax_port._trees import PyTree

# These leave each row where it is, provided that the first axis keeps its length.
_ROW_BY_ROW = ("copy", "device_put", "name", "stop_gradient", "convert_element_type", "reshape")


class Table(Protocol):
    """An array on the host. Its methods take a vector of int32 ids, in which the table's length means no row.

    `widen` brings ids into that form. Both methods reach the host by a `Transfer`.
    """

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, ids: jax.Array) -> jax.Array:
        """Returns the rows that have these ids."""

    def write(self, ids: jax.Array, rows: jax.Array, add: bool) -> None:
        """Replaces the rows that have these ids, or adds to them."""


class Transfer(NamedTuple):
    """One read or write of a table's rows.

    Attributes:
        position: The table's number, which is the host's to interpret.
        on_host: What the host runs, to get the results from the operands, which are vectors.
        operand_count: The number of those operands.
        results: The shapes and dtypes of those results.
    """

    position: int
    on_host: Callable[..., Sequence[Any]]
    operand_count: int
    results: tuple[jax.ShapeDtypeStruct, ...]

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        """Adds the transfer to the step that `run` is tracing, and returns its results."""
        return _transfer_p.bind(*operands, transfers=(self,))


# Runs its `transfers` in order. It is never compiled, as `_with_callbacks` replaces it.
_transfer_p = core.Primitive("transfer")
_transfer_p.multiple_results = True
_transfer_p.def_abstract_eval(
    lambda *_, transfers: [jax.core.ShapedArray(x.shape, x.dtype) for one in transfers for x in one.results]
)


class Host(Protocol):
    """The keeper of the tables, as a traced step sees it."""

    def call_back(self, transfers: Sequence[Transfer], operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs the transfers in order, in one ordered callback. Their operands and results lie end to end."""

    def is_interrupted(self) -> jax.Array:
        """Returns a traced boolean that tells whether the user has interrupted the step, as by Ctrl-C."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Version:
    """A table's value at one point of the program. Writes are in place, so only the newest version exists."""

    table: Table
    # The types that the table was cast or reshaped to. Each is applied to the rows when they are taken.
    conversions: tuple[jax.core.ShapedArray, ...] = ()
    source: "_Version | None" = None  # the version before those conversions


@dataclasses.dataclass(frozen=True, eq=False)
class Filled:
    """An array as long as a table, with one value throughout. It is made only if something reads it."""

    value: jax.Array  # a scalar
    shape: tuple[int, ...]

    def made(self) -> jax.Array:
        """Returns the array, on the device."""
        return jax.lax.broadcast(self.value, self.shape)


_Operand = jax.Array | _Version | Filled


def run(
    fn: Callable[..., PyTree],
    tables: Sequence[Table],
    avals: Sequence[jax.ShapeDtypeStruct],
    host: Host,
) -> PyTree:
    """Returns `fn(*tables)`, in which an updated table is the `Table` itself.

    A new array as long as a table may be returned as a `Filled`.

    Args:
        fn: The training step, as a function of ordinary arrays.
        tables: The host's arrays, one for each argument of `fn`.
        avals: The shape and dtype of each table.
        host: Their keeper. A loop that carries a table asks it after each iteration whether the step was
            interrupted. If so, the loop ends and the results mean nothing.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    versions = [_Version(table) for table in tables]
    interpreter = _Interpreter({version.table: version for version in versions}, host)
    results = with_default_promotion(interpreter.run_body)(core.ClosedJaxpr(jaxpr, closed.consts), versions)
    leaves = [result.table if isinstance(result, _Version) else result for result in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _refuse(version: _Version, reason: str) -> NoReturn:
    raise ValueError(
        f"{version.table.name} is a NumPy array, so `offload` keeps it on the host and moves only the rows "
        f"that are looked up or updated. But {reason}. Use `sparse_value_and_grad` and `lazy`, and see "
        "`describe` for why a gradient is dense. Any other array, or a table no longer than a batch's "
        "lookups in it, belongs on the device: pass it through `jnp.asarray`."
    )


def _versions(operands: Sequence[_Operand | None]) -> list[_Version]:
    """Returns the operands that are tables."""
    return [operand for operand in operands if isinstance(operand, _Version)]


def _arrays(operands: Sequence[_Operand]) -> list[jax.Array]:
    """Returns the operands that are no tables, as arrays on the device."""
    return [
        operand.made() if isinstance(operand, Filled) else operand
        for operand in operands
        if not isinstance(operand, _Version)
    ]


def _with_arrays(operands: Sequence[_Operand], arrays: Sequence[jax.Array]) -> list[_Operand]:
    """Returns `operands` with new `arrays` in place of all that are no tables."""
    remaining = iter(arrays)
    return [operand if isinstance(operand, _Version) else next(remaining) for operand in operands]


@dataclasses.dataclass
class _Interpreter:
    """Applies the equations of one function, branch or loop iteration."""

    newest: dict[Table, _Version]  # the only version of each table that may be read or written
    host: Host

    def run_body(self, jaxpr: core.ClosedJaxpr, args: Sequence[_Operand]) -> list[_Operand]:
        """Runs the jaxpr, and checks that it returns each table that it has written."""
        at_start = dict(self.newest)
        traced: list[_Operand] = []

        def arrays_of_results() -> list[jax.Array]:
            traced.extend(self._inline(jaxpr, args))
            return [x.value if isinstance(x, Filled) else x for x in traced if not isinstance(x, _Version)]

        arrays = _with_callbacks(arrays_of_results, self.host)
        results = [
            Filled(cast(jax.Array, new), old.shape) if isinstance(old, Filled) else new
            for old, new in zip(traced, _with_arrays(traced, arrays), strict=True)
        ]
        returned = [self._checked(version) for version in _versions(results)]
        for table, version in self.newest.items():
            if version is not at_start[table] and version not in returned:
                _refuse(version, "its updated value is not returned")
        for version in returned:
            if version.conversions:
                _refuse(version, "all of it is returned in another type or shape")
        return results

    def _inline(self, jaxpr: core.ClosedJaxpr, args: Sequence[_Operand]) -> list[_Operand]:
        def apply(eqn: core.JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
            with eqn.ctx.manager:
                return (
                    self._apply(eqn, operands)
                    if _versions(operands)
                    else self._apply_to_arrays(eqn, operands)
                )

        return primitives.interpret(jaxpr, args, apply)

    def _apply_to_arrays(self, eqn: core.JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
        """Applies an equation that takes no table. A constant as long as a table becomes a `Filled`."""
        name, avals = primitive_name(eqn), _types(eqn.outvars)
        lengths = [table.shape[:1] for table in self.newest]
        if any(getattr(aval, "shape", ())[:1] in lengths for aval in avals):
            if primitives.rule_of(name).kind is Kind.CALL:
                return self._inline(called(eqn), operands)
            if name in _ROW_BY_ROW and len(operands) == 1 and isinstance(operands[0], Filled):
                return [Filled(operands[0].value.astype(avals[0].dtype), avals[0].shape)]
            if name == "broadcast_in_dim" and _types(eqn.invars)[0].size == 1:
                return [Filled(jnp.reshape(_arrays(operands)[0], ()).astype(avals[0].dtype), avals[0].shape)]
        return primitives.bind(eqn, _arrays(operands))

    def _apply(self, eqn: core.JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
        """Applies an equation that takes a table."""
        name = primitive_name(eqn)
        kind = primitives.rule_of(name).kind
        if kind in (Kind.CALL, Kind.CUSTOM_DERIVATIVE) or name == "remat":
            return self._inline(called(eqn), operands)
        if kind is Kind.SPARSE_PRODUCT:
            return self._inline(primitives.spelled_out(eqn, _types(eqn.invars)), operands)
        if control_flow := {"cond": self._cond, "while": self._while, "scan": self._scan}.get(name):
            return control_flow(eqn, operands)
        version, *other_versions = _versions(operands)
        is_first = version is operands[0] and not other_versions
        result = self._apply_to_rows(eqn, version, _arrays(operands)) if is_first else None
        if result is None:
            _refuse(version, f"`{name}` needs more than whole rows by id")
        return [result]

    def _apply_to_rows(
        self, eqn: core.JaxprEqn, version: _Version, others: list[jax.Array]
    ) -> _Operand | None:
        """Applies an equation to a table, or returns None if the equation needs more than whole rows.

        The table is its first operand, and `others` are the rest.
        """
        name, params = primitive_name(eqn), eqn.params
        table, result = _types(eqn.invars)[0], _types(eqn.outvars)[0]
        take = functools.partial(self._take, version)
        if name in _ROW_BY_ROW and result.shape[:1] == table.shape[:1] and params.get("dimensions") is None:
            if (result.shape, result.dtype) == (table.shape, table.dtype):
                return version
            return _Version(version.table, (*version.conversions, result), version.source or version)
        if name == "gather" and takes_whole_rows(table.shape, params):
            return gather_with(take, table, others[0], params)
        if name == "dynamic_slice" and result.shape == (1, *table.shape[1:]):
            return take(widen(jnp.clip(others[0], 0, table.shape[0] - 1)[None], table.shape[0]))
        if name == "slice" and result.shape[1:] == table.shape[1:]:
            span = params["start_indices"][0], params["limit_indices"][0], (params["strides"] or [1])[0]
            return take(jnp.arange(*span, dtype=jnp.int32))
        if primitives.rule_of(name).kind is Kind.POOL:
            ids, *rest = others
            return params["pooling"].combine(take(ids.ravel()).reshape(*ids.shape, -1), *rest)
        if name in ("scatter", "scatter-add") and not version.conversions and _writes_whole_rows(eqn):
            ids, rows = widen(others[0].ravel(), table.shape[0]), others[1].reshape(-1, *table.shape[1:])
            self._checked(version).table.write(ids, rows, add=name == "scatter-add")
            return self._renewed([version])[0]
        return None

    def _take(self, version: _Version, ids: jax.Array) -> jax.Array:
        rows = self._checked(version).table.take(ids)
        for aval in version.conversions:
            rows = rows.astype(aval.dtype).reshape(len(ids), *aval.shape[1:])
        return rows

    def _checked(self, version: _Version) -> _Version:
        """Returns `version`, or raises an error if its table has been written since."""
        if (version.source or version) is not self.newest[version.table]:
            raise ValueError(
                f"The old value of {version.table.name} is used after its update, but `offload` updates it "
                "in place. Move that use before the update, or use the new value."
            )
        return version

    def _renewed(self, results: Sequence[_Operand]) -> list[_Operand]:
        """Returns `results` with a new version of each table among them. The older ones become unreadable.

        A table that a cond or a loop returns counts as written, even if no write lies inside.
        """
        self.newest |= {version.table: _Version(version.table) for version in _versions(results)}
        return [self.newest[result.table] if isinstance(result, _Version) else result for result in results]

    def _run_nested(self, jaxpr: core.ClosedJaxpr, args: Sequence[_Operand]) -> list[_Operand]:
        """Runs a branch, or a loop's body or condition, and leaves `self.newest` as it was.

        The code may not run at all, and every branch must start from the same versions. So its writes are
        recorded in a copy of `newest`, and the caller then calls `_renewed` on the tables that come out.
        """
        return _Interpreter(dict(self.newest), self.host).run_body(jaxpr, args)

    def _cond(self, eqn: core.JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        by_branch = []

        def branch(jaxpr: core.ClosedJaxpr) -> list[jax.Array]:
            by_branch.append(self._run_nested(jaxpr, operands[1:]))
            _check_same_tables(by_branch[0], by_branch[-1], "a conditional")
            return _arrays(by_branch[-1])

        branches = [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]]
        arrays = primitives.switch(eqn.params, _arrays(operands[:1])[0], branches)
        return self._renewed(_with_arrays(by_branch[0], arrays))

    def _iterate(
        self,
        body: core.ClosedJaxpr,
        constants: list[_Operand],
        first_carry: list[_Operand],
        carry: list[jax.Array],
        slices: Sequence[jax.Array] = (),
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Runs one iteration of a loop, and returns the next carry and a scan's other results.

        JAX carries only the arrays. The tables are taken from their places in `first_carry`.
        """
        results = self._run_nested(body, [*constants, *_with_arrays(first_carry, carry), *slices])
        count = len(first_carry)
        _check_same_tables([*first_carry, *[None] * (len(results) - count)], results, "a loop")
        carried = _versions(first_carry)
        written = [version.table for version in _versions(results) if version not in carried]
        for version in _versions(constants):
            if version.table in written:
                _refuse(version, "a loop both updates it and reads its old value")
        return _arrays(results[:count]), _arrays(results[count:])

    def _stoppable_loop(
        self, condition: Callable[[PyTree], jax.Array], body: Callable[[PyTree], PyTree], start: PyTree
    ) -> PyTree:
        """Runs a `while_loop` that also ends after an iteration if the step was interrupted."""
        carry, _ = jax.lax.while_loop(
            lambda state: condition(state[0]) & ~state[1],
            lambda state: (body(state[0]), self.host.is_interrupted()),
            (start, jnp.asarray(False)),
        )
        return carry

    def _while(self, eqn: core.JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        params = eqn.params
        start, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        first_carry = operands[stop:]

        def condition(carry: list[jax.Array]) -> jax.Array:
            args = [*operands[:start], *_with_arrays(first_carry, carry)]
            return _arrays(self._run_nested(params["cond_jaxpr"], args))[0]

        def body(carry: list[jax.Array]) -> list[jax.Array]:
            return self._iterate(params["body_jaxpr"], operands[start:stop], first_carry, carry)[0]

        loop = self._stoppable_loop if _versions(first_carry) else jax.lax.while_loop
        return self._renewed(_with_arrays(first_carry, loop(condition, body, _arrays(first_carry))))

    def _scan(self, eqn: core.JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        carries = primitives.scan_carries(eqn)
        first_carry, xs = operands[carries.start : carries.stop], operands[carries.stop :]
        for version in _versions(xs):
            _refuse(version, "a `scan` goes through all of it")
        body = functools.partial(self._iterate, eqn.params["jaxpr"], operands[: carries.start], first_carry)
        if _versions(first_carry) and eqn.params["length"]:
            carry, ys = self._stoppable_scan(eqn, body, _arrays(first_carry), _arrays(xs))
        else:
            options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
            carry, ys = jax.lax.scan(body, _arrays(first_carry), _arrays(xs), **options)
        return [*self._renewed(_with_arrays(first_carry, carry)), *ys]

    def _stoppable_scan(
        self, eqn: core.JaxprEqn, body: Callable[..., PyTree], carry: list[jax.Array], xs: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the last carry and the stacked results of a `scan`, from a loop that can end early."""
        length = eqn.params["length"]

        def counted_body(state: PyTree) -> PyTree:
            count, carry, ys = state
            index = length - 1 - count if eqn.params["reverse"] else count
            carry, results = body(carry, [jax.lax.dynamic_index_in_dim(x, index, 0, False) for x in xs])
            pairs = zip(ys, results, strict=True)
            return count + 1, carry, [jax.lax.dynamic_update_index_in_dim(*pair, index, 0) for pair in pairs]

        ys = [jnp.zeros(x.shape, x.dtype) for x in _types(eqn.outvars[len(primitives.scan_carries(eqn)) :])]
        _, carry, ys = self._stoppable_loop(lambda state: state[0] < length, counted_body, (0, carry, ys))
        return carry, ys


def _with_callbacks(fn: Callable[[], list[jax.Array]], host: Host) -> list[jax.Array]:
    """Returns `fn()`, with few callbacks in place of its transfers. It enters no loop or branch."""

    def apply(eqn: core.JaxprEqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
        if eqn.primitive is _transfer_p:
            return host.call_back(eqn.params["transfers"], operands)
        with eqn.ctx.manager:
            return primitives.bind(eqn, operands)

    return primitives.interpret(_with_joined_transfers(jax.make_jaxpr(fn)()), [], apply)


def _with_joined_transfers(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Reorders a jaxpr in rounds, each of which ends with one equation for all transfers that are ready.

    The transfers of one table keep their order, and none passes an operation with a side effect, such as a
    loop with callbacks in it.
    """
    plain, ready = (collections.defaultdict[int, list[core.JaxprEqn]](list) for _ in range(2))
    round_by_table = collections.defaultdict[int, int](int)  # of each table's latest transfer
    last_effect = 0

    def place(eqn: core.JaxprEqn, operand_rounds: list[int]) -> list[int]:
        """Puts an equation into the first round that it can join, and returns when its results are known."""
        nonlocal last_effect
        first = max(operand_rounds, default=0)
        if eqn.primitive is _transfer_p:
            position = eqn.params["transfers"][0].position
            first = round_by_table[position] = max(first, last_effect, round_by_table[position])
            ready[first].append(eqn)
            return [first + 1] * len(eqn.outvars)
        if eqn.effects:
            first = last_effect = max(first, last_effect, max(ready, default=-1) + 1)
        plain[first].append(eqn)
        return [first] * len(eqn.outvars)

    primitives.interpret(traced, [], place, lambda *_: 0)
    eqns = []
    for index in sorted({*plain, *ready}):
        eqns += plain[index]
        if group := ready[index]:
            invars = [var for eqn in group for var in eqn.invars]
            outvars = [var for eqn in group for var in eqn.outvars]
            transfers = [eqn.params["transfers"][0] for eqn in group]
            eqns.append(group[0].replace(invars=invars, outvars=outvars, params={"transfers": transfers}))
    return core.ClosedJaxpr(traced.jaxpr.replace(eqns=eqns), traced.consts)


def _types(variables: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [variable.aval for variable in variables]


def _check_same_tables(expected: Sequence[_Operand | None], actual: Sequence[_Operand], what: str) -> None:
    """Raises an error unless both lists have the same tables in the same places."""
    for pair in zip(expected, actual, strict=True):
        first, second = (x.table if isinstance(x, _Version) else None for x in pair)
        if first != second:
            _refuse(_versions(pair)[0], f"{what} puts another array in its place")


def _writes_whole_rows(scatter: core.JaxprEqn) -> bool:
    """Returns whether a scatter writes one whole row for each id, and drops an id that is out of range."""
    table, ids, rows = (aval.shape for aval in _types(scatter.invars))
    by_rows = jax.lax.ScatterDimensionNumbers(tuple(range(len(ids) - 1, len(rows))), (0,), (0,))
    clips = scatter.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return scatter.params["dimension_numbers"] == by_rows and rows == (*ids[:-1], *table[1:]) and not clips
