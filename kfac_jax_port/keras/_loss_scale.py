"""Keras's dynamic loss scaling around K-FAC, as `compile` sets it up under `mixed_float16`."""

from typing import Any

import jax
import jax.numpy as jnp
import keras


@keras.saving.register_keras_serializable("kfac_jax_port")
class LossScaling(keras.optimizers.LossScaleOptimizer):
    """The class that a `LossScaleOptimizer` takes on when it wraps K-FAC.

    Only the gradient's backward pass is scaled, so that the factors never depend on the scale. The
    curvature's pass starts from the root of each example's weight, which is far from float16's underflow.
    """

    def adjust(self, is_finite: jax.Array) -> None:
        """Halves the scale after an overflow, and doubles it after enough steps without one."""
        streak = jnp.where(is_finite, self.step_counter.value + 1, 0)
        grows = streak == self.dynamic_growth_steps
        self.step_counter.assign(jnp.where(grows, 0, streak))
        self.dynamic_scale.assign(self.dynamic_scale.value * jnp.where(is_finite, 1 + grows, 0.5))
        self._iterations.assign_add(1)  # so that an optimizer which cannot load this state says so

    def diagnostics(self, *, every_step: bool = True) -> dict[str, Any]:
        """Returns K-FAC's diagnostics, in which a batch that overflowed is one of the `skipped_steps`."""
        return self.inner_optimizer.diagnostics(every_step=every_step)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        """Passes the exclusions on to the optimizer inside."""
        self.inner_optimizer.exclude_from_weight_decay(*args, **kwargs)

    def set_weights(self, weights: list[Any]) -> None:
        """Takes the values of another such optimizer's `variables`."""
        self.inner_optimizer.set_weights(weights[len(self._variables) :])
        super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        """Writes the scale's variables alone, as Keras goes on to store the optimizer inside."""
        for index, variable in enumerate(self._variables):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        """Reads the scale's variables, or K-FAC's, which a run without loss scaling has in their place."""
        if [store[key].shape for key in store.keys()] == [x.shape for x in self._variables]:  # noqa: SIM118
            super().set_weights([store[str(index)] for index in range(len(self._variables))])
        else:
            self.inner_optimizer.load_own_variables(store)
