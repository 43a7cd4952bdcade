"""Reading and making arrays on the host, shard by shard, so that no process needs room for a whole table.

Where an array spans processes, all of them must call these functions, on the same arrays in the same order.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

Index = tuple[slice, ...]  # a slice for each axis, with its start and its stop
Places = tuple[slice | np.ndarray, ...]  # an `Index` in which one axis may list its places instead

_PIECE = 2**20  # entries that are sent to the other processes at a time


def spans_processes(array: Any) -> bool:
    """Says whether some of the array's devices belong to other processes."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns read-only zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def pieces(array: Any) -> Iterator[tuple[Index, np.ndarray]]:
    """Yields all of an array to every process, a few rows at a time and in their order."""
    if not _is_split(array):
        whole = np.asarray(array)
        yield from _cut(_bounded((), whole.shape), whole)
        return
    holders: dict[tuple[tuple[int, int], ...], int] = {}  # by shard, the first process that has it
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders.setdefault(_key(index, array.shape), device.process_index)
    local = {_key(shard.index, array.shape): shard for shard in array.addressable_shards}
    for key, holder in sorted(holders.items()):
        index, is_holder = tuple(slice(*ends) for ends in key), holder == jax.process_index()
        values = np.asarray(local[key].data) if key in local else blank(_shape(index), array.dtype)
        for where, piece in _cut(index, values):
            yield where, _broadcast(piece, is_holder) if spans_processes(array) else piece


def moved(
    array: Any, axis: int, destinations: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[Places, np.ndarray]]:
    """Yields the array's `pieces` for `overwritten`, with the `destinations` of their places along `axis`."""
    for index, piece in pieces(array):
        yield (*index[:axis], destinations(np.r_[index[axis]]), *index[axis + 1 :]), piece


def overwritten(base: Any, parts: Iterable[tuple[Places, np.ndarray]], sharding: Sharding | None) -> Any:
    """Returns a copy of `base` with each part written at its places. A process makes only its own shards.

    Places out of range are passed over. With no `sharding`, the result is a NumPy array.
    """
    shape = base.shape
    if sharding is None:
        shards = {_key((), shape): np.array(to_host(base), order="C")}
    elif isinstance(base, jax.Array) and base.sharding == sharding:
        shards = {_key(x.index, shape): np.array(x.data) for x in base.addressable_shards}
    else:
        base, indices = to_host(base), sharding.addressable_devices_indices_map(shape).values()
        shards = {_key(index, shape): np.array(base[index], order="C") for index in indices}
    for places, values in parts:
        for key, shard in shards.items():
            overlaps = [_overlap(along, *ends) for along, ends in zip(places, key, strict=True)]
            shard[tuple(x for x, _ in overlaps)] = values[tuple(x for _, x in overlaps)]
    if sharding is None:
        return shards.popitem()[1]
    dtype = jax.dtypes.canonicalize_dtype(base.dtype)  # for a process that has no shard
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[_key(index, shape)], dtype)


def to_host(array: Any) -> np.ndarray:
    """Returns the whole array as NumPy's, even if other processes hold parts of it."""
    if spans_processes(array) and _is_split(array):
        return overwritten(blank(array.shape, array.dtype), pieces(array), None)
    return np.asarray(array)


def to_devices(array: Any, sharding: Sharding | None) -> jax.Array:
    """Does what `jax.device_put` does, also between any devices of several processes.

    Given a host's array for several processes, `device_put` would gather every one's copy to compare them.
    """
    if (
        sharding is None
        or (sharding.is_fully_addressable and not spans_processes(array))
        or (isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set)
    ):
        return jax.device_put(array, sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):  # which NumPy cannot hold
        bits = to_devices(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return overwritten(blank(array.shape, array.dtype), pieces(array), sharding)


def map_shards(convert: Callable[[np.ndarray, Index], np.ndarray], array: Any, axes: int = 1) -> Any:
    """Returns `convert(values, index)` of each shard as one array, which is sharded alike.

    The first `axes` axes of the result are the array's, and `index` says where the values lie along them.
    `convert` sees all of the other axes, and may change them.
    """
    if not (_is_split(array) and isinstance(array.sharding, NamedSharding)):
        return convert(to_host(array), _bounded((), np.shape(array))[:axes])
    sharding = array.sharding.update(spec=PartitionSpec(*tuple(array.sharding.spec)[:axes]))
    shards = {_key(x.index, array.shape): x for x in jax.device_put(array, sharding).addressable_shards}
    results = {
        key[:axes]: convert(np.asarray(shard.data), _bounded(shard.index, array.shape)[:axes])
        for key, shard in shards.items()
    }
    shape = (*array.shape[:axes], *next(iter(results.values())).shape[axes:])
    return jax.make_array_from_callback(shape, sharding, lambda index: results[_key(index, shape)[:axes]])


def _is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_replicated


def _key(index: Any, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """Returns the start and the stop along each axis, as slices have no hash before Python 3.12."""
    return tuple((x.start, x.stop) for x in _bounded(index, shape))


def _bounded(index: Any, shape: tuple[int, ...]) -> Index:
    """Gives each slice its start and its stop. An empty `index` stands for the whole array."""
    slices = index or [slice(None)] * len(shape)
    return tuple(slice(*x.indices(length)[:2]) for x, length in zip(slices, shape, strict=True))


def _shape(index: Index) -> tuple[int, ...]:
    return tuple(x.stop - x.start for x in index)


def _cut(index: Index, values: np.ndarray) -> Iterator[tuple[Index, np.ndarray]]:
    """Yields `values`, which lie at `index`, in runs of rows that have about `_PIECE` entries."""
    if not index:
        yield index, values
    elif values.size:
        first, rows = index[0].start, max(_PIECE // math.prod(values.shape[1:]), 1)
        for start in range(0, len(values), rows):
            piece = values[start : start + rows]
            yield (slice(first + start, first + start + len(piece)), *index[1:]), piece


def _broadcast(piece: np.ndarray, is_holder: bool) -> np.ndarray:
    """Returns the holder's piece. It travels as bytes, since JAX adds the other processes' zeros to it."""
    sent = np.ascontiguousarray(piece).view(np.uint8)
    return multihost_utils.broadcast_one_to_all(sent, is_holder).view(piece.dtype)


def _overlap(places: slice | np.ndarray, start: int, stop: int) -> tuple[Any, Any]:
    """Along one axis, returns where a part and the shard from `start` to `stop` overlap, in each of them."""
    if isinstance(places, slice):
        first = max(places.start, start)
        end = max(min(places.stop, stop), first)
        return slice(first - start, end - start), slice(first - places.start, end - places.start)
    inside = np.flatnonzero((places >= start) & (places < stop))
    return places[inside] - start, inside
