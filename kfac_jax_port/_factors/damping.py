"""From all blocks' factors to their damped inverses, in units in which no scale can overflow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors import algebra as factors
from kfac_jax_port._factors.buckets import Buckets, for_each_row, once, pick
from kfac_jax_port._factors.declared import Declared, Factors, Inverses, Sides
from kfac_jax_port._factors.inversion import invert_all


class Damping(NamedTuple):
    relative: Any
    absolute: Any
    normalize: bool


def inverted(
    declared: Declared, scales: Buckets, old: Inverses, damping: Damping
) -> tuple[Inverses, jax.Array]:
    """The new inverses, and the number of groups that keep their `old` ones because they failed."""
    layout, features, sides, ones = declared.layout, declared.features, declared.sides, declared.ones
    buckets, rows = layout.join(sides), declared.flat(lambda own: own.rows, 1)
    diagonals = [*map(factors.diagonal, buckets)]
    lengths = np.concatenate(layout.constant(lambda name: sides[name].shape[1], ones.dtype))
    means = for_each_row(lambda x: x.sum(1), diagonals) / lengths
    given = declared.flat(lambda own: own.input_mean, 0)
    input_mean = factors.ratio(layout.by_group([means], given, lambda name: name[1] == 0), rows)
    output_mean = layout.by_group([means], ones, lambda name: name[1] == 1)
    input_mean, output_mean = (jnp.where(mean == 0, 1, mean) for mean in (input_mean, output_mean))

    added, shift = _added(declared, input_mean, output_mean, scales, damping)
    units = layout.cut(jnp.stack([jnp.where(means == 0, 1, means), means == 0], axis=1))
    units = [unit.astype(bucket.dtype) for unit, bucket in zip(units, buckets, strict=True)]
    # A zero factor becomes the identity.
    damped = [
        x / unit[:, :1] + unit[:, 1:] + more for x, unit, more in zip(diagonals, units, added, strict=True)
    ]
    buckets = invert_all(buckets, [unit[:, 0] for unit in units], damped)

    diagonals = [*map(factors.diagonal, buckets)]
    whitening = features.join(
        {n: layout.diagonals.take(diagonals, (n, 0)) for n in features.places if (n, 0) in sides}
    )
    failed = layout.any_by_group(~for_each_row(lambda x: jnp.isfinite(x.sum(1)), diagonals), len(ones))
    numbers = {"input_mean": input_mean, "output_mean": output_mean, "shift": shift}
    good = once(~failed & jnp.isfinite(jnp.stack([*numbers.values()])).all(0) & (output_mean > 0))

    def kept(name: str) -> Sides:
        new = Sides._make(layout.take(buckets, (name, i)) if (name, i) in sides else None for i in (0, 1))
        start = declared.offsets[name]
        return factors.where_groups(
            jax.lax.slice_in_dim(good, start, start + len(new.output)), new, old.sides[name]
        )

    wanted = features.by_row(good & (declared.flat(lambda own: own.input is not None, 0) > 0))
    return old._replace(
        sides={name: kept(name) for name in declared.stacks},
        scales=[*map(factors.where_groups, wanted, scales, old.scales)],
        whitening=[*map(factors.where_groups, wanted, whitening, old.whitening)],
        **{name: jnp.where(good, new, getattr(old, name)) for name, new in numbers.items()},
    ), jnp.sum(~good, dtype=jnp.int32)


def _added(
    declared: Declared, input_mean: jax.Array, output_mean: jax.Array, scales: Buckets, damping: Damping
) -> tuple[Buckets, jax.Array]:
    """What damping adds to the standardized factors' diagonals, and `Inverses.shift`."""
    layout, features, (relative, absolute, normalize) = declared.layout, declared.features, damping
    # In these units the trace-norm π rule adds the same amount to both factors.
    has_input = declared.flat(lambda own: own.input is not None or own.input_mean is not None, 0) > 0
    absolute = absolute / input_mean / output_mean
    absolute = jnp.where(has_input, factors.root(absolute), absolute)

    def on_input(own: Factors) -> float:
        return (own.input is not None) * (
            settings.INPUT_DAMPING if normalize else settings.TEXTBOOK_INPUT_DAMPING
        )

    on_output = declared.flat(
        lambda own: own.output_damping if normalize else settings.TEXTBOOK_OUTPUT_DAMPING, 0
    )
    shift = has_input * absolute + relative * declared.flat(on_input, 0)

    scaled = {(name, int(declared.stacks[name].input is None)) for name in features.places if normalize}
    shares = {
        name: features.take(scales, name[0]) if name in scaled else jnp.ones(side.shape[:2], side.dtype)
        for name, side in declared.sides.items()
    }
    groups, is_output = np.concatenate(layout.groups), np.concatenate(layout.constant(lambda name: name[1]))
    table = jnp.stack([shift, jnp.zeros_like(shift), relative * on_output, absolute], axis=1).reshape(-1, 2)
    terms = zip(layout.diagonals.join(shares), layout.cut(pick(table, 2 * groups + is_output)), strict=True)
    return [(share * own[:, :1] + own[:, 1:]).astype(share.dtype) for share, own in terms], shift
