"""The model: two tables of factors, and the objective that they were fitted with."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from .. import _placement as placement
from ._format import Version, record_of
from ._inputs import count
from ._limits import RENUMBER, check_lines, check_memory, checked_rank
from ._objective import Record, blank_record, read_on_host


class Factors(NamedTuple):
    """The model `rows @ cols.T`, as a pytree. `_replace` changes a table and keeps the objective.

    `Factors(rows, cols)` has no objective, and takes the defaults until
    `fit(matrix, rank, start=factors, sweeps=0, **options)` gives it one. Orbax and `flax.serialization`
    restore factors into those from `init`; `Factors(**tree)` opens a tree that was restored with no target.

    Attributes:
        rows: `[number of rows, rank]`.
        cols: `[number of columns, rank]`. Either table may end in extra rows of zeros, for sharding.
        version: the checkpoint format's name, and the record behind `objective`. Leave it at its default.
    """

    rows: jax.Array
    cols: jax.Array
    version: Any = Version()

    @property
    def objective(self) -> dict[str, Any]:
        """The options of `problem` that the factors were last fitted with; empty if they do not know them."""
        record = record_of(self.version)
        objective = record and read_on_host(record, (np.arange(len(self.rows)), np.arange(len(self.cols))))
        options = objective._asdict() if objective else {}
        return {name: x if np.ptp(x) else float(np.max(x)) for name, x in options.items()}


def init(
    key: jax.Array,
    shape: tuple[int, int],
    rank: int,
    *,
    dtype: Any = jnp.float32,
    sharding: NamedSharding | None = None,
) -> Factors:
    """Small random factors for a matrix of this shape.

    With `sharding`, each device makes only its own part of both tables, and rows of zeros fill them up to a
    height that the devices divide. The other rows are the same as on one device. The padding stays zero, and
    is never recommended. No device then holds a whole table. The steps and `loss` divide each chunk
    among all devices of the mesh, and give one device's results up to rounding. Every device holds the whole
    problem.
    """
    rank, sizes = checked_rank(rank), checked_sizes(shape)
    if isinstance(key, jax.core.Tracer):
        raise TypeError("key is traced, and init draws on the host. Call it outside jit.")
    check_tables_fit(sizes, rank, dtype, sharding)
    rows, cols = (random_table(key, axis, size, rank, dtype, sharding) for axis, size in enumerate(sizes))
    return unfitted(rows, cols)


def unfitted(rows: jax.Array, cols: jax.Array) -> Factors:
    """These tables, with room for the record of an objective."""
    return Factors(rows, cols, Version(beside(cols, blank_record((len(rows), len(cols)), cols.dtype))))


def beside(table: jax.Array, record: Record) -> Record:
    """The record on each of the table's devices."""
    if isinstance(table, jax.core.Tracer):
        return jax.device_put(record)
    if isinstance(table.sharding, NamedSharding):
        return jax.device_put(record, NamedSharding(table.sharding.mesh, jax.P()))
    return jax.device_put(record, table.sharding if table.committed else None)


def checked_sizes(shape: tuple[int, int]) -> tuple[int, ...]:
    if len(shape) != 2:
        raise ValueError(f"shape must be the matrix's (rows, columns); got {shape}.")
    sizes = tuple(count("each size in shape", size, 1) for size in shape)
    check_lines("shape", sizes)
    return sizes


def check_tables_fit(sizes: tuple[int, ...], rank: int, dtype: Any, sharding: NamedSharding | None) -> None:
    """The host draws in float64, a shard at a time."""
    shards = 1 if sharding is None else placement.row_shards(sharding)
    check_memory(
        f"Making factors of rank {rank:,} for {sizes[0]:,} rows and {sizes[1]:,} columns",
        (8 * max(sizes) + np.dtype(dtype).itemsize * sum(sizes)) * rank // shards + 4 * sum(sizes),
        f"{RENUMBER} Else lower the rank, or shard the factors.",
    )


