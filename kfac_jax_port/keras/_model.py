"""A Keras model that shows its loss and its batch to K-FAC."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.models import Functional as KerasFunctional

from kfac_jax_port._optimizer.describe import Description, describe
from kfac_jax_port._tracing.gradient import sparse_value_and_grad
from kfac_jax_port._trees import Leaves, is_trainable
from kfac_jax_port.keras._losses import marked
from kfac_jax_port.keras._optimizer import Optimizer, check_backend
from kfac_jax_port.keras._schedule import FitLength
from kfac_jax_port.keras._state import PREFIX, unique


class _FirstBatch(Exception):
    """Carries a batch's shapes out of the step, in whichever way Keras has stacked or sliced it."""


@keras.saving.register_keras_serializable("kfac_jax_port")
class Model(keras.Model):
    """A `keras.Model` whose `compile` also takes a `kfac_jax_port.keras.Optimizer`.

    Subclass it, or give it inputs and outputs. With another optimizer it is an ordinary Keras model.

    A table that is only looked up gets row-sparse steps. A regularizer or a constraint on a table reads all
    of it, so prefer `weight_decay`. Keras's `MeanSquaredError` and its binary, categorical and sparse
    cross-entropies get the sampled Fisher, whether `compile` names them or `compute_loss` calls such an
    object. Any other loss gets the empirical one. The step is compiled even under `run_eagerly`.

    Examples:
        >>> ids = keras.Input((), dtype="int32")
        >>> model = Model(ids, keras.layers.Embedding(9, 1, name="items")(ids))
        >>> model.compile(Optimizer(), loss="mse")
        >>> first, last = model.fit(jnp.arange(4), jnp.ones(4), epochs=2, verbose=0).history["loss"]
        >>> last < first, model.describe(jnp.arange(4), jnp.ones(4))["items/embeddings"].gradient
        (True, 'row-sparse')
    """

    train_function: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        check_backend()
        if cls is Model and _is_functional(args, kwargs):
            cls = Functional
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not _is_functional(args, kwargs):
            super().__init__(*args, **kwargs)
            return
        # Keras would make a subclass functional by changing all of its ancestors, and so this one too.
        for cls in (x for x in type(self).__mro__ if Model in x.__bases__ and x is not Functional):
            cls.__bases__ = tuple(Functional if base is Model else base for base in cls.__bases__)
        Functional.__init__(self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizer":  # `load_model` would not call a `compile` of our own
            for optimizer in (value, getattr(value, "inner_optimizer", None)):
                if isinstance(optimizer, Optimizer):
                    optimizer._has_model = optimizer is value
        super().__setattr__(name, value)

    @property
    def _has_kfac(self) -> bool:
        return isinstance(getattr(self, "optimizer", None), Optimizer)

    def describe(self, x: Any, y: Any = None, sample_weight: Any = None) -> Description:
        """`kfac_jax_port.describe` of the compiled model, on a batch as `train_on_batch` takes it."""
        if not self._has_kfac:
            raise ValueError("The model has no K-FAC. Compile it with a `kfac_jax_port.keras.Optimizer`.")
        data = jax.tree.map(jnp.asarray, (x, y, sample_weight))
        self._symbolic_build(data_batch=data)
        weights, rest = self._by_name([x.value for x in self._own_variables()])
        options = {k: v for k, v in self.optimizer._options().items() if k in ("estimator", "blocks")}
        found = describe(self._marked_loss, weights, (rest, data), **options)
        return Description(tuple(found[name] for name in self.optimizer._state.names))

    @functools.wraps(keras.Model.fit, assigned=("__doc__",))
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        schedule = self.optimizer._untuned if self._has_kfac else None
        if not (schedule and schedule.follows_fit):
            return super().fit(*args, **kwargs)
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments["callbacks"]
        is_list = isinstance(given, keras.callbacks.CallbackList)
        callbacks = given.callbacks if is_list else keras.tree.flatten(given or [])
        stops = any(isinstance(callback, keras.callbacks.EarlyStopping) for callback in callbacks)
        length = FitLength(
            schedule, call.arguments["initial_epoch"], stops, not call.arguments["steps_per_epoch"]
        )
        # It comes first, so that a callback which restores the optimizer has the last word.
        call.arguments["callbacks"] = [length, *callbacks]
        try:
            return super().fit(*call.args, **call.kwargs)
        finally:
            schedule.plan(0)  # or `train_on_batch` would go on at a rate of zero

    def make_train_function(self, force: bool = False) -> None:
        """Keras calls it."""
        if self._has_kfac:
            self._names()  # refuses other weights before `fit` has emptied the variables
            if self.optimizer._state.structure is None or self.train_function is None:
                self.train_function = self._first_step
                return
        super().make_train_function(force or self.train_function == self._first_step)

    def _make_function(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Bound methods compare equal, so JAX would reuse the trace of any earlier step that is still alive.
        return super()._make_function(functools.partial(step), *args, **kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        """As in Keras, which alone would wrap a loaded optimizer under `mixed_float16`."""
        return super().get_compile_config() | ({"auto_scale_loss": False} if self._has_kfac else {})

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        if self._has_kfac:  # an epoch has ended, and a callback may now assign weights
            self.optimizer._catch_up()
        return super()._get_metrics_result_or_logs(logs)

    def load_own_variables(self, store: Any) -> None:
        """Keras calls it."""
        super().load_own_variables(store)
        if self._has_kfac:  # a callback may load in mid-`fit`
            self.train_function = self._first_step

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        """As in Keras, which alone would pass over the variables that K-FAC has not made yet."""
        others = dict(state_tree.get("optimizer_variables", {}))
        keys = itertools.takewhile(others.__contains__, (f"{PREFIX}{index}" for index in itertools.count()))
        if self._has_kfac and (arrays := [others.pop(key) for key in keys]):
            # The rest go by the optimizer's name, which Keras numbers anew.
            others = {"/".join([self.optimizer.name, *key.split("/")[1:]]): x for key, x in others.items()}
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
            self.optimizer._state.open(arrays)
            self.train_function, state_tree = self._first_step, state_tree | {"optimizer_variables": others}
        super().set_state_tree(state_tree)

    def train_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        """As in Keras: the logs and the next state."""
        if not self._has_kfac:
            return super().train_step(state, data)
        if self.optimizer._state.structure is None:
            raise _FirstBatch(jax.eval_shape(lambda x: x, data))
        return self._compiled_step(state, data)

    def _first_step(self, state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        """Makes K-FAC's state, which unlike a Keras optimizer's needs a batch; and then takes the step."""
        trained, others, own, metrics = state
        # Keras has emptied the variables, and an error would leave them so.
        variables = *self._own_variables(), *self.optimizer.variables, *self.metrics_variables
        for variable, value in zip(variables, itertools.chain(*state), strict=True):
            variable.assign(value)
        peeked, iterator = itertools.tee(iterator)
        try:
            self.optimizer._state.structure = None
            super().make_train_function(force=True)
            self.train_function(state, peeked)
        except _FirstBatch as batch:
            weights, rest = self._by_name([*trained, *others])
            update = self.optimizer._start(self._marked_loss, weights, (rest, *batch.args))
        else:
            self.optimizer.apply()
        finally:
            self.train_function = self._first_step
        donated = (0,) if type(self).train_step is Model.train_step else ()  # a subclass may read it again
        step = functools.partial(Model._step, self, update)
        self._compiled_step = jax.jit(step, donate_argnums=donated, inline=True)
        self.make_train_function()
        own = [variable.value for variable in self.optimizer.variables]
        return self.train_function((trained, others, own, metrics), iterator)

    def _step(self, update: Callable[..., Any], state: Any, data: Any) -> tuple[Any, Any]:
        (trained, others, own, metrics), optimizer = state, self.optimizer
        weights, rest = self._by_name([*trained, *others])
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def scaled_loss(trained: Leaves, values: Leaves, metrics: Any, data: Any) -> Any:
            return self._forward(values | trained, metrics, data)

        named = {name: weights[name] for name in optimizer._state.names}
        fixed = {name: value for name, value in (weights | rest).items() if name not in named}
        differentiated = sparse_value_and_grad(scaled_loss, has_aux=True)
        (_, (loss, y_pred, others, metrics)), grads = differentiated(named, fixed, metrics, data)
        with keras.StatelessScope([*zip(optimizer.variables, own, strict=True)]):
            trained = optimizer._step(update, grads, weights, (rest, data))
            own = [variable.value for variable in optimizer.variables]
        logs, metrics = self._update_metrics_variables(metrics, loss, x, y, y_pred, sample_weight)
        return logs, (trained, others, own, metrics)

    def _marked_loss(self, weights: Leaves, batch: tuple[Leaves, Any]) -> jax.Array:
        """K-FAC's `loss_fn`. It has the step's seeds, so it draws the gradient's dropout masks."""
        metrics = [jnp.zeros(variable.shape, variable.dtype) for variable in self.metrics_variables]
        with marked():
            return self._forward(weights | batch[0], metrics, batch[1])[1][0]

    def _forward(self, by_name: Leaves, metrics: list[Any], data: Any) -> Any:
        values, count = [by_name[name] for name in self._names()], len(self.trainable_variables)
        batch = keras.utils.unpack_x_y_sample_weight(data)
        return self.compute_loss_and_updates(
            values[:count], values[count:], metrics, *batch, training=True, optimizer_variables=[]
        )

    def _own_variables(self) -> list[keras.Variable]:
        return [*self.trainable_variables, *self.non_trainable_variables]

    def _names(self) -> list[str]:
        if [*map(id, self.trainable_variables)] != [*map(id, self.optimizer._trainable_variables)]:
            raise ValueError(
                "The trainable weights are not those that the optimizer was built for, as after freezing a "
                "layer. Compile the model with a new `kfac_jax_port.keras.Optimizer`."
            )
        return unique([*self.optimizer._state.names, *(x.path for x in self.non_trainable_variables)])

    def _by_name(self, values: list[Any]) -> tuple[Leaves, Leaves]:
        """The weights, and the rest. Else a product with a frozen one would pass for a layer on data."""
        named = dict(zip(self._names(), values, strict=True))
        weights = {n: x for n, x in named.items() if is_trainable(x) or n in self.optimizer._state.names}
        return weights, {name: value for name, value in named.items() if name not in weights}


@keras.saving.register_keras_serializable("kfac_jax_port")
class Functional(KerasFunctional, Model):
    """What `Model(inputs, outputs)` gives."""


def _is_functional(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 2 or "outputs" in kwargs
