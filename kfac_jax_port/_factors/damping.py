"""From all blocks' factors to their damped inverses, in units in which no scale can overflow."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors import algebra as factors
from kfac_jax_port._factors.buckets import Buckets, Layout, concatenate, for_each_row, once, pick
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
    rows: jax.Array | None = None  # if those two and `input` are sums, of how many terms
    input_mean: jax.Array | None = None  # the mean eigenvalue of an input factor that the rule applies itself


class Sides(NamedTuple):
    """The inverses of factors that were divided by their mean eigenvalues, and then damped."""

    input: jax.Array | None
    output: jax.Array


class Inverses(NamedTuple):
    """What a step needs of the factors. From `input_mean` on, each field has a number for every group."""

    sides: dict[str, Sides]  # by stack
    scales: Buckets  # for each feature: the mean square that it counts as having, over the mean of all
    whitening: Buckets  # and what the square of its gradient counts for
    input_mean: jax.Array
    output_mean: jax.Array
    shift: jax.Array  # what damping adds to the input factor's diagonal, times `scales`
    feature_mean: jax.Array


class Damping(NamedTuple):
    relative: Any
    absolute: Any
    normalize: bool


@dataclasses.dataclass
class Declared:
    """All measured stacks' factors. In a flat vector like `ones`, a stack's groups start at its offset."""

    stacks: Mapping[str, Factors]
    offsets: Mapping[str, int]
    features: Layout
    ones: np.ndarray

    @functools.cached_property
    def sides(self) -> dict[tuple[str, int], jax.Array]:
        return {
            (name, i): x for name, own in self.stacks.items() for i, x in enumerate(own[:2]) if x is not None
        }

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(self.sides, lambda name: self.offsets[name[0]], _SLACK, cubic=True)

    def flat(self, value: Callable[[Factors], Any], default: float) -> jax.Array:
        """Of a number for each stack or each of its groups, or None."""
        parts, end = [], 0
        for name, own in sorted(self.stacks.items(), key=lambda item: self.offsets[item[0]]):
            found: Any = default if (given := value(own)) is None else given
            start = self.offsets[name]
            parts += [default * self.ones[end:start]] * (start > end)
            end = start + len(own.output)
            parts.append(found.astype(self.ones.dtype) if np.ndim(found) else found * self.ones[start:end])
        return concatenate(parts + [default * self.ones[end:]] * (end < len(self.ones)))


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
    on_input = settings.INPUT_DAMPING if normalize else settings.TEXTBOOK_INPUT_DAMPING
    on_output = declared.flat(
        lambda own: own.output_damping if normalize else settings.TEXTBOOK_OUTPUT_DAMPING, 0
    )
    shift = has_input * absolute + relative * declared.flat(lambda own: on_input * (own.input is not None), 0)

    scaled = {(name, int(declared.stacks[name].input is None)) for name in features.places if normalize}
    shares = {
        name: features.take(scales, name[0]) if name in scaled else jnp.ones(side.shape[:2], side.dtype)
        for name, side in declared.sides.items()
    }
    groups, is_output = np.concatenate(layout.groups), np.concatenate(layout.constant(lambda name: name[1]))
    table = jnp.stack([shift, jnp.zeros_like(shift), relative * on_output, absolute], axis=1).reshape(-1, 2)
    terms = zip(layout.diagonals.join(shares), layout.cut(pick(table, 2 * groups + is_output)), strict=True)
    return [(share * own[:, :1] + own[:, 1:]).astype(share.dtype) for share, own in terms], shift


def with_features(declared: Declared, old: Inverses) -> tuple[Inverses, Buckets]:
    """`old` with what needs no inversion; and each feature's scale for damping, over the mean square of all.

    That mean would drown a feature in smaller units. But one that is rare, constant or learned may be far
    larger in a later batch, so it counts as at least 1.
    """
    layout, rows = declared.features, declared.flat(lambda own: own.rows, 1)
    stacks, units = {name: declared.stacks[name] for name in layout.places}, []
    found, scales, whitening = [], list(old.scales), list(old.whitening)
    every = zip(
        layout.join({name: own.squares for name, own in stacks.items()}),
        layout.join({name: own.deviations for name, own in stacks.items() if own.deviations is not None}),
        layout.by_row(factors.ratio(jnp.ones_like(rows), rows)),
        layout.constant(
            lambda name: (
                layout.places[name].shape[1],
                stacks[name].deviations is None,
                stacks[name].input is None,
            ),
            rows.dtype,
        ),
        strict=True,
    )
    for index, (squares, deviations, over, constants) in enumerate(every):
        (lengths, is_alike, is_output), dtype = constants.T[..., None], squares.dtype
        mean, inside = (
            (squares.sum(1) * over)[:, None] / lengths,
            jnp.arange(squares.shape[1]) < lengths.astype(np.int32),
        )
        squares, deviations, unit = (
            squares * over[:, None],
            deviations * over[:, None],
            jnp.where(mean == 0, 1, mean),
        )
        own = jnp.maximum(settings.OWN_SCALE * squares, deviations**2 <= settings.RARE_FEATURE * squares)
        found.append((jnp.where((own < mean) & (is_alike == 0), own / unit, 1) * inside).astype(dtype))
        units.append(unit[:, 0])
        if is_output.any():  # with no input factor, the features' own sizes whiten
            sizes = jnp.maximum(
                squares / unit + inside * (mean == 0), settings.INPUT_DAMPING * found[-1]
            ).astype(dtype)
            scales[index] = jnp.where(is_output > 0, sizes, scales[index])
            whitening[index] = jnp.where(
                is_output > 0, factors.ratio(jnp.ones_like(sizes), sizes), whitening[index]
            )
    return old._replace(
        scales=scales, whitening=whitening, feature_mean=layout.by_group(units, old.feature_mean)
    ), found
