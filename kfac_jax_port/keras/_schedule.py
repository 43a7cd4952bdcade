"""`schedule` inside Keras, where `fit` may say how long the run is."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kfac_jax_port._optimizer.rates import Schedule


@keras.saving.register_keras_serializable("kfac_jax_port")
class Untuned(keras.optimizers.schedules.LearningRateSchedule):
    """A `Schedule` as Keras's kind of schedule. Its numbers are a variable, so that they compile nothing.

    Args:
        steps: As in `Schedule`.
        scale: As in `Schedule`.
        follows_fit: Whether each call of `fit` sets the length, and that of an epoch.
    """

    def __init__(self, steps: float, scale: float, follows_fit: bool) -> None:
        self.steps, self.scale, self.follows_fit = float(steps), float(scale), follows_fit
        self.numbers = keras.Variable(
            self._numbers(self.steps), dtype="float32", trainable=False, name="schedule", autocast=False
        )

    def _numbers(self, steps: float, start: float = 0.0, steps_per_epoch: float = math.inf) -> list[float]:
        return [steps, self.scale, start, steps_per_epoch]

    def plan(self, steps: float, start: float = 0.0, steps_per_epoch: float = math.inf) -> None:
        """Sets the length, or 0 for none; the batches that came before it; and the length of an epoch."""
        self.numbers.assign(self._numbers(steps, start, steps_per_epoch))

    def skip(self, is_skipped: jax.Array) -> None:
        """Moves on by a batch that the optimizer does not count, so that the rate still ends with the run."""
        steps, scale, start, steps_per_epoch = self.numbers.value
        self.numbers.assign(jnp.stack([steps, scale, start - (is_skipped & (steps > 0)), steps_per_epoch]))

    def position(self, batches: jax.Array, batches_per_step: int) -> jax.Array:
        """Returns the steps since its start, when the optimizer has counted so many batches."""
        return (batches - self.numbers.value[2].astype(batches.dtype)) // batches_per_step

    def value(self, start: Any = 0) -> tuple[Schedule, jax.Array]:
        """Returns the schedule from step `start`, and an epoch's steps: infinite if no data repeats."""
        steps, scale, _, steps_per_epoch = self.numbers.value
        return Schedule(steps, scale, start), steps_per_epoch

    def __call__(self, position: Any) -> jax.Array:
        return self.value()[0](keras.ops.convert_to_tensor(position))

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make this schedule again."""
        return {"steps": self.steps, "scale": self.scale, "follows_fit": self.follows_fit}


class FitLength(keras.callbacks.Callback):
    """Tells an `Untuned` schedule what one call of `fit` will do.

    Args:
        schedule: The optimizer's.
        initial_epoch: As given to `fit`.
        may_stop_early: Whether `epochs` is only a limit.
        repeats: Whether each epoch is a pass over the same data.
    """

    def __init__(self, schedule: Untuned, initial_epoch: int, may_stop_early: bool, repeats: bool) -> None:
        super().__init__()
        self._schedule, self._initial_epoch = schedule, initial_epoch
        self._may_stop_early, self._repeats = may_stop_early, repeats

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self._first_step = int(self._optimizer.iterations)
        epochs, batches = self.params["epochs"], self.params["steps"] or 0
        epoch = batches / (self._optimizer.gradient_accumulation_steps or 1)
        steps_per_epoch = max(epoch, 1) if epoch and epochs > 1 and self._repeats else math.inf
        if epoch and not self._may_stop_early:
            start = int(self._optimizer._iterations) - self._initial_epoch * batches
            self._schedule.plan(math.ceil(epochs * epoch), start, steps_per_epoch)
        else:
            self._schedule.plan(0, 0, steps_per_epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._repeats and not self.params["steps"] and epoch == self._initial_epoch + 1:
            self._schedule.plan(0, 0, max(int(self._optimizer.iterations) - self._first_step, 1))
