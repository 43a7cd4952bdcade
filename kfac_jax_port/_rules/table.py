"""Tables: counts for the input factor, and a step whose cost follows the batch and not the vocabulary."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port import _settings as settings
from kfac_jax_port._curvature import Activations, Block, Outputs, lookups
from kfac_jax_port._curvature.requests import KRONECKER
from kfac_jax_port._factors.buckets import concatenate, gathered, once, pick
from kfac_jax_port._factors.declared import Factors
from kfac_jax_port._rows import Pack
from kfac_jax_port._rules import row_state
from kfac_jax_port._rules.base import Context, Direction, Gradients, Leaves, MeasuredRule


class TableMoments(NamedTuple):
    output: jax.Array  # Σ gᵀg
    rows: jax.Array  # lookups, or bags
    total: jax.Array  # of the squared weights
    entries: jax.Array  # that have a weight


class LookupState(NamedTuple):
    rows: Leaves  # by table: see `row_state`


class Table(MeasuredRule):
    """Its gradient is the packs, and its direction a list of each table's rows and their scales."""

    title, kinds, is_packed, has_input = "table", (KRONECKER,), True, False

    def suits(self) -> bool:
        return super().suits() and self.block.is_table

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes[1]

    def takes_row_sparse(self) -> bool:
        return self.block.by_rows

    def init(self, params: Leaves) -> LookupState:
        def zeros(block: Block) -> jax.Array:
            shape = block.shape[1], len(row_state.Row._fields)
            return placement.row_zeros(params[block.name], shape, block.dtype, block.by_rows)

        return LookupState({block.name: zeros(block) for block in self.blocks})

    def no_statistics(self) -> TableMoments:
        return TableMoments(self.zeros(self.block.factor_shapes[1]), *[self.zeros()] * 3)

    def observe(self, activations: Activations, outputs: Outputs) -> TableMoments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        terms = (lookups.input_totals(use, activations.taps, live, self.block.dtype) for use, live in uses)
        return TableMoments(outputs.moment, *activations.total(terms))

    def factors(self, statistics: TableMoments) -> tuple[jax.Array, jax.Array]:
        """Of the input factor they hold the mean eigenvalue alone. `fisher` uses the Kronecker rule."""
        lengths = np.array([block.shape[1] for block in self.blocks], self.block.dtype)
        return factors.ratio(statistics.total, statistics.rows * lengths), statistics.output

    def declare(self, statistics: TableMoments) -> Factors:
        mean, output = self.factors(statistics)
        return Factors(None, output, settings.TABLE_OUTPUT_DAMPING, input_mean=mean)

    def scale(self, block: Block, normalize: bool) -> float:
        return 1 / (block.gain * (settings.HEAD_SCALE if block.role else 1)) if normalize else 1.0

    def label(self) -> str:
        return super().label() + f", {self.block.role}" * bool(self.block.role)

    def gradient(self, gradients: Gradients) -> list[Pack]:
        return gradients.packs

    def squares(self, gradient: list[Pack]) -> tuple[jax.Array, None]:
        places = {block.name: place for place, block in enumerate(self.blocks)}
        owners = np.concatenate([_owners(pack, places) for pack in gradient])
        tiles = pick(concatenate([*map(_tile_sums, gradient)]), np.flatnonzero(owners >= 0))
        squares = gathered(tiles, owners[owners >= 0], self.groups).sum(1, keepdims=True)
        return squares.astype(self.block.dtype), None

    def steps(self, matrix: list[tuple[jax.Array, jax.Array]], scales: jax.Array, context: Context) -> Leaves:
        steps, own = dict[str, Any](), jnp.unstack(self.part(scales))
        for block, (rows, by_row), scale in zip(self.blocks, matrix, own, strict=True):
            step, merged = rows * (by_row * scale)[:, None], context.gradients.merged.get(block.name)
            steps |= {block.name: step.reshape(merged.rows.shape)} if merged else block.unfold(step[None])
        return steps

    @classmethod
    def directions(
        cls, stacks: Sequence[Self], matrices: Leaves, states: Leaves, context: Context
    ) -> list[tuple[Direction, Any]]:
        places = {block.name: i for i, block in enumerate(b for stack in stacks for b in stack.blocks)}
        kept = {name: rows for stack in stacks for name, rows in states[stack.name].rows.items()}
        steps, merged = dict[str, Any](), context.gradients.merged
        numbers: Any = 0
        for pack in context.gradients.packs:
            owners, looked_up = _owners(pack, places), context.gradients.looked_up
            counts = [jnp.where(context.live[name], looked_up[name].counts, 0) for name in pack.names]
            lookups = pack.total([own.astype(pack.rows[0].dtype) for own in counts])
            (rows, scales, stored), own = pack.on_each_device(
                functools.partial(_step, stacks, owners, context), row_state.read(pack, kept, merged), lookups
            )
            kept |= row_state.written(pack, stored, kept, merged, context.finite)
            numbers += jnp.where(np.isin(np.arange(len(places)), owners), own, 0)
            steps |= zip(pack.names, zip(rows, scales, strict=True), strict=True)

        def result(stack: Table, numbers: jax.Array) -> tuple[Direction, LookupState]:
            squares, *means = jnp.unstack(numbers)
            direction = Direction([steps[block.name] for block in stack.blocks], squares, None, *means)
            return direction, LookupState({block.name: kept[block.name] for block in stack.blocks})

        return [*map(result, stacks, jax.lax.split(numbers, [stack.groups for stack in stacks], 1))]


