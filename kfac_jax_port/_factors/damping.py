"""From all blocks' factors to their damped inverses, in units in which no scale can overflow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors import algebra as factors
from kfac_jax_port._factors.buckets import Buckets, Layout, for_each_row, pick
from kfac_jax_port._factors.inversion import invert_all

_SLACK = 2**22  # of a side cubed: padding that takes less time to invert, in a long run, than to compile


class Factors(NamedTuple):
    """What a rule declares of its stack's averaged statistics.

    Features are the entries of the input, or if that has no factor, those of the output.
    """

    input: jax.Array | None
    output: jax.Array
    output_damping: float
    squares: jax.Array | None = None  # each feature's mean square
    deviations: jax.Array | None = None  # its mean distance from its mean; None damps all features alike
    input_mean: jax.Array | None = None  # the mean eigenvalue of an input factor that the rule applies itself


class Sides(NamedTuple):
    """The inverses of factors that were divided by their mean eigenvalues, and then damped."""

    input: jax.Array | None
    output: jax.Array


class Inverses(NamedTuple):
    """What a step needs of the factors. From `input_mean` on, each field has a number for every group."""

    sides: dict[str, Sides]  # by stack
    scales: Buckets  # for each feature: the mean square that it counts as having, over `feature_mean`
    whitening: Buckets  # and what the square of its gradient counts for
    input_mean: jax.Array
    output_mean: jax.Array
    feature_mean: jax.Array
    shift: jax.Array  # what damping adds to the input factor's diagonal, times `scales`


def inverted(
    declared: Mapping[str, Factors],
    offsets: Mapping[str, int],
    features: Layout,
    old: Inverses,
    damping: Any,
    absolute_damping: Any,
    normalize: bool,
) -> tuple[Inverses, jax.Array]:
    """The new inverses, and the number of groups that keep their `old` ones because they failed."""
    sides = {(name, i): x for name, own in declared.items() for i, x in enumerate(own[:2]) if x is not None}
    layout = Layout.of(sides, lambda name: offsets[name[0]], _SLACK, cubic=True)
    buckets, ones = layout.join(sides), np.ones(old.shift.shape, old.shift.dtype)

    def by_stack(value: Any, default: Any) -> np.ndarray:
        flat = np.full(len(ones), default, ones.dtype)
        for name, own in declared.items():
            flat[offsets[name] : offsets[name] + len(own.output)] = value(own)
        return flat

    def cut(rows: jax.Array) -> list[jax.Array]:
        return list(jax.lax.split(rows, [*map(len, buckets)]))

    diagonals = [*map(factors.diagonal, buckets)]
    lengths = np.concatenate(layout.constant(lambda name: sides[name].shape[1], ones.dtype))
    means = for_each_row(lambda x: x.sum(1), diagonals) / lengths
    units = jnp.where(means == 0, 1, means)  # a zero factor becomes the identity
    input_mean, output_mean = (layout.by_group([units], ones, lambda x, i=i: x[1] == i) for i in (0, 1))
    for name, own in declared.items():
        if own.input_mean is not None:
            given = jnp.where(own.input_mean == 0, 1, own.input_mean).astype(ones.dtype)
            input_mean = jax.lax.dynamic_update_slice(input_mean, given, [offsets[name]])

    # In these units the trace-norm π rule adds the same amount to both factors.
    has_input = by_stack(lambda x: x.input is not None or x.input_mean is not None, 0) > 0
    absolute = absolute_damping / input_mean / output_mean
    absolute = jnp.where(has_input, factors.root(absolute), absolute)
    on_input = settings.INPUT_DAMPING if normalize else settings.TEXTBOOK_INPUT_DAMPING
    on_output = by_stack(lambda x: x.output_damping if normalize else settings.TEXTBOOK_OUTPUT_DAMPING, 0)
    shift = has_input * absolute + damping * by_stack(lambda x: on_input * (x.input is not None), 0)

    scales, multipliers, feature_mean = _feature_scales(declared, features, ones)
    scaled = {(name, int(declared[name].input is None)) for name in features.places if normalize}
    shares = {
        name: features.take(scales, name[0]) if name in scaled else np.ones(x.shape[:2], x.dtype)
        for name, x in sides.items()
    }
    rows, is_output = np.concatenate(layout.groups), np.concatenate(layout.constant(lambda x: x[1], bool))
    relative = jnp.where(is_output, damping * on_output[rows], pick(shift, rows))
    plain = is_output * pick(absolute, rows) + (means == 0)
    standardized, damped = [], []
    for bucket, diagonal, share, *numbers in zip(
        buckets, diagonals, layout.diagonals.join(shares), *map(cut, (units, relative, plain)), strict=True
    ):
        unit, times, plus = (x.astype(bucket.dtype)[:, None] for x in numbers)
        standardized.append(bucket / factors.per_group(unit, bucket))
        damped.append(diagonal / unit + times * share + plus)
    buckets = invert_all(standardized, damped)

    diagonals = [*map(factors.diagonal, buckets)]
    failed = layout.any_by_group(~jnp.isfinite(for_each_row(lambda x: (0 * x).sum(1), diagonals)), len(ones))
    numbers = [input_mean, output_mean, feature_mean, shift]
    good = ~failed & jnp.isfinite(jnp.stack(numbers)).all(0) & (output_mean > 0)
    new = {
        name: Sides(*(layout.take(buckets, (name, i)) if (name, i) in sides else None for i in (0, 1)))
        for name in declared
    }
    whitening = features.join(
        {name: layout.diagonals.take(diagonals, (name, 0)) for name in features.places if (name, 0) in sides}
    )
    for index, on_input in enumerate(features.constant(lambda name: (name, 0) in sides)):
        if not on_input.all():
            scales[index] = jnp.where(on_input[:, None], scales[index], multipliers[index])
            whitening[index] = jnp.where(on_input[:, None], whitening[index], 1 / multipliers[index])

    def kept(name: str) -> Sides:
        own = jax.lax.slice_in_dim(good, offsets[name], offsets[name] + len(new[name].output))
        return factors.where_groups(own, new[name], old.sides[name])

    return Inverses(
        {name: kept(name) for name in declared},
        [*map(factors.where_groups, features.by_row(good), scales, old.scales)],
        [*map(factors.where_groups, features.by_row(good), whitening, old.whitening)],
        *factors.where_groups(good, numbers, list(old[3:])),
    ), jnp.sum(~good, dtype=jnp.int32)


def _feature_scales(
    declared: Mapping[str, Factors], layout: Layout, ones: np.ndarray
) -> tuple[Buckets, Buckets, jax.Array]:
    """Each feature's scale for damping, and its mean square with a floor, over the mean of all; and that mean.

    That mean would drown a feature in smaller units. But one that is rare, constant or learned may be far
    larger in a later batch, so it counts as at least 1.
    """
    known = {name: declared[name].deviations for name in layout.places}
    scales, multipliers, units = [], [], []
    for squares, deviations, lengths, is_alike in zip(
        layout.join({name: declared[name].squares for name in layout.places}),
        layout.join({name: x for name, x in known.items() if x is not None}),
        layout.constant(lambda name: layout.places[name].shape[1], np.int32),
        layout.constant(lambda name: known[name] is None),
        strict=True,
    ):
        mean = (squares.sum(1) / lengths.astype(squares.dtype))[:, None]
        may_grow = deviations**2 <= settings.RARE_FEATURE * squares
        own, unit = jnp.maximum(settings.OWN_SCALE * squares, may_grow), jnp.where(mean == 0, 1, mean)
        scales.append(jnp.where((own < mean) & ~is_alike[:, None], own / unit, 1).astype(squares.dtype))
        multipliers.append(jnp.maximum(squares / unit + (mean == 0), settings.INPUT_DAMPING * scales[-1]))
        units.append(unit[:, 0])
    return scales, multipliers, layout.by_group(units, ones)
