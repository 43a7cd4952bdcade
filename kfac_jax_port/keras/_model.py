"""A Keras model that shows its loss and its batch to K-FAC. Most methods override those of `keras.Model`.

On JAX, Keras's `fit` takes the arrays out of all variables, and passes them through `train_function` as a
*state* of four lists: the trainable, non-trainable, optimizer's and metrics' values. K-FAC's variables can
only be made from a batch, so `train_function` begins as `Model._first_step`, which makes them.
"""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.models import Functional as KerasFunctional
from keras.src.utils.tracking import DotNotTrackScope

from kfac_jax_port._optimizer.reports import Description, describe
from kfac_jax_port._tracing import sparse_value_and_grad
from kfac_jax_port._trees import Leaves, PyTree, is_trainable
from kfac_jax_port.keras import _storage as storage
from kfac_jax_port.keras._losses import marking_losses
from kfac_jax_port.keras._optimizer import Optimizer, Update, check_backend, missing_model_error
from kfac_jax_port.keras._options import LossScaling, PlanFromFit

_Values = list[jax.Array]
_State = tuple[_Values, _Values, _Values, _Values]
_Logs = dict[str, jax.Array]
_Step = Callable[[_State, PyTree], tuple[_Logs, _State]]


@keras.saving.register_keras_serializable("kfac_jax_port")
class Model(keras.Model):
    """A `keras.Model` whose `compile` also takes a `kfac_jax_port.keras.Optimizer`.

    Subclass it, or give it inputs and outputs. With another optimizer it is an ordinary Keras model.
    Where this package is not installed, a saved one loads as a plain `keras.Model`, which can predict.

    A table that is only looked up gets row-sparse steps. A regularizer or a constraint on a table reads all
    of it, so prefer `weight_decay`. Keras's `MeanSquaredError` and its binary, categorical and sparse
    cross-entropies get the sampled Fisher, whether `compile` names them or `compute_loss` calls such an
    object. Any other loss gets the empirical one. The step is compiled even under `run_eagerly`. A
    subclass's `train_step` is called once more on the first batch, to learn its shapes, and that result is
    dropped.

    Examples:
        >>> ids = keras.Input((), dtype="int32")
        >>> model = Model(ids, keras.layers.Embedding(9, 1, name="items")(ids))
        >>> model.compile(Optimizer(), loss="mse")
        >>> first, last = model.fit(jnp.arange(4), jnp.ones(4), epochs=2, verbose=0).history["loss"]
        >>> last < first, model.describe(jnp.arange(4), jnp.ones(4))["items/embeddings"].gradient
        (True, 'row-sparse')
    """

    train_function: Any  # a `_Step` that takes an iterator, or None after `compile`
    _kfac_step: _Step | None = None  # what `train_step` calls; `_first_step` sets it

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        check_backend()
        if cls is Model and _has_inputs_and_outputs(args, kwargs):
            cls = Functional
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not _has_inputs_and_outputs(args, kwargs):
            super().__init__(*args, **kwargs)
            return
        # Keras makes a subclass functional by changing the bases of all of its ancestors. That would change
        # `Model`, and so every other subclass. Change only the classes that lie directly below `Model`.
        for cls in type(self).__mro__:
            if Model in cls.__bases__ and cls is not Functional:
                cls.__bases__ = tuple(Functional if base is Model else base for base in cls.__bases__)
        Functional.__init__(self, *args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        # This belongs in `compile`, but `load_model` does not compile a model that overrides that method.
        if name == "optimizer":
            _adopt(value)
        # After each step `fit` sets `_jax_state`, in which Keras would search every array for variables.
        with DotNotTrackScope() if name == "_jax_state" else contextlib.nullcontext():
            super().__setattr__(name, value)

    def _kfac(self) -> Optimizer | None:
        """Returns the `Optimizer`, from inside any loss scaling, or None if the model has another."""
        optimizer = getattr(self, "optimizer", None)
        if isinstance(optimizer, LossScaling):
            optimizer = optimizer.inner_optimizer
        return optimizer if isinstance(optimizer, Optimizer) else None

    def _required_kfac(self) -> Optimizer:
        """Returns the `Optimizer`, and raises if the model has another."""
        if optimizer := self._kfac():
            return optimizer
        raise ValueError("The model has no K-FAC. Compile it with a `kfac_jax_port.keras.Optimizer`.")

    def _loss_scaling(self) -> LossScaling | None:
        """Returns the loss scaling that wraps the `Optimizer`, if there is any."""
        return self.optimizer if isinstance(self.optimizer, LossScaling) else None

    def describe(self, x: PyTree, y: PyTree = None, sample_weight: PyTree = None) -> Description:
        """Returns `kfac_jax_port.describe` of the compiled model, on the arguments of `train_on_batch`."""
        optimizer = self._required_kfac()
        data = jax.tree.map(jnp.asarray, (x, y, sample_weight))
        self._symbolic_build(data_batch=data)
        weights, others = self._split_by_name([variable.value for variable in self._model_variables()])
        options = {k: v for k, v in optimizer._resolved_options().items() if k in ("estimator", "blocks")}
        description = describe(self._marked_loss, weights, (others, data), **options)
        return Description(tuple(description[name] for name in optimizer._state.names))

    # Training

    @functools.wraps(keras.Model.fit, assigned=("__doc__",))
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        optimizer = self._kfac()
        schedule = optimizer._untuned if optimizer else None
        if not (schedule and schedule.follows_fit):
            return super().fit(*args, **kwargs)
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        call.apply_defaults()
        callbacks = call.arguments["callbacks"]
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        callbacks = keras.tree.flatten(callbacks or [])
        planner = PlanFromFit(
            schedule,
            call.arguments["initial_epoch"],
            may_stop_early=any(isinstance(x, keras.callbacks.EarlyStopping) for x in callbacks),
            # With `steps_per_epoch`, an epoch may be just the next part of a stream.
            data_repeats=not call.arguments["steps_per_epoch"],
        )
        # The planner comes first, so that a callback which restores the optimizer has the last word.
        call.arguments["callbacks"] = [planner, *callbacks]
        try:
            return super().fit(*call.args, **call.kwargs)
        finally:
            schedule.plan(
                0
            )  # 0 is an unknown length. Otherwise `train_on_batch` would go on at a rate of zero

    def make_train_function(self, force: bool = False) -> None:
        """Sets `train_function`, which first makes K-FAC's state if the optimizer has none."""
        if optimizer := self._kfac():
            self._variable_names()  # refuses other weights now, before `fit` has emptied the variables
            if optimizer._state.structure is None or self.train_function in (None, self._first_step):
                self.train_function = self._first_step
                return
        super().make_train_function(force or self.train_function == self._first_step)

    def _make_function(self, step: _Step, *args: Any, **kwargs: Any) -> _Step:
        # Bound methods compare equal, so JAX would reuse the trace of any earlier step that is still alive.
        return super()._make_function(functools.partial(step), *args, **kwargs)

    def train_step(self, state: _State, data: PyTree) -> tuple[_Logs, _State]:
        """Takes one step on the batch `data`, and returns the logs and the next state."""
        if not self._kfac():
            return super().train_step(state, data)
        if self._kfac_step is None:
            raise ValueError("K-FAC has no state yet. Call `fit` or `train_on_batch` before `train_step`.")
        return self._kfac_step(state, data)

    def _overrides_train_step(self) -> bool:
        """Says whether a subclass's code runs around `train_step`, and may read or change the state."""
        return type(self).train_step is not Model.train_step

    def _first_step(self, state: _State, batches: Iterator[PyTree]) -> tuple[_Logs, _State]:
        """Makes K-FAC's state and the real `train_function`, and then takes the step with those."""
        trainable, non_trainable, _, metrics = state
        # Keras has emptied the variables, and an error would leave them so.
        variables = [*self._model_variables(), *self.optimizer.variables, *self.metrics_variables]
        for variable, value in zip(variables, itertools.chain(*state), strict=True):
            variable.assign(value)
        batch = next(batches)
        data = self._data_shapes(state, batch)
        weights, others = self._split_by_name([*trainable, *non_trainable])
        update = self._required_kfac()._initialize(self._marked_loss, weights, (others, data))

        donated = () if self._overrides_train_step() else (0,)  # a subclass may read the state again
        step = functools.partial(Model._step, self, update)
        self._kfac_step = jax.jit(step, donate_argnums=donated, inline=True)
        super().make_train_function(force=True)
        self.make_train_function()  # for a subclass that wraps the function there
        state = (trainable, non_trainable, [x.value for x in self.optimizer.variables], metrics)
        result = self.train_function(state, itertools.chain([batch], batches))
        self._purge_model_variables(True, True, True, True)  # as the step has used up their arrays
        return result

    def _data_shapes(self, state: _State, batch: PyTree) -> PyTree:
        """Returns the shapes of the `data` that would reach `Model.train_step`, given the iterator's `batch`.

        Keras may slice the batch, and a subclass may change it. So this rehearses the whole train function,
        with a step that only notes its data.
        """
        shapes = []

        def note_data(state: _State, data: PyTree) -> tuple[_Logs, _State]:
            shapes.append(jax.eval_shape(lambda x: x, data))
            if not self._overrides_train_step():
                return {}, state
            trainable, non_trainable, _, metrics = state
            logs, _ = keras.Model.test_step(self, (trainable, non_trainable, metrics), data)
            return logs, state

        self._kfac_step = note_data
        try:
            super().make_train_function(force=True)
            rehearse = functools.partial(self.train_function, iterator=iter([batch]))
            if self.jit_compile and not self.run_eagerly:
                jax.eval_shape(rehearse, state)  # which neither compiles it nor lets it use up the state
            else:
                rehearse(state)
        finally:
            self._kfac_step = None
            self.train_function = self._first_step
        if not shapes:
            raise missing_model_error()
        return shapes[0]

    def _step(self, update: Update, state: _State, data: PyTree) -> tuple[_Logs, _State]:
        """Does the work of `train_step`, with row-sparse gradients and the optimizer's `update`."""
        optimizer = self._required_kfac()
        trainable, non_trainable, optimizer_values, metrics = state
        weights, others = self._split_by_name([*trainable, *non_trainable])
        params = {name: weights[name] for name in optimizer._state.names}
        constants = {name: value for name, value in (weights | others).items() if name not in params}
        scaling_values = optimizer_values[: len(self._scaling_variables())]

        def scaled_loss(params: Leaves, constants: Leaves, *args: PyTree) -> tuple[jax.Array, PyTree]:
            return self._forward(constants | params, *args)

        value_and_grad = sparse_value_and_grad(scaled_loss, has_aux=True)
        (_, aux), grads = value_and_grad(params, constants, metrics, data, scaling_values)
        loss, y_pred, non_trainable, metrics = aux

        variables = [*self.trainable_variables, *self.optimizer.variables]
        with keras.StatelessScope(list(zip(variables, [*trainable, *optimizer_values], strict=True))):
            scaling = self._loss_scaling()
            optimizer._apply_batch(
                update, grads, weights, (others, data), scaling, self._overrides_train_step()
            )
            trainable = [variable.value for variable in self.trainable_variables]
            optimizer_values = [variable.value for variable in self.optimizer.variables]
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        logs, metrics = self._update_metrics_variables(metrics, loss, x, y, y_pred, sample_weight)
        return logs, (trainable, non_trainable, optimizer_values, metrics)

    def _marked_loss(self, weights: Leaves, batch: tuple[Leaves, PyTree]) -> jax.Array:
        """Returns the unscaled loss. This is K-FAC's `loss_fn`.

        Its batch holds the values that are no weights, and then the data. The step's seeds are among the
        former, so it draws the same dropout masks as the gradient's pass.
        """
        others, data = batch
        metrics = [jnp.zeros(x.shape, x.dtype) for x in self.metrics_variables]
        scaling_values = [jnp.zeros(x.shape, x.dtype) for x in self._scaling_variables()]
        with marking_losses():
            _, (loss, *_) = self._forward(weights | others, metrics, data, scaling_values)
        return loss

    def _forward(
        self, values_by_name: Leaves, metrics: _Values, data: PyTree, scaling_values: _Values
    ) -> tuple[jax.Array, PyTree]:
        """Returns the scaled loss, and `(loss, predictions, new non-trainable values, new metrics)`."""
        values = [values_by_name[name] for name in self._variable_names()]
        count = len(self.trainable_variables)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return self.compute_loss_and_updates(
            values[:count],
            values[count:],
            metrics,
            x,
            y,
            sample_weight,
            training=True,
            optimizer_variables=scaling_values,
        )

    def _scaling_variables(self) -> list[keras.Variable]:
        """Lists the variables of any loss scaling, which come first among the optimizer's."""
        return self.optimizer._variables if self._loss_scaling() else []

    def _model_variables(self) -> list[keras.Variable]:
        """Lists the trainable variables, and then the non-trainable ones."""
        return [*self.trainable_variables, *self.non_trainable_variables]

    def _variable_names(self) -> list[str]:
        """Returns a distinct name for each of `_model_variables`. Raises if the trainable ones changed."""
        optimizer = self._required_kfac()
        if [id(x) for x in self.trainable_variables] != [id(x) for x in optimizer._trainable_variables]:
            raise ValueError(
                "The trainable weights are not those that the optimizer was built for, as after freezing a "
                "layer. Compile the model with a new `kfac_jax_port.keras.Optimizer`."
            )
        return storage.distinct_names(
            [*optimizer._state.names, *(x.path for x in self.non_trainable_variables)]
        )

    def _split_by_name(self, values: _Values) -> tuple[Leaves, Leaves]:
        """Names the values of `_model_variables`, and splits them into weights and others, such as seeds.

        Frozen weights count as weights. Otherwise K-FAC would see them as data, and mistake the product of a
        trained weight and a frozen one for a layer.
        """
        by_name = dict(zip(self._variable_names(), values, strict=True))
        trained_names = self._required_kfac()._state.names
        weights = {name: x for name, x in by_name.items() if is_trainable(x) or name in trained_names}
        return weights, {name: x for name, x in by_name.items() if name not in weights}

    # Under `use_ema`, the averages must know whenever the weights pass between Keras and a compiled function.

    def state_sync(self) -> None:
        """Hands the arrays of a compiled function back to the variables, where callbacks may assign them."""
        was_synced = self._jax_state_synced
        super().state_sync()
        if self._jax_state_synced and not was_synced and (optimizer := self._kfac()):
            for average in optimizer._averages:
                average.after_compiled_call()

    def _get_jax_state(self, **wanted: bool) -> tuple[_Values, ...]:
        """Takes the arrays out of the variables, for a compiled function."""
        if (optimizer := self._kfac()) and optimizer._averages:
            step = optimizer._steps_taken()
            for average in optimizer._averages:
                average.before_compiled_call(step, is_training=wanted.get("optimizer_variables", False))
        return super()._get_jax_state(**wanted)

    def _get_metrics_result_or_logs(self, logs: _Logs) -> _Logs:
        """Ends an epoch, after which a callback may run another model on these weights and use them up."""
        if optimizer := self._kfac():
            optimizer._catch_up_averages()
        return super()._get_metrics_result_or_logs(logs)

    # Saving and loading

    def get_compile_config(self) -> storage.Config:
        """Returns the arguments of `compile`, in a form that also loads where this package is missing."""
        if not (optimizer := self._kfac()):
            return super().get_compile_config()
        if not optimizer.built:  # its options go by the weights' names
            optimizer._state.track(self.trainable_variables)
        # Keras would leave it to the loading program's dtype policy whether the loss is scaled.
        as_compiled = {
            "optimizer": keras.saving.serialize_keras_object(self.optimizer),
            "auto_scale_loss": False,
        }
        shapes = {x.name: list(x.shape) for x in optimizer._state.variables if x.shape}
        return storage.hide_optimizer(
            super().get_compile_config() | as_compiled, optimizer._state.names, shapes
        )

    def compile_from_config(self, config: storage.Config) -> None:
        """Compiles the model with the result of `get_compile_config`."""
        config, names, shapes = storage.reveal_optimizer(config)
        super().compile_from_config(config)
        if (optimizer := self._kfac()) and len(names) == len(optimizer._state.names):
            optimizer._state.names = names
            optimizer._state.checkpoint_shapes = shapes

    @functools.wraps(keras.Model.load_weights, assigned=("__doc__",))
    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        optimizer = self._kfac()
        if not (optimizer and (shapes := storage.shapes_in_checkpoint(str(filepath)))):
            super().load_weights(filepath, *args, **kwargs)
            return
        if not optimizer.built:  # its arrays are sharded like the weights
            optimizer._state.track(self.trainable_variables)
        optimizer._state.checkpoint_shapes = shapes
        try:
            super().load_weights(filepath, *args, **kwargs)
        finally:
            optimizer._state.checkpoint_shapes = {}

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        """Reads Keras's `store`, and has the next step take over the optimizer's loaded state."""
        super().load_own_variables(store)
        if self._kfac():  # a callback may load in the middle of `fit`, which then makes no new function
            self.train_function = self._first_step

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, PyTree]:
        """Returns the values of all variables by path, as `OrbaxCheckpoint` stores and restores them."""
        if not (optimizer := self._kfac()):
            return super().get_state_tree(value_format)
        optimizer._catch_up_averages()
        tree = super().get_state_tree(value_format)
        may_be_loading = optimizer._state.checkpoint_shapes or not optimizer._state.variables
        if may_be_loading and value_format == "backend_tensor" and keras.distribution.distribution():
            tree["optimizer_variables"] = storage.DictWithShardings(
                tree["optimizer_variables"], optimizer._state.checkpoint_sharding
            )
        return tree

    def set_state_tree(self, state_tree: dict[str, PyTree]) -> None:
        """Assigns the result of `get_state_tree`, including the variables that K-FAC has not made yet."""
        stored = self._flatten_nested_dict(state_tree.get("optimizer_variables", {}))
        kfac_arrays: list[storage.Array] = []
        while (name := storage.variable_name(len(kfac_arrays))) in stored:
            kfac_arrays.append(stored.pop(name))
        if not (kfac_arrays and (optimizer := self._kfac())):
            super().set_state_tree(state_tree)
            return
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        optimizer._state.load(kfac_arrays)
        self.train_function = self._first_step
        super().set_state_tree(state_tree | {"optimizer_variables": self._with_present_paths(stored)})
        has_accumulators = any(path.endswith("_gradient_accumulator") for path in stored)
        optimizer._adopt_loaded_averages(counted_batches=has_accumulators)

    def _with_present_paths(self, stored: Leaves) -> Leaves:
        """Renames an optimizer's stored values. Their paths hold its name, which differs in each program.

        The values of a loss scaling are dropped if this model has none.
        """
        renamed = {}
        for path, value in stored.items():
            stored_owner, _, name = path.rpartition("/")
            owner = self._loss_scaling() if f"{stored_owner}/dynamic_scale" in stored else self._kfac()
            if owner:
                renamed[f"{owner.name}/{name}" if stored_owner else name] = value
        return renamed


@keras.saving.register_keras_serializable("kfac_jax_port")
class Functional(KerasFunctional, Model):
    """The class of the model that `Model(inputs, outputs)` gives."""

    # Keras loads a class by its registered name, and failing that from its module. With this module, a
    # program that has not registered the class gets Keras's `Functional`.
    __module__ = KerasFunctional.__module__
    _unpickle_model = keras.Model._unpickle_model  # as `pickle` would not find this class in that module


def _has_inputs_and_outputs(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Says whether these arguments of `Model` ask for a functional model."""
    return len(args) == 2 or "outputs" in kwargs


def _adopt(optimizer: object) -> None:
    """Lets an `Optimizer` know that it has a `Model`, and takes over Keras's loss scaling around one."""
    inner = getattr(optimizer, "inner_optimizer", None)
    if isinstance(optimizer, Optimizer):
        optimizer._has_model = True
    elif isinstance(inner, Optimizer):
        if type(optimizer) is keras.optimizers.LossScaleOptimizer:
            optimizer.__class__ = LossScaling  # in place, as the caller may keep the object
        inner._has_model = isinstance(optimizer, LossScaling)