def _owners(pack: Pack, places: Mapping[str, int]) -> np.ndarray:
    """The place of each tile's table, or -1."""
    return np.array([places.get(name, -1) for name in pack.names])[pack.tiling.owners]


def _tile_sums(pack: Pack) -> jax.Array:
    return pack.on_each_device(lambda own: (None, own.across_devices(own.sums)))[1]


def _step(
    stacks: Sequence[Table], owners: np.ndarray, context: Context, pack: Pack, stored: Any, lookups: jax.Array
) -> tuple[tuple[list[jax.Array], ...], jax.Array]:
    """By table, `∇ G⁻¹`, its rows' scales and what they keep; and the numbers of a `Direction`."""
    owning, tiling = [stack for stack in stacks for _ in stack.blocks], pack.tiling

    def times_inverse(tiles: jax.Array, span: slice) -> jax.Array:
        stack = owning[owners[span][0]]
        inverses = context.inverses.sides[stack.name].output
        return factors.right(tiles, pick(inverses, owners[span] + stacks[0].offset - stack.offset))

    # A GPU's compiler would repeat the read in kernels that may follow the write, and so copy each table's.
    stored = jax.lax.optimization_barrier(tiling.tiled(tiling.join(stored)))
    half, lookups = pack.map_tiles(times_inverse), tiling.tiled(lookups)
    scales, stored, numbers = _row_scales(stacks, pack, owners, half.squares, lookups, stored, context)
    by_row = tiling.split(once(scales.astype(stored.dtype)).ravel())
    return (half.tables(), by_row, tiling.split(jax.lax.collapse(stored, 0, 2))), numbers


