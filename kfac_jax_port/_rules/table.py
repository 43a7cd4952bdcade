"""Tables: counts for the input factor, and a step whose cost follows the batch and not the vocabulary."""

from collections.abc import Callable, Hashable, Mapping, Sequence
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
from kfac_jax_port._factors.damping import Factors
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


class _Tables(NamedTuple):
    """Numbers that each table has one of, in the order of the stacks."""

    moments: TableMoments
    width: np.ndarray
    least_trace: np.ndarray  # of A
    part: Callable[[jax.Array], jax.Array]  # the tables' entries of a flat vector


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
        return 1 / block.gain if normalize else 1.0

    def gradient(self, gradients: Gradients) -> list[Pack]:
        return gradients.packs

    def squares(self, gradient: list[Pack]) -> tuple[jax.Array, None]:
        places = {block.name: place for place, block in enumerate(self.blocks)}
        owners = np.concatenate([_owners(pack, places) for pack in gradient])
        tiles = pick(concatenate([pack.sums for pack in gradient]), np.flatnonzero(owners >= 0))
        return gathered(tiles, owners[owners >= 0], self.groups).sum(1, keepdims=True).astype(
            self.block.dtype
        ), None

    def steps(self, matrix: list[tuple[jax.Array, jax.Array]], scales: jax.Array, context: Context) -> Leaves:
        steps: Leaves = {}
        for block, (rows, by_row), scale in zip(
            self.blocks, matrix, jnp.unstack(self.part(scales)), strict=True
        ):
            step, merged = rows * (by_row * scale)[:, None], context.gradients.merged.get(block.name)
            steps |= {block.name: step.reshape(merged.rows.shape)} if merged else block.unfold(step[None])
        return steps

    @classmethod
    def directions(
        cls, stacks: Sequence[Self], matrices: Leaves, states: Leaves, context: Context
    ) -> list[tuple[Direction, Any]]:
        blocks, first = [block for stack in stacks for block in stack.blocks], stacks[0].offset
        places, owning = {b.name: i for i, b in enumerate(blocks)}, [s for s in stacks for _ in s.blocks]
        tables = _Tables(
            TableMoments._make(
                [None, *(concatenate([context.statistics[s.name][i] for s in stacks]) for i in (1, 2, 3))]
            ),
            np.array([block.shape[2] for block in blocks], np.float32),
            # A bag's learned weights grow while the table steps, like a layer's learned input.
            settings.LEAST_INPUT * np.array([not block.reads_data for block in blocks], np.float32),
            lambda flat: jax.lax.slice_in_dim(flat, first, first + len(blocks)),
        )
        kept = {
            block.name: states[stack.name].rows[block.name]
            for block, stack in zip(blocks, owning, strict=True)
        }
        steps: Leaves = {}
        numbers: Any = 0
        for pack in context.gradients.packs:
            owners = _owners(pack, places)

            def times_inverse(tiles: jax.Array, span: slice, owners: np.ndarray = owners) -> jax.Array:
                stack = owning[owners[span][0]]
                inverses = context.inverses.sides[stack.name].output
                return factors.right(tiles, pick(inverses, owners[span] + first - stack.offset))

            half = pack.map_tiles(times_inverse)
            scales, row, own = _row_scales(
                pack,
                owners,
                half.squares,
                row_state.read(pack, kept, context.gradients.merged),
                tables,
                context,
            )
            kept |= row_state.written(pack, row, kept, context.gradients.merged, context.finite)
            numbers += jnp.where(np.isin(np.arange(len(blocks)), owners), own, 0)
            by_row = pack.tiling.split(once(scales.astype(half.squares.dtype)).ravel())
            steps |= zip(pack.names, zip(half.tables(), by_row, strict=True), strict=True)

        def result(stack: Table, numbers: jax.Array) -> tuple[Direction, LookupState]:
            squares, *means = jnp.unstack(numbers)
            direction = Direction([steps[block.name] for block in stack.blocks], squares, None, *means)
            return direction, LookupState({block.name: kept[block.name] for block in stack.blocks})

        return [*map(result, stacks, jax.lax.split(numbers, [stack.groups for stack in stacks], 1))]


def _owners(pack: Pack, places: Mapping[str, int]) -> np.ndarray:
    """The place of each tile's table, or -1."""
    return np.array([places.get(name, -1) for name in pack.names])[pack.tiling.owners]


def _row_scales(
    pack: Pack, owners: np.ndarray, squares: jax.Array, stored: jax.Array, tables: _Tables, context: Context
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What each row of `∇ G⁻¹` is multiplied by and what it keeps, and the numbers of a `Direction`.

    A number for each slot, such as that row's squared norm in `squares`, has the shape `(tiles, tile)`.
    """
    normalize, damping, dtype = context.options.normalize, context.options.damping, squares.dtype
    (_, rows, weight, entries), part, inverses, history = (
        tables.moments,
        tables.part,
        context.inverses,
        context.history,
    )

    def spread(*by_table: jax.Array) -> Any:
        return jax.lax.split(pick(jnp.stack(by_table, axis=1).astype(dtype), owners), [1] * len(by_table), 1)

    def totals(*by_slot: jax.Array) -> Any:
        return jnp.unstack(
            gathered(jnp.stack([x.sum(1) for x in by_slot], axis=1), owners, len(rows)).sum(1), axis=1
        )

    def kept(**new: jax.Array) -> jax.Array:
        return jnp.where(visited[..., None], row_state.encoded(old._replace(**new), steps), stored)

    unit = jnp.where(
        entries > 0, factors.ratio(weight, entries), 1
    )  # a lookup's count: 1, or in a bag its weight²
    prior = damping * (settings.PRIOR_LOOKUPS if normalize else settings.TEXTBOOK_LOOKUPS) * unit
    trace = jnp.maximum(jnp.where(weight > 0, factors.ratio(weight, rows), 1), tables.least_trace)  # of A
    gain = trace / tables.width if normalize else jnp.where(rows > 0, rows, 1) / part(inverses.output_mean)
    one, added, gain, clip = spread(
        unit, prior + part(inverses.shift * inverses.input_mean) * rows, gain, part(context.clips)
    )

    visited = context.finite & (pack.squares > 0)  # a row with no gradient is padding
    lookups = _lookups(pack, context)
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
    typical = factors.running_rms(
        part(history.typical_step), factors.root(factors.ratio(*totals(changes), held)), share
    )
    usual, times = spread(
        typical**2, part(context.fade * context.clips) * factors.inverse_root(lookup_square)
    )
    # A row that a share `p` of the batches hold steps `1/√p` times as far, as it does under Adam.
    reach = jnp.clip(factors.ratio(recent, average), 1, settings.MOST_REACH**2)
    # Where one lookup in a thousand is a click, its row rightly steps 30 times as far as the others.
    scales = factors.ratio(weights * reach, jnp.maximum(usual, changes / settings.CLIP**2))
    length = totals(squares * scales)[0] * part(context.fade) ** 2
    row = kept(count=total, visits=visits, size=size)
    return factors.root(scales) * times, row, jnp.stack([length, typical, lookup_square])


def _lookups(pack: Pack, context: Context) -> jax.Array:
    """Of each slot's row in this batch."""
    live = concatenate([context.live[name] for name in pack.names])
    counts = concatenate([context.gradients.looked_up[name].counts for name in pack.names])
    counts = jnp.where(live, counts, 0).astype(pack.squares.dtype)
    return pack.tiling.tiled(jax.ops.segment_sum(counts, pack.found, pack.tiling.edges[-1]))
