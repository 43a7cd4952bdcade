"""`schedule` inside Keras, where `fit` may say how long the run is."""

import math
from typing import Any

import jax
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
        """Sets the length, or 0 for none; the step at which it begins; and the length of an epoch."""
        self.numbers.assign(self._numbers(steps, start, steps_per_epoch))

    def value(self) -> tuple[Schedule, jax.Array]:
        """The schedule, and the steps of an epoch: infinite if the data does not repeat."""
        steps, scale, start, steps_per_epoch = self.numbers.value
        return Schedule(steps, scale, start), steps_per_epoch

    def __call__(self, step: Any) -> jax.Array:
        return self.value()[0](keras.ops.convert_to_tensor(step))

    def get_config(self) -> dict[str, Any]:
        """As in Keras."""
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
        optimizer, epochs = self.model.optimizer, self.params["epochs"]
        self._first_step, batches = int(optimizer.iterations), self.params["steps"] or 0
        epoch = batches / (optimizer.gradient_accumulation_steps or 1)
        steps_per_epoch = max(epoch, 1) if epoch and epochs > 1 and self._repeats else math.inf
        if epoch and not self._may_stop_early:
            start = self._first_step - int(self._initial_epoch * epoch)
            self._schedule.plan(math.ceil(epochs * epoch), start, steps_per_epoch)
        else:
            self._schedule.plan(0, 0, steps_per_epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._repeats and not self.params["steps"] and epoch == self._initial_epoch + 1:
            self._schedule.plan(0, 0, max(int(self.model.optimizer.iterations) - self._first_step, 1))
