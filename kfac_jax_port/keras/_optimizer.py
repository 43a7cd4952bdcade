"""`kfac` behind the interface of a Keras optimizer."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from kfac_jax_port._optimizer.accumulate import accumulate
from kfac_jax_port._optimizer.diagnostics import diagnostics
from kfac_jax_port._optimizer.rates import Schedule, schedule
from kfac_jax_port._optimizer.transforms import kfac
from kfac_jax_port._rows.lazy import lazy
from kfac_jax_port._rows.norm import global_norm
from kfac_jax_port._trees import Leaves, PyTree
from kfac_jax_port.keras._average import Average
from kfac_jax_port.keras._schedule import Untuned
from kfac_jax_port.keras._state import State, unique

_NOT_OURS = {"loss_fn", "example_batch", "example_params", "has_aux", "axis_name", "weight_decay"}
_OURS = inspect.signature(kfac).parameters.keys() - _NOT_OURS
_MISFIT = (
    "The stored optimizer state is not K-FAC's for these trainable weights and options, or this optimizer is "
    "not built. To resume a run, compile the model as it was and call `optimizer.build(trainable_variables)`."
)


def check_backend() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"Keras's backend is {backend!r}, but K-FAC reads the model's JAX program. Set the environment "
            "variable KERAS_BACKEND=jax before Keras is imported."
        )


@keras.saving.register_keras_serializable("kfac_jax_port")
class Optimizer(keras.optimizers.Optimizer):
    """K-FAC, for the `compile` of a `kfac_jax_port.keras.Model`.

    Its state is made at the first step, as that depends on how the model uses its weights. `save`,
    `save_weights` and the checkpoint callbacks store it. Import this package before `load_model`.
    As with any optimizer, `save` leaves out dropout's random state, so a resumed run draws other masks.

    Args:
        learning_rate: By default, `schedule` for the length of each call of `fit`, which also gives
            `steps_per_epoch` if it has several epochs. `initial_epoch` goes on from the middle. The length
            is unknown if the data has none, with an `EarlyStopping` callback, and in `train_on_batch`; then
            set `use_ema`. If `fit` has a `steps_per_epoch` of its own, the data is not taken to repeat.
            Else as for `kfac`: a float, `schedule(steps)`, or one from `keras.optimizers.schedules`.
        scale: That of the default schedule. To fine-tune, give 0.1 and `steps_per_epoch=None`.
        **options: Those of `kfac` from `momentum` on, but for `has_aux`, `example_params` and `axis_name`;
            and those of every Keras optimizer, such as `use_ema` and `gradient_accumulation_steps`.
            Options by parameter go by the paths that `Model.describe` shows.
            `use_ema` costs a table's rows in the batch alone, unless `ema_overwrite_frequency` is set. So a
            row that you assign within an epoch enters the average as if it had changed at its last lookup.
            Under `mixed_float16`, set `loss_scale_factor` and compile with `auto_scale_loss=False`.
    """

    def __init__(self, learning_rate: Any = None, *, scale: float = 1.0, **options: Any) -> None:
        check_backend()
        if learning_rate is not None and scale != 1:
            raise ValueError(
                f"`scale` is {scale}, but only applies without a `learning_rate`. Give one of them."
            )
        rate = schedule(scale=scale) if learning_rate is None else learning_rate
        if isinstance(rate, Schedule):
            learning_rate = Untuned(rate.steps, rate.scale, follows_fit=learning_rate is None)
        is_schedule = isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule)
        if callable(learning_rate) and not is_schedule:
            raise TypeError(
                f"`learning_rate` is {learning_rate!r}, which Keras cannot schedule or save. Pass a float, "
                "`kfac_jax_port.schedule`, a schedule from `keras.optimizers.schedules`, or nothing."
            )
        ours = {name: options.pop(name) for name in _OURS & options.keys()}
        super().__init__(learning_rate, **options)
        self._kfac: Any = functools.partial(kfac, **ours)  # in which Keras does not wrap the options' dicts
        self._state, self._has_model = State(), False
        kfac(learning_rate, lambda *_: 0.0, None, **ours)  # refuses a bad option now

    @property
    def variables(self) -> list[keras.Variable]:
        """Keras's own, and then the arrays of K-FAC's state."""
        return [*self._fixed_variables, *self._state.variables]

    @property
    def _fixed_variables(self) -> list[keras.Variable]:
        """Those that do not depend on a batch."""
        return [*super().variables, *([self._untuned.numbers] if self._untuned else [])]

    @property
    def _untuned(self) -> Untuned | None:
        rate = getattr(self, "_learning_rate", None)
        return rate if isinstance(rate, Untuned) else None

    def diagnostics(self, *, every_step: bool = True) -> dict[str, Any]:
        """`kfac_jax_port.diagnostics` of its state. In a callback, reach it as `self.model.optimizer`."""
        if self._state.structure is None:
            raise ValueError("The optimizer has taken no step since it was made or loaded. Ask after one.")
        return diagnostics(self._state.value(), every_step=every_step)

    def build(self, variables: list[keras.Variable]) -> None:
        """Keras calls it."""
        if not self._has_model:
            self.apply()
        if self.built:
            return
        if scales := [x.path for x in variables if getattr(x, "overwrite_with_gradient", False)]:
            raise ValueError(f"{scales[0]!r} is a float8 scale, which K-FAC does not train. Use bfloat16.")
        super().build(variables)
        self._state.names = unique([variable.path for variable in variables])
        self._average_steps = [
            self.add_variable(x.shape[:1], dtype="int32", name=f"average_steps_{index}")
            for index, x in enumerate(variables if self.use_ema else ())
        ]

    def apply(self, *_: Any, **__: Any) -> NoReturn:
        """Refused: gradients alone are not enough."""
        raise TypeError(
            "K-FAC needs the model and the batch, so pass this optimizer to the `compile` of a "
            "`kfac_jax_port.keras.Model`, such as `Model(model.inputs, model.outputs)`, and keep its "
            "`train_step`. No other optimizer may wrap it: under `mixed_float16`, set its "
            "`loss_scale_factor` and compile with `auto_scale_loss=False`."
        )

    def _options(self) -> dict[str, Any]:
        """Those for `kfac`. `exclude_from_weight_decay` becomes a mask, which unlike itself is saved."""
        options, decays = self._kfac.keywords, list(map(self._use_weight_decay, self._trainable_variables))
        if all(decays):
            return options
        if options.get("mask") is not None:
            raise ValueError("The optimizer has both a `mask` and `exclude_from_weight_decay`. Use one.")
        return options | {"mask": dict(zip(self._state.names, decays, strict=True))}

    def _start(self, loss_fn: Callable[..., Any], weights: Leaves, batch: PyTree) -> Callable[..., Any]:
        """Makes the state, and gives one model's update. `weights` holds the frozen ones too."""
        shapes = jax.eval_shape(lambda x: x, weights)
        options: Any = self._options() | {"weight_decay": self.weight_decay or 0.0, "example_params": shapes}

        def update(*args: Any, pace: dict[str, Any], **extra_args: Any) -> Any:  # callbacks set the pace
            return kfac(loss_fn=loss_fn, example_batch=batch, **pace | options).update(*args, **extra_args)

        tx: Any = optax.GradientTransformationExtraArgs(kfac(0.0, loss_fn, batch, **options).init, update)
        tx = optax.chain(self._clipping(), tx)
        tx = accumulate(tx, self.gradient_accumulation_steps) if self.gradient_accumulation_steps else tx
        self._state.settle(tx.init({name: weights[name] for name in self._state.names}))
        return tx.update

    def _clipping(self) -> optax.GradientTransformation:
        def by_own_norm(gradient: Any) -> Any:
            return gradient * (self.clipnorm / jnp.maximum(global_norm(gradient), self.clipnorm))

        if self.clipnorm:
            return optax.stateless(lambda grads, _: {name: by_own_norm(x) for name, x in grads.items()})
        if self.global_clipnorm:
            return lazy(optax.clip_by_global_norm(self.global_clipnorm))
        return lazy(optax.clip(self.clipvalue)) if self.clipvalue else optax.identity()

    def _get_current_learning_rate(self) -> Any:
        """Keras would count microbatches, and `schedule` counts steps."""
        return self._untuned(self.iterations) if self._untuned else super()._get_current_learning_rate()

    def _pace(self) -> dict[str, Any]:
        """The arguments of `kfac` that are read from variables on each step."""
        if self._untuned is None:
            return {"learning_rate": keras.ops.convert_to_tensor(self.learning_rate)}
        rate, steps_per_epoch = self._untuned.value()
        forgets = self._untuned.follows_fit and self._kfac.keywords.get("normalize", True)
        return {"learning_rate": rate, "steps_per_epoch": steps_per_epoch if forgets else None}

    def _step(self, update: Callable[..., Any], grads: Leaves, weights: Leaves, batch: PyTree) -> list[Any]:
        """The next trained weights. It assigns its own variables, so it belongs in a `StatelessScope`."""
        trained = {name: weights[name] for name in self._state.names}
        if self.loss_scale_factor:
            grads = {name: gradient / self.loss_scale_factor for name, gradient in grads.items()}
        updates, state = update(
            grads,
            self._state.value(),
            trained,
            batch=batch,
            all_params=weights,
            pace=self._pace(),
        )
        self._state.assign(state)
        moved, results = optax.apply_updates(trained, updates), []
        for index, (name, variable) in enumerate(zip(trained, self._trainable_variables, strict=True)):
            weight, change = moved[name], updates[name]
            if variable.constraint is not None:
                weight = variable.constraint(weight)
            if variable.constraint is not None or self.ema_overwrite_frequency:  # which move every row
                change = weight - trained[name]
            results.append(self._with_average(index, weight, change) if self.use_ema else weight)
        self._iterations.assign_add(1)
        return results

    def _with_average(self, index: int, weight: jax.Array, change: Any) -> jax.Array:
        values, steps = self._averages[index], self._average_steps[index]
        average = Average(values.value, steps.value).after(
            weight, change, self._iterations.value, self.ema_momentum, self.iterations == 0
        )
        values.assign(average.values)
        steps.assign(average.steps)
        if every := self.ema_overwrite_frequency:
            return jnp.where((self.iterations + 1) % every == 0, average.values, weight)
        return weight

    def _catch_up(self) -> None:
        """Brings the averages of idle rows up to date."""
        for index, steps in enumerate(self._average_steps if self.built else ()):
            now = self._iterations.value
            if now and (steps.value == now).all():  # Keras reads the averages several times in a row
                continue
            values, weight = self._averages[index], self._trainable_variables[index]
            values.assign(Average(values.value, steps.value).now(weight.value, now, self.ema_momentum))
            steps.assign(jnp.full_like(steps.value, now))

    @property
    def _model_variables_moving_average(self) -> list[keras.Variable]:
        """Where Keras reads the averages."""
        self._catch_up()
        return self._averages

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, variables: list[keras.Variable]) -> None:
        self._averages = variables

    def finalize_variable_values(self, var_list: list[keras.Variable]) -> None:
        """As in Keras."""
        super().finalize_variable_values(var_list)
        for average in self._averages if self.use_ema else ():
            average.assign(jnp.copy(average.value))  # an array that a weight shares could not be donated

    def set_weights(self, weights: list[Any]) -> None:
        """As in Keras: the values of another such optimizer's `variables`, once that has taken a step."""
        own = self._fixed_variables
        if not self._state.fits(weights[len(own) :]):
            raise ValueError(_MISFIT)
        for variable, weight in zip(own, weights, strict=False):
            variable.assign(weight)
        self._state.open(weights[len(own) :])

    def save_own_variables(self, store: Any) -> None:
        """Keras calls it."""
        self._catch_up()  # on loading, Keras may read the averages before it has the weights
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls it. Like Keras's optimizers, this one passes over another's state with a warning."""
        stored = [store[str(index)] for index in range(len(store.keys()))]
        if self._state.fits(stored[len(self._fixed_variables) :]):
            self.set_weights(stored)
        elif stored and np.any(stored[0]):  # the steps that it took
            warnings.warn(f"{_MISFIT} The model's weights are loaded without it.", stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        """As in Keras."""
        return super().get_config() | self._options()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        """As in Keras."""
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))
