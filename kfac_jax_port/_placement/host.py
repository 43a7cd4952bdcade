"""Arrays in the host's memory."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import compute_on


def on_host(array: Any) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetched(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Device) if on_host(array) else array


def in_memory_of(table: jax.Array, fn: Callable[..., jax.Array], *args: Any, fetch: bool) -> jax.Array:
    """`fn(table, *args)` in the table's memory. With `fetch`, the result comes to the device."""
    if not on_host(table):
        return fn(table, *args)
    host = jax.memory.Space.Host
    decorator: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)  # renamed after JAX 0.10
    run = decorator(fn, compute_type="device_host", out_memory_spaces=host)
    result = jax.jit(run)(table, *jax.device_put(args, host))
    return jax.device_put(result, jax.memory.Space.Device) if fetch else result
