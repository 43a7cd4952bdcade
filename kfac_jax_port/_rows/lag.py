"""How far a parameter's average lies behind it, in a form that an idle row keeps.

With `W_t` the total weight of the first `t` iterates, the average is `w − Σ W_(t−1)·Δ_t / W_t`. That sum
changes only where an update `Δ` does. `W` outgrows any float, so each row holds its sum in a unit of its own,
a power of two, and is converted when it next moves. No step passes over a table, and no conversion rounds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kfac_jax_port._rows.access import take_rows, write_rows


class Clock(NamedTuple):
    steps: jax.Array
    unit: jax.Array  # the exponent of the unit that the last update wrote in
    total: jax.Array  # `W` in that unit, and what rounding took from it: late in a run it grows by little

    def next_unit(self) -> tuple[jax.Array, jax.Array]:
        """The unit of the coming update, and `total` in it, which is below 1.

        They come from stored bits alone. Kernels that repeated any rounding might disagree on the unit.
        """
        info = jnp.finfo(self.total.dtype)
        bits = jax.lax.bitcast_convert_type(self.total[0], f"int{info.bits}")
        shift = jnp.maximum((bits >> info.nmant).astype(jnp.int32) + info.minexp, 0)
        return self.unit + shift, self.total * _power_of_two(-shift, self.total.dtype)

    def advanced(self, power: Any) -> "Clock":
        unit, (total, lost) = self.next_unit()
        growth = (jnp.asarray(power, total.dtype) + 1) / jnp.maximum(self.steps, 1).astype(total.dtype)
        added = jnp.where(self.steps == 0, 1, total * growth + lost)
        after = total + added
        return Clock(optax.safe_increment(self.steps), unit, jnp.stack([after, added - (after - total)]))


class Lag(NamedTuple):
    """One parameter's. A dense update converts all rows, and so writes `sums` alone."""

    sums: jax.Array  # `Σ W·Δ`, like the parameter
    units: jax.Array  # by row, that of its last row-sparse update
    streak: jax.Array  # the unit in which the last run of row-sparse updates began, and its last step

    def after_dense(self, clock: Clock, change: Any) -> "Lag":
        unit, total = clock.next_unit()
        sums = _converted(self.sums, self._units(clock, self.units), unit)
        return self._replace(sums=sums + (total[0] * change).astype(sums.dtype))

    def after_rows(self, clock: Clock, ids: jax.Array, change: jax.Array, distinct: bool) -> "Lag":
        unit, total = clock.next_unit()
        change = total[0] * change
        # The barrier and the maximum put the read before the write, or the compiler would copy `units`.
        units = jax.lax.optimization_barrier(take_rows(self.units, ids))
        rows = _converted(take_rows(self.sums, ids), self._units(clock, units), unit)
        if distinct:
            sums = write_rows(self.sums, ids, rows + change, add=False)
        else:  # the repeats of an id all write the same row
            sums = write_rows(write_rows(self.sums, ids, rows, add=False), ids, change, add=True)
        units = write_rows(self.units, ids, jnp.maximum(units, unit), add=False)
        return Lag(sums, units, jnp.stack([self._least_unit(clock), optax.safe_increment(clock.steps)]))

    def value(self, clock: Clock) -> jax.Array:
        """The parameter less its average."""
        sums = _converted(self.sums, self._units(clock, self.units), clock.unit)
        return sums / jnp.where(clock.steps == 0, 1, clock.total[0]).astype(sums.dtype)

    def _least_unit(self, clock: Clock) -> jax.Array:
        """That of the last dense update."""
        return jnp.where(self.streak[1] == clock.steps, self.streak[0], clock.unit)

    def _units(self, clock: Clock, stored: jax.Array) -> jax.Array:
        return jnp.maximum(stored, self._least_unit(clock))


def _converted(rows: jax.Array, units: jax.Array, unit: jax.Array) -> jax.Array:
    factors = _power_of_two(units - unit, jnp.finfo(rows.dtype).dtype)
    return rows * jnp.expand_dims(factors, range(units.ndim, rows.ndim))


def _power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exact, which `exp2` is not; and 0 below the type's range."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(exponent + 1 - info.minexp, 0).astype(f"int{info.bits}")
    return jax.lax.bitcast_convert_type(biased << info.nmant, dtype)
