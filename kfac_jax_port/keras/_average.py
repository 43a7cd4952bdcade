"""`use_ema`: Keras's moving average of the weights, at the cost of the rows that move."""

from typing import Any

import jax
import jax.numpy as jnp
import keras

from kfac_jax_port._rows import Exponential, RowAverage, is_row_sparse, read_before
from kfac_jax_port.keras._state import sharding_of


class Average:
    """Keeps one weight's average in Keras variables, by the code of `track_average`.

    A row's average takes in the value that the row has held when that is about to change, or when Keras
    reads the averages. An assignment gives no notice, so the array that the last step left is kept until the
    next one begins. That costs no memory while it is still the weight's value.

    Attributes:
        values: The average, in float32 at least.
        steps: For each row, the number of steps that are in `values`.
    """

    def __init__(
        self, weight: keras.Variable, values: keras.Variable, steps: keras.Variable, momentum: float
    ) -> None:
        self.weight, self.values, self.steps, self._momentum = weight, values, steps, momentum
        self._held: jax.Array | None = None  # the weight as the last step left it
        self._unrounded: jax.Array | None = None  # `values` before Keras could pass them through the weight

    def before(self, update: Any, step: jax.Array, all_rows_move: bool) -> Any:
        """Brings the rows that `update` will move up to date. Apply the update that it returns."""
        average, weighting = self._read(), Exponential(step, self._momentum)
        if is_row_sparse(update) and not all_rows_move:
            rows, update = read_before(update, self.weight.value, update.ids)
            self._write(average.after_visiting(weighting, update.ids, rows))
        else:
            self._write(average.after_visiting_all(weighting, self.weight.value))
        return update

    def overwrite_if(self, is_due: jax.Array, step: jax.Array) -> None:
        """Sets the weight to its average, inside a compiled step."""

        def overwritten(carry: tuple[jax.Array, RowAverage, jax.Array]) -> Any:
            _, average, weight = carry
            average = average.after_visiting_all(Exponential(step, self._momentum), weight)
            return jnp.zeros_like(is_due), average, average.values.astype(weight.dtype)

        # A loop of one turn or none works in place, where a conditional may copy a table.
        start = is_due, self._read(), self.weight.value
        _, average, weight = jax.lax.while_loop(lambda carry: carry[0], overwritten, start)
        self._write(average)
        self.weight.assign(weight)

    def _read(self) -> RowAverage:
        return RowAverage(self.values.value, self.steps.value)

    def _write(self, average: RowAverage) -> None:
        self.values.assign(average.values)
        self.steps.assign(average.marks)

    def hold(self) -> None:
        """Notes the weight's array, once a compiled function has handed it back."""
        self._held = self.weight.value

    def release(self, step: jax.Array, trains: bool) -> None:
        """Takes in any assignment, before a compiled function uses up the weight's array."""
        if self._held is not None and self._held is not self.weight.value:
            self.catch_up(step)
        self._held = None
        if trains:
            self._undo_rounding()
            self._unrounded = None

    def forget(self) -> None:
        """Drops the arrays that were kept, as the variables now hold another run's."""
        self._held = self._unrounded = None

    def catch_up(self, step: jax.Array) -> None:
        """Brings all rows up to date."""
        self._undo_rounding()
        held, self._held = self._held, None
        if step and (self.steps.value == step).all():  # Keras reads the averages several times in a row
            return
        weight = self.weight.value if held is None or held.is_deleted() else held
        # Outside `jit`, each small operation would make an array as large as the table. The new marks
        # come from one number, so without their sharding every device would get all of them.
        shardings = RowAverage._make(map(sharding_of, (self.values, self.steps)))
        visit = jax.jit(_after_visiting_all, static_argnames="momentum", out_shardings=shardings)
        self._write(visit(self._read(), step, self._momentum, weight))

    def lend(self, step: jax.Array) -> keras.Variable:
        """Returns `values` up to date, for Keras to read or to swap with the weight."""
        self.catch_up(step)
        if self._unrounded is None and self.values.dtype != self.weight.dtype:
            self._unrounded = self.values.value
        return self.values

    def _undo_rounding(self) -> None:
        """`SwapEMAWeights` hands an average back in the weight's dtype, which would lose its slow changes."""
        if self._unrounded is not None and not self._unrounded.is_deleted():
            is_same = self.values.value == self._unrounded.astype(self.weight.dtype)
            self.values.assign(jnp.where(is_same, self._unrounded, self.values.value))


def _after_visiting_all(
    average: RowAverage, step: jax.Array, momentum: float, weight: jax.Array
) -> RowAverage:
    return average.after_visiting_all(Exponential(step, momentum), weight)
