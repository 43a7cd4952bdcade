"""Training tables that stay on the host, in NumPy arrays or in files."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows.row_sparse import summed
from kfac_jax_port._tracing import offloaded
from kfac_jax_port._trees import PyTree, name_of, parts_and_leaves


def offload(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, **jit_options: Any) -> "Offloaded":
    """Like `jax.jit`, but the NumPy arrays in some arguments stay on the host, and only their rows move.

    `fun` may look up rows of such a table, add to them and set them, which is all that a step with
    `sparse_value_and_grad` does. Any use of a whole table is an error at trace time. The results are those
    of `jax.jit`. A table is updated in place, and the same NumPy array is returned.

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
        **jit_options: For `jax.jit`, such as `donate_argnums`.

    Examples:
        >>> import numpy as np
        >>> add_one = offload(lambda table, ids: table + RowSparse(ids, jnp.ones((2, 1)), len(table)))
        >>> table = np.zeros((3, 1), "float32")
        >>> add_one(table, jnp.array([2, 2])) is table, table.tolist()
        (True, [[0.0], [0.0], [2.0]])
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    return functools.update_wrapper(Offloaded(fun, positions, jit_options), fun, updated=())  # type: ignore[return-value]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Table:
    """What `jit` sees of a NumPy array. The callbacks find the array itself among those of the call."""

    arrays: "_Arrays"
    place: int
    path: tuple[str, ...]  # inside its argument
    shape: tuple[int, ...]
    dtype: np.dtype
    is_writeable: bool

    @property
    def name(self) -> str:
        return repr(name_of(self.path))

    def take(self, ids: jax.Array) -> jax.Array:
        def on_host(ids: jax.Array) -> np.ndarray:
            return np.asarray(self.arrays[self.place]).take(np.asarray(ids), 0).astype(self.dtype, copy=False)

        is_row, rows = ids < self.shape[0], jax.ShapeDtypeStruct((len(ids), *self.shape[1:]), self.dtype)
        rows = io_callback(on_host, rows, jnp.where(is_row, ids, 0), ordered=True)
        return jnp.where(jnp.expand_dims(is_row, range(1, len(self.shape))), rows, jnp.zeros((), self.dtype))

    def write(self, ids: jax.Array, rows: jax.Array, add: bool) -> None:
        def on_host(ids: Any, rows: Any) -> None:
            table, ids, rows = np.asarray(self.arrays[self.place]), np.asarray(ids), np.asarray(rows)
            ids, rows = ids[is_row := ids < len(table)], rows.compress(is_row, 0)
            table[ids] = table.take(ids, 0) + rows if add else rows

        if not self.is_writeable:
            raise ValueError(
                f"{self.name} is a read-only array, and `offload` updates it in place. Copy it with "
                "`np.array`, or open its file with the mode 'r+'."
            )
        # NumPy adds repeated ids slowly.
        io_callback(on_host, None, *(summed(self.shape[0], ids, rows) if add else (ids, rows)), ordered=True)


class _Arrays(list[np.ndarray]):
    """Those of the call that is running."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _New:
    """A result that is to be made on the host."""

    fill: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    table: _Table


def _is_ours(node: Any) -> bool:
    return isinstance(node, _Table | _New)


class Offloaded:
    """What `offload` returns. Like a jitted function it has `lower`."""

    def __init__(
        self, fun: Callable[..., Any], argnums: tuple[int, ...], jit_options: dict[str, Any]
    ) -> None:
        self._argnums, self._arrays, self._lock = argnums, _Arrays(), threading.Lock()
        self._jitted = jax.jit(
            functools.wraps(fun, updated=())(functools.partial(_traced, fun)), **jit_options
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not placement.is_eager():
            raise ValueError(
                "`offload` takes the place of `jax.jit`, and cannot run inside it. Put it outermost."
            )
        args, arrays = self._without_arrays(args)
        with self._lock:
            jax.effects_barrier()  # an interrupted call may still be writing
            self._arrays[:] = arrays
            results = jax.block_until_ready(self._jitted(*args, **kwargs))
            jax.effects_barrier()
            self._arrays.clear()

        def on_host(leaf: Any) -> Any:
            if isinstance(leaf, _New):
                return placement.beside(
                    arrays[leaf.table.place], leaf.shape, leaf.fill.dtype, np.asarray(leaf.fill)
                )
            return arrays[leaf.place] if isinstance(leaf, _Table) else leaf

        return jax.tree.map(on_host, results, is_leaf=_is_ours)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.lower(*self._without_arrays(args)[0], **kwargs)

    def _without_arrays(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[np.ndarray]]:
        tables: dict[int, _Table] = {}
        arrays: list[np.ndarray] = []

        def table(path: tuple[str, ...], leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray) or not leaf.ndim:
                return leaf
            if id(leaf) not in tables:
                dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
                tables[id(leaf)] = _Table(
                    self._arrays, len(arrays), path, leaf.shape, dtype, leaf.flags.writeable
                )
                arrays.append(leaf)
            return tables[id(leaf)]

        found = list(args)
        for position in self._argnums:
            if not -len(args) <= position < len(args):
                raise ValueError(f"`argnums` has {position}, and the call {len(args)} positional arguments.")
            leaves = [table(*pair) for pair in parts_and_leaves(args[position])]
            found[position] = jax.tree.unflatten(jax.tree.structure(args[position]), leaves)
        return tuple(found), arrays


def _traced(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> PyTree:
    leaves, structure = jax.tree.flatten(args, _is_ours)
    tables = list(dict.fromkeys(filter(_is_ours, leaves)))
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

    results = offloaded.run(call, tables, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tables])
    found = [result(*pair) for pair in parts_and_leaves(results, _is_ours)]
    return jax.tree.unflatten(jax.tree.structure(results, _is_ours), found)
