"""WALS's model, `Factors`, and the functions that make, enlarge and check it.

The model is two *tables*, with one factor for each row and each column of the matrix. A sharded table ends in
rows of zeros, its *padding*, so that the devices divide its height. Beside the tables, factors carry a
*record* of the objective that they were fitted with, which `_format` reads and writes.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from .. import _placement as placement
from .._checks import with_default_promotion
from ._format import (
    Record,
    Version,
    VersionLike,
    blank_record,
    grow_record,
    read_record_on_host,
    record_of,
    register_version_with_flax,
    with_record,
)
from ._inputs import RENUMBER, check_memory, checked_rank, checked_shape

T = TypeVar("T")
_WITHOUT_OBJECTIVE = Version()


class _Fields(NamedTuple):
    """The fields of `Factors`. They stand apart because a `NamedTuple` cannot define its own `__new__`."""

    rows: jax.Array
    cols: jax.Array
    version: VersionLike = _WITHOUT_OBJECTIVE


class Factors(_Fields):
    """The model `rows @ cols.T`, as a named tuple. `_replace` changes a table and keeps the objective.

    `Factors(rows, cols)` has no objective, and takes the defaults until
    `fit(matrix, rank, start=factors, sweeps=0, **options)` gives it one. Orbax and `flax.serialization`
    restore factors into those from `init`; `Factors(**tree)` opens a tree that was restored with no target.

    Attributes:
        rows: `[number of rows, rank]`.
        cols: `[number of columns, rank]`. Either table may end in extra rows of zeros, for sharding.
        version: the checkpoint format's name, and the record behind `objective`. Leave it at its default.
    """

    def __new__(cls, rows: jax.Array, cols: jax.Array, version: VersionLike = _WITHOUT_OBJECTIVE) -> Self:
        register_version_with_flax()
        return super().__new__(cls, rows, cols, version)

    @property
    def objective(self) -> dict[str, float | np.ndarray]:
        """The options of `problem` that the factors were last fitted with; empty if they do not know them."""
        record = record_of(self.version)
        objective = record and read_record_on_host(
            record, np.arange(len(self.rows)), np.arange(len(self.cols))
        )
        options = objective._asdict() if objective else {}
        return {name: x if np.ptp(x) else float(np.max(x)) for name, x in options.items()}


def init(
    key: jax.Array,
    shape: tuple[int, int],
    rank: int,
    *,
    dtype: DTypeLike = jnp.float32,
    sharding: NamedSharding | None = None,
) -> Factors:
    """Returns small random factors for a matrix of this shape.

    With `sharding`, each device makes only its own part of both tables, and rows of zeros fill them up to a
    height that the devices divide. The other rows are the same as on one device. The padding stays zero, and
    is never recommended. No device then holds a whole table. The steps and `loss` divide each chunk
    among all devices of the mesh, and give one device's results up to rounding. Every device holds the whole
    problem.
    """
    rank = checked_rank(rank)
    shape = checked_shape(shape)
    if isinstance(key, jax.core.Tracer):
        raise TypeError("key is traced, and init draws on the host. Call it outside jit.")
    check_tables_fit(shape, rank, dtype, sharding)
    rows, cols = (_random_table(key, axis, size, rank, dtype, sharding) for axis, size in enumerate(shape))
    return with_blank_record(rows, cols)


@with_default_promotion
def grow(factors: Factors, shape: tuple[int, int], *, key: jax.Array | None = None) -> Factors:
    """Returns the factors for a larger matrix, whose new rows and columns come after the old ones.

    Every old factor is copied exactly, and each table keeps its dtype and sharding. Solve for the new factors
    alone with `update_rows` and `update_cols`, or for all with `fit(..., start=grown)`. A sweep gives a small
    start to new rows that have only new columns, and later sweeps fit them.

    Args:
        factors: the model so far.
        shape: the shape of the larger matrix.
        key: without it the new factors are zeros, which change no score. With it they are random, as from
            `init`. The zeros that fill up a sharded table count as old factors.

    Examples:
        >>> from kfac_jax_port import wals
        >>> grown = wals.grow(wals.Factors(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])), (2, 1))
        >>> grown.rows.tolist(), grown.cols.tolist()
        ([[1.0, 2.0], [0.0, 0.0]], [[3.0, 4.0]])
    """
    rows, cols = checked_tables(factors, (None, None))
    shape = checked_shape(shape)
    if any(isinstance(x, jax.core.Tracer) for x in (rows, cols, key)):
        raise TypeError(
            "The factors or the key are traced, and grow needs their values. Call it outside jit."
        )
    rows = _grow_table(rows, 0, shape, key)
    cols = _grow_table(cols, 1, shape, key)
    record = record_of(factors.version)
    if record is not None:
        record = _replicated_beside(cols, grow_record(record, (len(rows), len(cols))))
    return Factors(rows, cols, with_record(factors.version, record))


def _grow_table(table: jax.Array, axis: int, shape: tuple[int, int], key: jax.Array | None) -> jax.Array:
    """Returns the table of the matrix's `axis`, with enough factors for `shape`."""
    size, rank = shape[axis], table.shape[1]
    if has_factors_past(table, size):
        name = ("rows", "cols")[axis]
        raise ValueError(
            f"factors.{name} has {len(table)} factors, and shape {shape} has {size} {name}. "
            "Factors only grow: pass the shape of the whole matrix, old and new."
        )
    if size <= len(table):
        return table
    sharding = table.sharding if isinstance(table.sharding, NamedSharding) else None
    check_tables_fit(shape, rank, table.dtype, sharding)
    filler = None if key is None else _random_table(key, axis, size, rank, table.dtype, sharding)
    extend = jax.jit(_extend, static_argnums=0, out_shardings=sharding)
    return extend(_padded_height(size, sharding), table, filler)


