"""Making replicas take the same branch.

Each computes a replicated value for itself, and a GPU's sums differ by rounding. A replica that entered a
branch alone would wait for ever at its first collective.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._tracing import Program


def on_any_replica(flags: jax.Array, program: Program) -> jax.Array:
    """Which of the replicated `flags` are true on some device of this run."""
    mesh = placement.mesh_of(flags)
    if mesh.empty and program.axis_name is None and jax.device_count() > 1:
        return _over_the_batch(flags, program)
    several = [axis for axis in mesh.axis_names if mesh.shape[axis] > 1]
    if unmapped := tuple(axis for axis in several if axis not in mesh.manual_axes):
        flags = jax.shard_map(
            lambda own: _any(own, unmapped),
            mesh=mesh,
            in_specs=jax.P(),
            out_specs=jax.P(),
            axis_names=frozenset(unmapped),
        )(flags)
    # Along another mapped axis the devices may have runs of their own, unless the type rules that out.
    shared = [axis for axis in several if axis in mesh.manual_axes and placement.tracks_variance(axis)]
    shared = [axis for axis in shared if axis not in placement.varying_axes(flags)]
    mapped = tuple(dict.fromkeys([*placement.axis_names(program.axis_name), *shared]))
    return _any(flags, mapped) if mapped else flags


def _over_the_batch(flags: jax.Array, program: Program) -> jax.Array:
    """No type shows the mesh of `in_shardings`. But a sum over the examples spans their devices."""
    batch = (value for value in program.body.inputs if "batch" in value.origins and not value.is_mutable)
    arrays = [program.arguments[x] for x in batch if x.shape and jnp.issubdtype(x.aval.dtype, jnp.number)]
    if not (arrays := [x for x in arrays if x.size]):
        return flags
    longest = max(arrays, key=len)
    ones = (longest[(slice(None), *[0] * (longest.ndim - 1))] != 0) + 1  # or twos
    return jnp.where(flags[..., None], ones, 0).sum(-1) > 0


def _any(flags: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    # With the device's number in it, the compiler cannot take the sum for one of equal terms.
    return jax.lax.psum(jnp.where(flags, jax.lax.axis_index(axes) + 1, 0), axes) > 0
