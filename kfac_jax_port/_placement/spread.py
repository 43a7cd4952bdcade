"""Arrays with one entry for each lookup, of which every device holds an equal share."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kfac_jax_port._placement.shardings import mesh_of
from kfac_jax_port._trees import PyTree, Split, is_array


@dataclasses.dataclass(frozen=True)
class Spread:
    """The shares go to all devices of a mesh, whichever of its axes split the batch.

    Its methods belong inside `auto_sharded`. With no mesh, they do what one device would.
    """

    mesh: Any = None

    @classmethod
    def of(cls, *trees: PyTree) -> "Spread":
        """Inside `shard_map` there is none: the arrays are one device's already."""
        mesh = mesh_of([leaf for leaf in jax.tree.leaves(trees) if is_array(leaf)])
        if mesh.size <= 1 or mesh.manual_axes or jax.sharding.get_abstract_mesh().manual_axes:
            return cls()
        return cls(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto)))

    def __bool__(self) -> bool:
        return self.mesh is not None

    @property
    def devices(self) -> int:
        return self.mesh.size if self else 1

    @property
    def axes(self) -> tuple[Hashable, ...]:
        return self.mesh.axis_names if self else ()

    def padded(self, length: int) -> int:
        return length + -length % self.devices

    def pad(self, array: jax.Array, fill: Any = 0) -> jax.Array:
        gaps = [(0, -len(array) % self.devices, 0), *[(0, 0, 0)] * (array.ndim - 1)]
        return jax.lax.pad(array, np.array(fill, array.dtype), gaps) if gaps[0][1] else array

    def place(self, array: jax.Array) -> jax.Array:
        """Tells the compiler, if the length allows equal shares."""
        if not self or len(array) % self.devices:
            return array
        spec = PartitionSpec(self.axes, *[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1))
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))

    def join(self, arrays: Sequence[jax.Array], fill: Any = 0) -> jax.Array:
        """Each device joins its own shares. End to end, most entries would have to move to another."""
        if len(arrays) == 1 or not self:
            return jax.lax.concatenate(arrays, 0) if arrays[1:] else self.pad(arrays[0], fill)
        return jax.lax.collapse(
            jax.lax.concatenate([self._shares(self.pad(x, fill)) for x in arrays], 1), 0, 2
        )

    def split(self, joined: jax.Array, lengths: Sequence[int]) -> list[jax.Array]:
        """Undoes `join`."""
        if not self:
            return list(jax.lax.split(joined, lengths))
        parts = jax.lax.split(self._shares(joined), [self.padded(n) // self.devices for n in lengths], 1)
        return [jax.lax.collapse(part, 0, 2)[:n] for part, n in zip(parts, lengths, strict=True)]

    def cumsum(self, array: jax.Array) -> jax.Array:
        """Of a vector. The compiler would gather it."""
        if not self:
            return jnp.cumsum(array, dtype=array.dtype)
        own = jnp.cumsum(self._shares(self.place(self.pad(array))), 1, array.dtype)
        return (own + (jnp.cumsum(own[:, -1], dtype=array.dtype) - own[:, -1])[:, None]).ravel()[: len(array)]

    def map(self, fn: Callable[..., tuple[PyTree, PyTree]], *shared_out: PyTree) -> tuple[PyTree, PyTree]:
        """Runs `fn` on each device's shares. It gives that device's results, and some that all agree on."""
        if not self:
            return fn(*shared_out)

        def on_shares(arrays: Split) -> tuple[PyTree, PyTree]:
            return fn(
                *jax.tree.map(
                    lambda x: x if isinstance(x, jax.Array) else jnp.zeros(x.shape, x.dtype), arrays.join()
                )
            )

        # JAX 0.11's compiler crashes on an empty operand, so only its shape goes in.
        given = jax.tree.map(lambda x: x if x.size else jax.ShapeDtypeStruct(x.shape, x.dtype), shared_out)
        own, same = PartitionSpec(self.axes), PartitionSpec()
        mapped = jax.shard_map(
            on_shares, mesh=self.mesh, in_specs=own, out_specs=(own, same), check_vma=False
        )
        return mapped(Split.of(given, lambda x: not isinstance(x, jax.ShapeDtypeStruct)))

    def total(self, value: Any) -> Any:
        """Inside `map`, the sum over the devices."""
        return jax.lax.psum(value, self.axes) if self else value

    def _shares(self, array: jax.Array) -> jax.Array:
        return jnp.reshape(array, (self.devices, len(array) // self.devices, *array.shape[1:]))
