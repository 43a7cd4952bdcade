"""`offload`: a jitted function whose NumPy arguments stay on the host."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import check_table_length
from kfac_jax_port._offload.interrupts import Interrupts
from kfac_jax_port._offload.journal import Journal, RefJournal
from kfac_jax_port._offload.overlap import overlaps
from kfac_jax_port._offload.table import Host, Table
from kfac_jax_port._tracing import offloaded
from kfac_jax_port._trees import PyTree, parts_and_leaves


class Offloaded(Protocol):
    """What `offload` returns. Like a jitted function it has `lower`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered: ...


def offload(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, **jit_options: Any) -> Offloaded:
    """Like `jax.jit`, but the NumPy arrays in some arguments stay on the host, and only their rows move.

    `fun` may look up rows of such a table, add to them and set them, which is all that a step with
    `sparse_value_and_grad` does. Any use of a whole table is an error at trace time. The results are those
    of `jax.jit`. A table is updated in place, and the same NumPy array is returned.

    A call changes all or nothing. If it raises, for Ctrl-C or any error, every table has its old bits and
    the other arguments are still valid, so the same call can be made again. For that it keeps the old value
    of each row that it changes, beside the table. A `scan` over steps stops after the step that is running.

    `offload(tx.init)(params)` makes each table's state a NumPy array too. If the table is a `numpy.memmap`,
    those are temporary files in its folder, so neither need fit in memory.

    The step runs on one device, which waits for the host at each read and write, and a call returns when it
    is done. Call it outside `jit`, `grad` and `vmap`, and put any `scan` over steps inside it. A table must
    be longer than a batch's lookups in it. JAX's persistent cache does not keep such a step.

    Orbax and Flax copy each array of a checkpoint in memory. For a larger one use `joblib.dump(run, path)`,
    and then `migrate(joblib.load(path, mmap_mode="r"), like)`, which fills the files of `like` in place. A
    table's own file is no checkpoint: it lacks the state, and may be cut off in the middle of a step.

    Args:
        fun: A step, an `init`, or a model's forward pass.
        argnums: The positions of the arguments whose NumPy arrays stay on the host.
        **jit_options: For `jax.jit`. Donation has no effect: it would delete the arguments of a call that
            fails. So each step copies the arrays on the device, and every long table belongs on the host.

    Examples:
        >>> import numpy as np
        >>> add_one = offload(lambda table, ids: table + RowSparse(ids, jnp.ones((2, 1)), len(table)))
        >>> table = np.zeros((3, 1), "float32")
        >>> add_one(table, jnp.array([2, 2])) is table, table.tolist()
        (True, [[0.0], [0.0], [2.0]])
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    host, lock = Host(), threading.Lock()
    # After a call that failed, the caller needs its old arguments.
    options = {name: value for name, value in jit_options.items() if not name.startswith("donate_arg")}
    jitted = jax.jit(functools.wraps(fun, updated=())(functools.partial(_traced, fun, host)), **options)

    # Python looks for interrupts after it has called an object, but not after it has called a plain function
    # by name (before 3.12, without `*`). So none falls between this `return` and the caller's assignment.
    @functools.wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not placement.is_eager():
            raise ValueError(
                "`offload` takes the place of `jax.jit`, and cannot run inside it. Put it outermost."
            )
        args, arrays = _without_arrays(host, args, positions)
        journals: list[Journal | RefJournal] = [Journal(array) for array in arrays]
        try:
            with lock:
                results = _run(host, journals, jitted, (args, kwargs))
            return jax.tree.map(functools.partial(_on_host, arrays), results, is_leaf=_is_ours)
        except BaseException:
            with Interrupts().held():  # for what failed after the program had run
                _undo(journals)
            raise

    def lower(*args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return jitted.lower(*_without_arrays(host, args, positions)[0], **kwargs)

    call.lower = lower  # type: ignore[attr-defined]
    return cast(Offloaded, call)


def _run(
    host: Host, journals: list[Journal | RefJournal], jitted: Callable[..., PyTree], arguments: PyTree
) -> PyTree:
    """Runs the program to its end. If that fails or is interrupted, its writes are undone.

    `journals` holds those of the tables, and gains one for each `jax.Ref` among the arguments.
    """
    host.interrupts = Interrupts()
    with host.interrupts.held():  # also while a reference is read or written, or JAX may leave it deleted
        try:
            host.journals = [journal for journal in journals if isinstance(journal, Journal)]
            refs = {id(x): RefJournal(x) for x in jax.tree.leaves(arguments) if isinstance(x, jax.Ref)}
            journals += refs.values()
            if refs:
                arguments = jax.tree.map(lambda x: refs[id(x)].draft if id(x) in refs else x, arguments)
            results = jax.block_until_ready(jitted(*arguments[0], **arguments[1]))
            jax.effects_barrier()
            host.interrupts.check()
            for ref in refs.values():
                ref.commit()
        except BaseException:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.effects_barrier()  # a device may still be writing
            _undo(journals)
            host.interrupts.check()  # which may be the cause
            raise
        finally:
            host.journals = []
    return results


def _undo(journals: Sequence[Journal | RefJournal]) -> None:
    for journal in journals:
        journal.undo()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _New:
    """A result that is to be made on the host."""

    fill: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    table: Table


def _is_ours(node: Any) -> bool:
    return isinstance(node, Table | _New)


def _on_host(arrays: Sequence[np.ndarray], leaf: Any) -> Any:
    if isinstance(leaf, _New):
        return placement.beside(arrays[leaf.table.place], leaf.shape, leaf.fill.dtype, np.asarray(leaf.fill))
    return arrays[leaf.place] if isinstance(leaf, Table) else leaf


def _without_arrays(
    host: Host, args: tuple[Any, ...], positions: Sequence[int]
) -> tuple[tuple[Any, ...], list[np.ndarray]]:
    """The arguments with a `Table` for each NumPy array at these positions; and those arrays."""
    for position in positions:
        if not -len(args) <= position < len(args):
            raise ValueError(f"`argnums` has {position}, and the call {len(args)} positional arguments.")
    leaves = {position % len(args): parts_and_leaves(args[position]) for position in positions}
    found = [(path, leaf) for own in leaves.values() for path, leaf in own if _stays_on_host(leaf)]
    arrays = [array for _, array in found]
    shared = {place: found[other][0] for place, other in overlaps(arrays).items()}
    tables = (
        Table(
            host, i, path, x.shape, jax.dtypes.canonicalize_dtype(x.dtype), x.flags.writeable, shared.get(i)
        )
        for i, (path, x) in enumerate(found)
    )
    result = list(args)
    for position, own in leaves.items():
        replaced = [next(tables) if _stays_on_host(leaf) else leaf for _, leaf in own]
        result[position] = jax.tree.unflatten(jax.tree.structure(args[position]), replaced)
    return tuple(result), arrays


def _stays_on_host(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


def _traced(fun: Callable[..., Any], host: Host, /, *args: Any, **kwargs: Any) -> PyTree:
    leaves, structure = jax.tree.flatten(args, _is_ours)
    tables = list(filter(_is_ours, leaves))
    for table in tables:
        check_table_length(f"The table {table.name}", table.shape[0])
    if spread := placement.Spread.of(args, kwargs):
        raise ValueError(
            f"`offload` runs on one device, and this call has {spread.devices}. Shard the tables instead."
        )

    def call(*arrays: jax.Array) -> Any:
        given = dict(zip(tables, arrays, strict=True))
        return fun(*jax.tree.unflatten(structure, [given[x] if _is_ours(x) else x for x in leaves]), **kwargs)

    def result(path: tuple[str, ...], leaf: Any) -> Any:
        """A table's state has its length, and its path inside its own."""
        if not isinstance(leaf, offloaded.Filled):
            return leaf
        own = (
            x
            for x in tables
            if x.shape[0] == leaf.shape[0] and "/".join(["", *x.path, ""]) in "/".join(["", *path, ""])
        )
        return _New(leaf.value, leaf.shape, table) if (table := next(own, None)) else leaf.made()

    with host.interrupts.released():  # tracing changes nothing, and may be long
        avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tables]
        results = offloaded.run(call, tables, avals, host.is_interrupted)
    found = [result(*pair) for pair in parts_and_leaves(results, _is_ours)]
    return jax.tree.unflatten(jax.tree.structure(results, _is_ours), found)