def _row_scales(
    stacks: Sequence[Table],
    pack: Pack,
    owners: np.ndarray,
    squares: jax.Array,
    lookups: jax.Array,
    stored: Any,
    context: Context,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What each row of `∇ G⁻¹` is multiplied by and what it keeps, and the numbers of a `Direction`.

    A number for each slot, such as that row's squared norm in `squares`, has the shape `(tiles, tile)`.
    """
    normalize, damping, dtype = context.options.normalize, context.options.damping, squares.dtype
    inverses, history, blocks = context.inverses, context.history, [b for s in stacks for b in s.blocks]
    rows, weight, entries = (concatenate([context.statistics[s.name][i] for s in stacks]) for i in (1, 2, 3))

    def part(flat: jax.Array) -> jax.Array:
        return jax.lax.slice_in_dim(flat, stacks[0].offset, stacks[0].offset + len(blocks))

    def spread(*by_table: jax.Array) -> Any:
        return jax.lax.split(pick(jnp.stack(by_table, axis=1).astype(dtype), owners), [1] * len(by_table), 1)

    def totals(*by_slot: jax.Array) -> Any:
        by_tile = pack.across_devices(jnp.stack([x.sum(1) for x in by_slot], axis=1))
        return jnp.unstack(gathered(by_tile, owners, len(blocks)).sum(1), axis=1)

    def kept(**new: jax.Array) -> jax.Array:
        return jnp.where(visited[..., None], row_state.encoded(old._replace(**new), steps), stored)

    # What one lookup adds to a count: 1, or in a bag the mean squared weight.
    one = jnp.where(entries > 0, factors.ratio(weight, entries), 1)
    added = damping * (settings.PRIOR_LOOKUPS if normalize else settings.TEXTBOOK_LOOKUPS) * one
    added += part(inverses.shift * inverses.input_mean) * rows
    # A bag's learned weights grow while the table steps, like a layer's learned input.
    is_learned, width = np.array([(not block.reads_data, block.shape[2]) for block in blocks], dtype).T
    trace = jnp.maximum(
        jnp.where(weight > 0, factors.ratio(weight, rows), 1), settings.LEAST_INPUT * is_learned
    )
    gain = trace / width if normalize else jnp.where(rows > 0, rows, 1) / part(inverses.output_mean)
    one, added, gain, clip = spread(one, added, gain, part(context.clips))

    visited = context.finite & (pack.squares > 0)  # a row with no gradient is padding
    if normalize:  # a penalty, or an earlier microbatch, gives a gradient without a lookup
        lookups = jnp.where(lookups > 0, lookups, one)
    lookups = jnp.where(visited, lookups, 0)
    steps, loss = context.steps + 1, row_state.log_decay(dtype)
    old, grown = row_state.decoded(stored, steps), row_state.unit(steps, dtype)
    total = old.count + lookups * grown
    average = total / grown * (jnp.expm1(loss) / jnp.expm1(loss * steps.astype(dtype)))
    recent = jnp.maximum(average, lookups)
    count = jnp.where(damping > 0, recent, average) + added
    count = jnp.where(count > 0, count, one)
    if not normalize:
        (length,) = totals(squares * (gain / count) ** 2)
        return gain / count, kept(count=total), jnp.stack([length, 0 * length, 0 * length])

    squares = jnp.where(visited, squares * clip**2, 0)
    # Many lookups that agree add up to more than their noise, so rows with few say most about a single one.
    each = visited / jnp.maximum(lookups / one, 1)
    sums, weights, held = totals(squares * each * each, each, visited.astype(dtype))
    fresh, last, share = factors.ratio(sums, weights), part(history.typical_direction), part(context.share)
    lookup_square = factors.blend(last, fresh, jnp.where(last > 0, share, 1), fresh > 0)
    squares = factors.ratio(squares, *spread(lookup_square))

    # A row's size ages by its visits. By steps, a rare row would forget its last click before the next.
    size, visits = jnp.where(old.visits > 0, old.size, 1), old.visits + 1
    own = jnp.minimum(squares * each, settings.CLIP**2 * jnp.maximum(size, 1))
    size += (own - size) / jnp.minimum(visits + settings.PRIOR_VISITS, settings.MEMORY)

    weights = jnp.where(visited, factors.ratio(one, size * count), 0)
    changes = squares * weights * gain
    rms = factors.root(factors.ratio(*totals(changes), held))
    typical = factors.running_rms(part(history.typical_step), rms, share)
    times = part(context.fade * context.clips) * factors.inverse_root(lookup_square)
    usual, times = spread(typical**2, times)
    # A row that a share `p` of the batches hold steps `1/√p` times as far, as it does under Adam.
    reach = jnp.clip(factors.ratio(recent, average), 1, settings.MOST_REACH**2)
    # Where one lookup in a thousand is a click, its row rightly steps 30 times as far as the others.
    scales = factors.ratio(weights * reach, jnp.maximum(usual, changes / settings.CLIP**2))
    length = totals(squares * scales)[0] * part(context.fade) ** 2
    row = kept(count=total, visits=visits, size=size)
    return factors.root(scales) * times, row, jnp.stack([length, typical, lookup_square])
