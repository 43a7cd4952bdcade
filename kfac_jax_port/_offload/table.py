"""How a step that `offload` compiles reaches a NumPy array: by callbacks that read and write its rows.

While the step is traced, a `Table` stands in for each such array, and `_tracing.offloaded` turns lookups and
updates into calls of `Table.take` and `Table.write`. Each of those binds a `Transfer`, and `Host.call_back`
runs several in one callback. The compiled step serves any arrays of its shapes, so that callback looks up the
running call's arrays in the `Host`.
"""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from kfac_jax_port._offload.atomic import Interrupts, Journal
from kfac_jax_port._tracing.offloaded import Transfer
from kfac_jax_port._trees import name_of


class Host:
    """What the callbacks of one offloaded function need of the call that is running. Each call refills it.

    Attributes:
        journals: For each NumPy array of the call, the journal through which it is read and written.
        interrupts: Any Ctrl-C that has arrived during the call.
    """

    def __init__(self) -> None:
        self.journals: list[Journal] = []
        self.interrupts = Interrupts()

    def is_interrupted(self) -> jax.Array:
        """Returns, inside the compiled step, whether an interrupt is pending, so that loops can end early."""
        flag = jax.ShapeDtypeStruct((), bool)
        return io_callback(lambda: np.bool_(self.interrupts.is_pending()), flag, ordered=True)

    def call_back(self, transfers: Sequence[Transfer], operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs the transfers in one callback. Each argument of that costs time, so it has one per dtype."""
        by_dtype = collections.defaultdict[str, list[jax.Array]](list)
        places = []
        for operand in operands:
            start = sum(map(len, by_dtype[operand.dtype.name]))
            places.append((operand.dtype.name, slice(start, start + len(operand))))
            by_dtype[operand.dtype.name].append(operand)

        def on_host(joined: dict[str, jax.Array]) -> list[np.ndarray]:
            vectors = {dtype: np.asarray(vector) for dtype, vector in joined.items()}
            parts = (vectors[dtype][span] for dtype, span in places)
            results: list[np.ndarray] = []
            for position, run, operand_count, _ in transfers:
                results += run(self.journals[position], *(next(parts) for _ in range(operand_count)))
            return results

        # Without the barrier, a GPU's compiler would fuse a slice into the callback, and then abort.
        joined = jax.lax.optimization_barrier({key: jnp.concatenate(x) for key, x in by_dtype.items()})
        return io_callback(on_host, [x for one in transfers for x in one.results], joined, ordered=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Table:
    """A static argument of `jit` that stands for one NumPy array. An id equal to its length means no row.

    Attributes:
        position: The index of the array's journal in `Host.journals`.
        path: The array's path inside its argument.
        shape: The array's shape.
        dtype: The dtype that JAX gives the array's rows.
        is_writeable: Whether NumPy allows writes to the array.
        shares_with: The path of another array that a write to this one would change, or None.
    """

    position: int
    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    is_writeable: bool
    shares_with: tuple[str, ...] | None

    @property
    def name(self) -> str:
        """The array's path in quotes, for error messages."""
        return repr(name_of(self.path))

    def take(self, ids: jax.Array) -> jax.Array:
        """Returns the rows for a vector of ids, with zeros where an id means no row."""
        shape = (len(ids), *self.shape[1:])
        words_shape = jax.eval_shape(_to_words, jax.ShapeDtypeStruct(shape, self.dtype))

        def read_on_host(journal: Journal, ids: np.ndarray) -> list[np.ndarray]:
            return [np.ascontiguousarray(journal.read(ids), self.dtype).reshape(-1).view(words_shape.dtype)]

        is_row = ids < self.shape[0]
        (words,) = Transfer(self.position, read_on_host, 1, (words_shape,)).bind(jnp.where(is_row, ids, 0))
        rows = _from_words(words, self.dtype).reshape(shape)
        return jnp.where(jnp.expand_dims(is_row, range(1, len(shape))), rows, jnp.zeros((), self.dtype))

    def write(self, ids: jax.Array, rows: jax.Array, add: bool) -> None:
        """Sets the rows `ids` to `rows`, or with `add` adds to them. It skips an id that means no row."""
        self._check_writeable()
        shape, dtype = rows.shape, rows.dtype

        def write_on_host(journal: Journal, ids: np.ndarray, words: np.ndarray) -> list[np.ndarray]:
            entries = np.flatnonzero(ids < self.shape[0])
            ids, rows = ids.take(entries), words.view(dtype).reshape(shape).take(entries, 0)
            journal.write(*(_summed(ids, rows) if add else (ids, rows)), add)
            return []

        Transfer(self.position, write_on_host, 2, ()).bind(ids, _to_words(rows))

    def _check_writeable(self) -> None:
        """Raises if the array is read-only, or if a write would change another array too."""
        if not self.is_writeable:
            raise ValueError(
                f"{self.name} is a read-only array, and `offload` updates it in place. Copy it with "
                "`np.array`, or open its file with the mode 'r+'."
            )
        if self.shares_with is not None:
            raise ValueError(
                f"{self.name} shares its memory or its file with {name_of(self.shares_with)!r}, and "
                "`offload` updates it in place, which would change both. Copy one with `np.array`. To tie "
                "two tables, pass one and look it up twice."
            )


def _summed(ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each id once, with the sum of its rows. Half precision is summed in float32."""
    if np.diff(np.sort(ids)).all():  # as in an optimizer's update
        return ids, rows
    distinct, places = np.unique(ids, return_inverse=True)
    is_half = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    sums = np.zeros((len(distinct), *rows.shape[1:]), np.float32 if is_half else rows.dtype)
    # `add.at` is several times faster on vectors of one dtype.
    width = sums[0].size
    indices = places[:, None] * width + np.arange(width)
    np.add.at(sums.ravel(), indices.ravel(), rows.ravel().astype(sums.dtype))
    return distinct, sums


def _to_words(rows: jax.Array) -> jax.Array:
    """Returns the bits of `rows` as a vector of *words*, which are numbers of 32 bits at most.

    A callback may run on a thread that lacks the caller's `enable_x64`, where JAX would round wider numbers.
    """
    if jnp.iscomplexobj(rows):
        rows = jnp.stack([rows.real, rows.imag], -1)
    if rows.dtype.itemsize > 4:
        rows = jax.lax.bitcast_convert_type(rows, jnp.uint32)
    return rows.ravel()


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undoes `_to_words` for rows of `dtype`, but leaves the result a vector."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = _from_words(words, jnp.finfo(dtype).dtype).reshape(-1, 2).T
        return jax.lax.complex(real, imaginary)
    if dtype.itemsize > 4:
        return jax.lax.bitcast_convert_type(words.reshape(-1, 2), dtype)
    return words
