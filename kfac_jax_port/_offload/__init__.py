"""`offload`: a jitted function whose NumPy arguments stay on the host.

A call goes through four stages:

1. `_replace_arrays` puts a static `Table` in place of each NumPy array, so that `jit` never copies one.
2. On the first such call, `_trace` turns the function's lookups and updates into the tables' callbacks.
3. `_run_or_undo` runs the compiled program, and undoes its writes if it fails or is interrupted.
4. `_result_on_host` puts NumPy arrays into the results.

`table.py` has the callbacks by which the compiled step reads and writes rows, and `atomic.py` undoes the
writes.
"""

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
from kfac_jax_port._offload.atomic import Interrupts, Journal, RefJournal, overlaps
from kfac_jax_port._offload.table import Host, Table
from kfac_jax_port._tracing import offloaded
from kfac_jax_port._trees import PyTree, parts_and_leaves


class Offloaded(Protocol):
    """The type of what `offload` returns: a function that, like a jitted one, also has `lower`."""

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Runs the function, and updates the NumPy arrays among its arguments in place."""

    def lower(self, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """Lowers the function for these arguments, without running it."""


def offload(fun: Callable[..., PyTree], argnums: int | Sequence[int] = 0, **jit_options: Any) -> Offloaded:
    """Compiles `fun` as `jax.jit` does, but leaves the NumPy arrays in some arguments on the host.

    Only their rows move. `fun` may look up rows of such a table, add to them and set them, which is all that
    a step with `sparse_value_and_grad` does. Any use of a whole table is an error at trace time. The results
    are those of `jax.jit`. A table is updated in place, and the same NumPy array is returned.

    A call changes all or nothing. If it raises, for Ctrl-C or any error, every table is exactly as before and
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
    host = Host()
    lock = threading.Lock()  # `host` serves one call at a time
    # Nothing is donated, because the caller needs its old arguments after a call that failed.
    options = {name: value for name, value in jit_options.items() if not name.startswith("donate_arg")}
    with_callbacks = functools.wraps(fun, updated=())(functools.partial(_trace, fun, host))
    jitted = jax.jit(with_callbacks, **options)

    # This must be a plain function. Python looks for interrupts after it has called an object, but not after
    # it has called a plain function by name (before 3.12, without `*`). So no interrupt can fall between
    # the `return` below and the caller's assignment of the results.
    @functools.wraps(fun, updated=())
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not placement.is_eager():
            raise ValueError(
                "`offload` takes the place of `jax.jit`, and cannot run inside it. Put it outermost."
            )
        args, arrays = _replace_arrays(args, positions)
        journals: list[Journal | RefJournal] = [Journal(array) for array in arrays]
        try:
            with lock:
                results = _run_or_undo(jitted, args, kwargs, host, journals)
            return jax.tree.map(functools.partial(_result_on_host, arrays), results, is_leaf=_is_stand_in)
        except BaseException:  # which may have come after the program had finished its writes
            with Interrupts().held():
                _undo(journals)
            raise

    def lower(*args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        args, _ = _replace_arrays(args, positions)
        return jitted.lower(*args, **kwargs)

    call.lower = lower  # type: ignore[attr-defined]
    return cast(Offloaded, call)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NewArray:
    """Stands for a result that is as long as a table and constant, such as the table's first state.

    The compiled program returns only this description, and the array is then made on the host.

    Attributes:
        fill: The value of every entry, as a scalar.
        shape: The array's shape.
        table: The table that decides where the array is stored: in memory, or in a file in the same folder.
    """

    fill: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    table: Table


def _is_stand_in(node: object) -> bool:
    """Says whether `node` stands for an array on the host."""
    return isinstance(node, Table | _NewArray)


def _stays_on_host(leaf: object) -> bool:
    """Says whether `leaf` is a NumPy array that has rows."""
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


@functools.lru_cache(64)
def _paths(structure: Any) -> list[tuple[str, ...]]:
    """Returns the path of each leaf of a `PyTreeDef`. Finding them on every call would slow a small step."""
    return [path for path, _ in parts_and_leaves(structure.unflatten(range(structure.num_leaves)))]


def _replace_arrays(
    args: tuple[PyTree, ...], positions: Sequence[int]
) -> tuple[tuple[PyTree, ...], list[np.ndarray]]:
    """Returns `args` with a `Table` for each NumPy array in those at `positions`, and the arrays."""
    for position in positions:
        if not -len(args) <= position < len(args):
            raise ValueError(f"`argnums` has {position}, and the call {len(args)} positional arguments.")
    flat_by_argnum = {position % len(args): jax.tree.flatten(args[position]) for position in positions}
    on_host = [
        (path, leaf)
        for leaves, structure in flat_by_argnum.values()
        for path, leaf in zip(_paths(structure), leaves, strict=True)
        if _stays_on_host(leaf)
    ]
    paths = [path for path, _ in on_host]
    arrays = [array for _, array in on_host]
    partners = overlaps(arrays)
    tables = (
        Table(
            index,
            paths[index],
            array.shape,
            jax.dtypes.canonicalize_dtype(array.dtype),
            is_writeable=array.flags.writeable,
            shares_with=paths[partners[index]] if index in partners else None,
        )
        for index, array in enumerate(arrays)
    )
    new_args = list(args)
    for argnum, (leaves, structure) in flat_by_argnum.items():
        new_leaves = [next(tables) if _stays_on_host(leaf) else leaf for leaf in leaves]
        new_args[argnum] = jax.tree.unflatten(structure, new_leaves)
    return tuple(new_args), arrays


def _trace(fun: Callable[..., PyTree], host: Host, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Runs `fun` under `jit` on arguments that hold `Table`s. Its results may hold those and `_NewArray`s."""
    leaves, structure = jax.tree.flatten(args, _is_stand_in)
    tables = [leaf for leaf in leaves if isinstance(leaf, Table)]
    for table in tables:
        check_table_length(f"The table {table.name}", table.shape[0])
    if spread := placement.Spread.of(args, kwargs):
        raise ValueError(
            f"`offload` runs on one device, and this call has {spread.devices}. Shard the tables instead."
        )

    def fun_of_tables(*arrays: jax.Array) -> PyTree:
        array_of = dict(zip(tables, arrays, strict=True))
        with_arrays = [array_of[leaf] if isinstance(leaf, Table) else leaf for leaf in leaves]
        return fun(*jax.tree.unflatten(structure, with_arrays), **kwargs)

    with host.interrupts.released():  # tracing changes nothing, and may take long
        shapes = [jax.ShapeDtypeStruct(table.shape, table.dtype) for table in tables]
        results = offloaded.run(fun_of_tables, tables, shapes, host)
    result_leaves = [
        _place_constant(leaf, path, tables) if isinstance(leaf, offloaded.Filled) else leaf
        for path, leaf in parts_and_leaves(results, _is_stand_in)
    ]
    return jax.tree.unflatten(jax.tree.structure(results, _is_stand_in), result_leaves)


def _place_constant(
    constant: offloaded.Filled, path: tuple[str, ...], tables: Sequence[Table]
) -> _NewArray | jax.Array:
    """Leaves a constant result to the host if it is a table's state, and else makes it on the device.

    A table's state has the table's length, and its `path` contains the table's path.
    """
    for table in tables:
        contains_table_path = "/".join(["", *table.path, ""]) in "/".join(["", *path, ""])
        if contains_table_path and table.shape[0] == constant.shape[0]:
            return _NewArray(constant.value, constant.shape, table)
    return constant.made()


def _run_or_undo(
    jitted: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    host: Host,
    journals: list[Journal | RefJournal],
) -> PyTree:
    """Runs `jitted(*args, **kwargs)` to its end. If that fails or is interrupted, its writes are undone.

    `journals` holds one for each table. A journal for each `jax.Ref` among the arguments is appended to it,
    so that the caller can undo those too.
    """
    host.interrupts = Interrupts()
    # An interrupt while a reference is read or written could leave it deleted, so those are inside too.
    with host.interrupts.held():
        try:
            host.journals = [journal for journal in journals if isinstance(journal, Journal)]
            refs = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Ref)]
            ref_journals = {id(ref): RefJournal(ref) for ref in refs}
            journals += ref_journals.values()
            if refs:
                drafts = {key: journal.draft for key, journal in ref_journals.items()}
                args, kwargs = jax.tree.map(lambda leaf: drafts.get(id(leaf), leaf), (args, kwargs))
            results = jax.block_until_ready(jitted(*args, **kwargs))
            jax.effects_barrier()
            host.interrupts.check()
            for journal in ref_journals.values():
                journal.commit()
        except BaseException:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.effects_barrier()  # a device may still be writing
            _undo(journals)
            host.interrupts.check()  # an interrupt may be the cause, and is then the better exception
            raise
        finally:
            host.journals = []
    return results


def _undo(journals: Sequence[Journal | RefJournal]) -> None:
    """Undoes all writes of a call. Doing so a second time changes nothing."""
    for journal in journals:
        journal.undo()


def _result_on_host(arrays: Sequence[np.ndarray], leaf: PyTree) -> PyTree:
    """Returns the NumPy array that a result stands for, given the call's `arrays`, or else the result."""
    if isinstance(leaf, _NewArray):
        table = arrays[leaf.table.position]
        return placement.beside(table, leaf.shape, leaf.fill.dtype, np.asarray(leaf.fill))
    return arrays[leaf.position] if isinstance(leaf, Table) else leaf