def padded_height(height: int, sharding: NamedSharding | None) -> int:
    return height + -height % (1 if sharding is None else placement.row_shards(sharding))


def random_table(
    key: jax.Array, axis: int, height: int, rank: int, dtype: Any, sharding: NamedSharding | None
) -> Any:
    """The table for one axis, drawn by NumPy: compiling JAX's generator takes as long as several sweeps."""
    seed = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).ravel().tolist()).spawn(2)[axis]
    padded = padded_height(height, sharding)

    def part(index: Any) -> np.ndarray:
        first, stop, _ = index[0].indices(padded)
        generator = np.random.Generator(np.random.PCG64(seed).advance(first * rank))
        noise = generator.uniform(-(rank**-0.5), rank**-0.5, (stop - first, rank))
        noise[max(0, height - first) :] = 0
        return noise[:, index[1]].astype(dtype)

    if sharding is None:
        return jax.device_put(part(np.s_[:, :]))
    return jax.make_array_from_callback((padded, rank), sharding, part)


def tables(factors: Factors, shape: tuple[int | None, int | None]) -> tuple[jax.Array, jax.Array]:
    """The two tables, checked against a matrix's shape; a size of None is not checked."""
    if not isinstance(factors, Factors):
        raise TypeError(
            f"factors must be a wals.Factors; got {type(factors).__name__}. "
            "Use wals.Factors(rows, cols), or wals.Factors(**restored) for a checkpoint read as a dict."
        )
    record_of(factors.version)
    rows, cols = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in factors[:2])
    if rows.ndim != 2 or cols.ndim != 2 or rows.shape[1] != cols.shape[1] or rows.shape[1] < 1:
        raise ValueError(
            f"factors.rows has shape {rows.shape} and factors.cols {cols.shape}; "
            "both must be matrices of one width, the rank, of at least 1."
        )
    for name, table, size in ("rows", rows, shape[0]), ("cols", cols, shape[1]):
        if table.dtype != np.float32 and not jnp.issubdtype(table.dtype, jnp.floating):
            raise TypeError(f"factors.{name} has dtype {table.dtype}; cast it to a floating type.")
        if size is not None and (len(table) < size or _known_true(overhangs(table, size))):
            raise ValueError(
                f"factors.{name} has {len(table)} factors, and the matrix has {size} {name}. "
                "Resize the matrix, add factors with wals.grow, or use the factors that belong to it."
            )
    return _naming_its_devices(rows), _naming_its_devices(cols)


def _naming_its_devices(table: jax.Array) -> jax.Array:
    """Tells a `jit` that closes over a sharded table of its devices. JAX 0.10 would compile for one."""
    if isinstance(table, jax.core.Tracer) or not isinstance(table.sharding, NamedSharding):
        return table
    return jax.device_put(table, table.sharding)


def is_finite(table: jax.Array) -> bool:
    """By NumPy, so that nothing compiles."""
    return all(np.isfinite(np.asarray(shard.data)).all() for shard in table.addressable_shards)


def overhangs(table: jax.Array, size: int) -> jax.Array | bool:
    """Whether the table has anything but zeros past its first `size` rows."""
    if len(table) <= size:
        return False
    return bool(np.asarray(table)[size:].any()) if numpy_can_read(table) else _nonzero_from(table, size)


def numpy_can_read(table: jax.Array) -> bool:
    """Whether the table is a known float32 or float64 array on one CPU, which NumPy views without a copy."""
    if isinstance(table, jax.core.Tracer) or table.dtype not in (np.float32, np.float64):
        return False
    devices: Any = table.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


@functools.partial(jax.jit, static_argnums=1)
def _nonzero_from(table: jax.Array, size: int) -> jax.Array:
    return ((table != 0) & (jnp.arange(len(table))[:, None] >= size)).any()  # a slice would move shards


def _known_true(flag: jax.Array | bool) -> bool:
    return not isinstance(flag, jax.core.Tracer) and bool(flag)
