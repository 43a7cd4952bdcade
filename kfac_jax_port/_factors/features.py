"""Each feature's own scale.

Damping by the mean square of all features would drown one in smaller units. But one that is rare, constant or
learned may be far larger in a later batch, so it counts as at least 1.
"""

import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors import algebra as factors
from kfac_jax_port._factors.buckets import Buckets
from kfac_jax_port._factors.declared import Declared, Inverses


def with_features(declared: Declared, old: Inverses) -> tuple[Inverses, Buckets]:
    """`old` with what needs no inversion; and the scales for damping, over the mean square of all."""
    layout, rows = declared.features, declared.flat(lambda own: own.rows, 1)
    stacks = {name: declared.stacks[name] for name in layout.places}
    every = zip(
        layout.join({name: own.squares for name, own in stacks.items()}),
        layout.join({name: own.deviations for name, own in stacks.items() if own.deviations is not None}),
        layout.by_row(factors.ratio(jnp.ones_like(rows), rows)[:, None]),
        layout.constant(lambda name: layout.places[name].shape[1:], np.int32),
        layout.constant(lambda name: [stacks[name].deviations is not None]),
        layout.constant(lambda name: [stacks[name].input is None]),
        strict=True,
    )
    found, units, scales, whitening = [], [], list(old.scales), list(old.whitening)
    for index, (sums, deviations, over, lengths, has_own_scales, is_output) in enumerate(every):
        over, inside = over.astype(sums.dtype), jnp.arange(sums.shape[1]) < lengths
        squares, mean = sums * over, sums.sum(1, keepdims=True) * over / lengths.astype(sums.dtype)
        may_grow = (deviations * over) ** 2 <= settings.RARE_FEATURE * squares
        own, unit = jnp.maximum(settings.OWN_SCALE * squares, may_grow), jnp.where(mean == 0, 1, mean)
        found.append(jnp.where((own < mean) & has_own_scales, own / unit, 1) * inside)
        units.append(unit[:, 0])
        if is_output.any():  # with no input factor, the features' own sizes whiten
            sizes = jnp.maximum(squares / unit + inside * (mean == 0), settings.INPUT_DAMPING * found[-1])
            scales[index] = jnp.where(is_output, sizes, scales[index])
            whitening[index] = jnp.where(is_output, factors.inverse_root(sizes) ** 2, whitening[index])
    mean = layout.by_group(units, old.feature_mean)
    return old._replace(scales=scales, whitening=whitening, feature_mean=mean), found