def _extend(height: int, table: jax.Array, filler: jax.Array | None) -> jax.Array:
    """Returns `table` at this height. The new rows are those of `filler`, which has that height, or zeros."""

    def extend(table: jax.Array, filler: jax.Array | None) -> jax.Array:
        padded = jnp.pad(table, ((0, height - len(table)), (0, 0)))
        if filler is None:
            return padded
        bits = f"uint{8 * table.dtype.itemsize}"  # choosing between floats may flush a subnormal to zero
        is_old = jnp.arange(height)[:, None] < len(table)
        return jnp.where(is_old, padded.view(bits), filler.view(bits)).view(table.dtype)

    return placement.auto_sharded(extend, table, filler, specs=placement.spec_of(table))


def with_blank_record(rows: jax.Array, cols: jax.Array) -> Factors:
    """Returns factors of these tables, with room for the record of an objective."""
    record = blank_record((len(rows), len(cols)), cols.dtype)
    return Factors(rows, cols, Version(_replicated_beside(cols, record)))


def _replicated_beside(table: jax.Array, record: Record) -> Record:
    """Puts a copy of the record on each of the table's devices."""
    if isinstance(table, jax.core.Tracer):
        return jax.device_put(record)
    if isinstance(table.sharding, NamedSharding):
        return jax.device_put(record, NamedSharding(table.sharding.mesh, jax.P()))
    return jax.device_put(record, table.sharding if table.committed else None)


def _padded_height(height: int, sharding: NamedSharding | None) -> int:
    return height + -height % (1 if sharding is None else placement.row_shards(sharding))


def _random_table(
    key: jax.Array, axis: int, height: int, rank: int, dtype: DTypeLike, sharding: NamedSharding | None
) -> jax.Array:
    """Returns random factors for the matrix's rows (`axis` 0) or columns (`axis` 1).

    NumPy draws them, because compiling JAX's generator takes as long as several sweeps of `fit`.
    """
    seed = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).ravel().tolist()).spawn(2)[axis]
    padded_height = _padded_height(height, sharding)

    def draw_shard(index: Any) -> np.ndarray:
        row_slice, column_slice = index
        start, stop, _ = row_slice.indices(padded_height)
        generator = np.random.Generator(np.random.PCG64(seed).advance(start * rank))  # skips the earlier rows
        shard = generator.uniform(-(rank**-0.5), rank**-0.5, (stop - start, rank))
        shard[max(0, height - start) :] = 0
        return shard[:, column_slice].astype(dtype)

    if sharding is None:
        return jax.device_put(draw_shard(np.s_[:, :]))
    return jax.make_array_from_callback((padded_height, rank), sharding, draw_shard)


