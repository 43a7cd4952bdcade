"""How much each iterate weighs in an average: by a constant momentum, or by a power of its step.

A row's mark says how many iterates its stored average holds. From the mark, a weighting finds the share of
all later ones. An idle row had one value in those, so they are folded in at once.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike


class Weighting(Protocol):
    """The weights of the iterates up to one step."""

    @property
    def mark(self) -> jax.Array:
        """The mark of a row whose average holds all of these iterates."""

    def folded(self, values: jax.Array, marks: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns the average of all the iterates, if each of `rows` has had its value since its mark."""


class Exponential(NamedTuple):
    """Keras's average: the first iterate, and then `momentum · average + (1 − momentum) · iterate`.

    A mark is a number of steps.
    """

    steps: jax.Array
    momentum: float

    @property
    def mark(self) -> jax.Array:
        return self.steps

    def folded(self, values: jax.Array, marks: jax.Array, rows: jax.Array) -> jax.Array:
        idle = (self.steps - marks).astype(values.dtype)
        log_momentum = jnp.log1p(jnp.asarray(self.momentum - 1, values.dtype))
        share = jnp.where(idle > 0, -jnp.expm1(idle * log_momentum), 0)
        return jnp.where(_by_row(marks == 0, rows), rows, _towards(values, rows, share, self.steps))


class Clock(NamedTuple):
    """The total weight `W` of the iterates so far. It outgrows any float, so it has a unit, a power of two.

    A mark is a pair, the exponent of that unit and `W` in it.
    """

    steps: jax.Array
    unit: jax.Array  # the exponent
    total: jax.Array  # `W` in that unit, and what rounding took from it: late in a run it grows by little
    last_mark: jax.Array  # the mark of one step before

    @property
    def mark(self) -> jax.Array:
        return jnp.stack([self.unit.astype(self.total.dtype), self.total[0]])

    def weight_at(self, marks: jax.Array) -> jax.Array:
        """Returns `W` at each of the marks, in the present unit. The conversion does not round."""
        return marks[..., 1] * _power_of_two(marks[..., 0].astype(jnp.int32) - self.unit, marks.dtype)

    def advanced(self, power: ArrayLike) -> "Clock":
        """Returns the clock after one more step, whose iterate has the share `(power + 1) / (t + power)`."""
        # The unit comes from stored bits alone. Kernels that repeated any rounding might disagree on it.
        info = jnp.finfo(self.total.dtype)
        bits = jax.lax.bitcast_convert_type(self.total[0], f"int{info.bits}")
        shift = jnp.maximum((bits >> info.nmant).astype(jnp.int32) + info.minexp, 0)
        total, lost = self.total * _power_of_two(-shift, self.total.dtype)
        growth = (jnp.asarray(power, total.dtype) + 1) / jnp.maximum(self.steps, 1).astype(total.dtype)
        added = jnp.where(self.steps == 0, 1, total * growth + lost)
        after = total + added
        both = jnp.stack([after, added - (after - total)])
        return Clock(optax.safe_increment(self.steps), self.unit + shift, both, self.mark)


class Polynomial(NamedTuple):
    """`track_average`'s weighting of one parameter.

    A stored 0 says that an entry has no average yet, so that zeros are the state of whatever a parameter
    gains. An average of 0 is stored as the smallest normal number. A row whose mark has the weight −1 is one
    that `migrate` took from the first format: it holds `W` times the parameter less its average.
    """

    clock: Clock
    whole_mark: jax.Array  # of the last dense update, which visits all rows and writes none of their marks

    @property
    def mark(self) -> jax.Array:
        return self.clock.mark

    def folded(self, values: jax.Array, marks: jax.Array, rows: jax.Array) -> jax.Array:
        clock, info = self.clock, jnp.finfo(values.dtype)
        weights, least = clock.weight_at(marks), clock.weight_at(self.whole_mark)
        weights = jnp.where(self.whole_mark[1] > 0, jnp.maximum(weights, least), weights)
        inverse = 1 / jnp.where(clock.steps == 0, 1, clock.total[0])  # a division would be another kernel
        share, kept = ((x * inverse).astype(info.dtype) for x in (clock.total[0] - weights, weights))
        kept, average = _by_row(kept, rows), _towards(self.decoded(values), rows, share, clock.steps)
        average = jnp.where((kept > 0) & (values != 0), average, rows + jnp.minimum(kept, 0) * values)
        return jnp.where(average == 0, info.tiny, average)

    @staticmethod
    def decoded(values: jax.Array) -> jax.Array:
        """Returns the averages that stored `values` stand for."""
        return jnp.where(values == jnp.finfo(values.dtype).tiny, 0, values)


def _by_row(numbers: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(numbers, range(numbers.ndim, rows.ndim))


def _towards(values: jax.Array, rows: jax.Array, share: jax.Array, steps: jax.Array) -> jax.Array:
    """Returns `values + share · (rows − values)`, rounded without bias.

    Late in a run the change is less than the last digit of `values`, and plain rounding would drop it on
    each step. So an offset below half a digit is added, which the golden ratio spreads over the steps.
    """
    change = _by_row(share, rows) * (rows - values)
    if jnp.iscomplexobj(values):
        return values + change
    info = jnp.finfo(values.dtype)
    bits = jax.lax.bitcast_convert_type(jnp.abs(values) * (1 - info.epsneg), f"int{info.bits}")
    digit = jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, values.dtype) * info.eps
    phase = (steps.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 16).astype(values.dtype)
    return values + (change + ((phase + 0.5) / 2**16 - 0.5) * digit)


def _power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Exact, which `exp2` is not; and 0 below the type's range."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(exponent + 1 - info.minexp, 0).astype(f"int{info.bits}")
    return jax.lax.bitcast_convert_type(biased << info.nmant, dtype)