def check_tables_fit(
    shape: tuple[int, int], rank: int, dtype: DTypeLike, sharding: NamedSharding | None
) -> None:
    """Refuses to make tables that the host could not hold. It draws them in float64, a shard at a time."""
    shards = 1 if sharding is None else placement.row_shards(sharding)
    table_bytes = (8 * max(shape) + np.dtype(dtype).itemsize * sum(shape)) * rank // shards
    record_bytes = 4 * sum(shape)
    check_memory(
        f"Making factors of rank {rank:,} for {shape[0]:,} rows and {shape[1]:,} columns",
        table_bytes + record_bytes,
        f"{RENUMBER} Else lower the rank, or shard the factors.",
    )


def checked_tables(factors: Factors, shape: tuple[int | None, int | None]) -> tuple[jax.Array, jax.Array]:
    """Returns both tables as JAX arrays, checked against a matrix's shape. A size of None is not checked."""
    if not isinstance(factors, Factors):
        raise TypeError(
            f"factors must be a wals.Factors; got {type(factors).__name__}. "
            "Use wals.Factors(rows, cols), or wals.Factors(**restored) for a checkpoint read as a dict."
        )
    record_of(factors.version)  # refuses an unknown format
    rows, cols = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in (factors.rows, factors.cols))
    if rows.ndim != 2 or cols.ndim != 2 or rows.shape[1] != cols.shape[1] or rows.shape[1] < 1:
        raise ValueError(
            f"factors.rows has shape {rows.shape} and factors.cols {cols.shape}; "
            "both must be matrices of one width, the rank, of at least 1."
        )
    for name, table, size in ("rows", rows, shape[0]), ("cols", cols, shape[1]):
        if table.dtype != np.float32 and not jnp.issubdtype(table.dtype, jnp.floating):  # the first is quick
            raise TypeError(f"factors.{name} has dtype {table.dtype}; cast it to a floating type.")
        if size is not None and (len(table) < size or _is_known_true(has_factors_past(table, size))):
            raise ValueError(
                f"factors.{name} has {len(table)} factors, and the matrix has {size} {name}. "
                "Resize the matrix, add factors with wals.grow, or use the factors that belong to it."
            )
    return _with_visible_sharding(rows), _with_visible_sharding(cols)


def _is_known_true(flag: jax.Array | bool) -> bool:
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def _with_visible_sharding(table: jax.Array) -> jax.Array:
    """Returns `table`, in a form that shows its devices to a `jit` that closes over it.

    Otherwise JAX 0.10 would compile for one device.
    """
    if isinstance(table, jax.core.Tracer) or not isinstance(table.sharding, NamedSharding):
        return table
    return jax.device_put(table, table.sharding)


def has_factors_past(table: jax.Array, size: int) -> jax.Array | bool:
    """Returns whether the table has anything but padding past its first `size` rows."""
    if len(table) <= size:
        return False
    return bool(np.asarray(table)[size:].any()) if numpy_can_read(table) else _any_nonzero_past(table, size)


@functools.partial(jax.jit, static_argnums=1)
def _any_nonzero_past(table: jax.Array, size: int) -> jax.Array:
    return ((table != 0) & (jnp.arange(len(table))[:, None] >= size)).any()  # a slice would move shards


def is_finite(table: jax.Array) -> bool:
    """Returns whether this process's shards of the table are finite. It uses NumPy, so nothing compiles."""
    return all(np.isfinite(np.asarray(shard.data)).all() for shard in table.addressable_shards)


def numpy_can_read(table: jax.Array) -> bool:
    """Returns whether NumPy can view the table without a copy: untraced float32 or float64, on one CPU."""
    if isinstance(table, jax.core.Tracer) or table.dtype not in (np.float32, np.float64):
        return False
    devices: set[Any] = table.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def placed_like(table: jax.Array, arrays: Any) -> Any:
    """Returns a tree of NumPy arrays as JAX's, placed like any result computed from `table`."""
    with jax.transfer_guard_host_to_device("allow"):  # the arrays stay in the host's memory
        return _second(table, arrays)


_second = jax.jit(lambda _, arrays: arrays, keep_unused=True)  # it is quicker than `jax.device_put`


def once_per_table(compute: Callable[[jax.Array], T]) -> Callable[[jax.Array], T]:
    """Caches a function of an untraced JAX array, which cannot change, for as long as that array exists."""
    results: dict[int, T] = {}

    @functools.wraps(compute)
    def cached(table: jax.Array) -> T:
        if id(table) not in results:
            results[id(table)] = compute(table)
            weakref.finalize(table, results.pop, id(table), None)  # before another array can get this id
        return results[id(table)]

    return cached
