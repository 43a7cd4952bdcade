"""Trains a large table task with Keras's Adagrad, through `fit` on its JAX backend.

The model's weights are Keras's, and its `call` is the task's own loss, which compiles to the same operations
as Keras's layers would.
"""

import functools
import os
import time
from typing import Any

import jax
import numpy as np

from benchmarks.suite import optimizers
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Trainer, Training
from benchmarks.suite.task import Batch, Task, role

os.environ["KERAS_BACKEND"] = "jax"
import keras


class _Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate: float, steps: int) -> None:
        self._schedule = optimizers.schedule(rate, steps)

    def __call__(self, step: Any) -> Any:
        return self._schedule(keras.ops.cast(step, "float32"))


class _Model(keras.Model):
    """A model whose output is the task's loss. Each weight is named after its parameter's `role`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        shapes, structure = jax.tree.flatten_with_path(jax.eval_shape(task.init, jax.random.key(0)))
        self._parameters = [self.add_weight(x.shape, "zeros", name=role(path)) for path, x in shapes]
        self._tree, self._task_loss = functools.partial(jax.tree.unflatten, structure), task.loss
        self.built = True

    def params(self) -> Any:
        """Returns the weights as the task's tree of parameters."""
        return self._tree([weight.value for weight in self._parameters])

    def call(self, batch: Batch) -> jax.Array:
        return self._task_loss(self.params(), batch)

    def compute_loss(self, x: Any, y: Any, y_pred: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return y_pred


def _fit(model: _Model, batches: list[Batch]) -> None:
    model.fit(((batch,) for batch in batches), steps_per_epoch=len(batches), shuffle=False, verbose=0)
    jax.block_until_ready(model.params())


class KerasFit(Trainer):
    """Keras's Adagrad on one task. Its schedule is part of the step, so each setting compiles anew."""

    def __init__(self, task: Task, optimizer: str) -> None:
        super().__init__(task, optimizer)
        self._model = functools.lru_cache(1)(self._compiled_model)

    def _compiled_model(self, setting: Setting, steps: int) -> _Model:
        def adagrad(rate: float) -> keras.optimizers.Adagrad:
            return keras.optimizers.Adagrad(_Schedule(rate, steps), 0.0, optimizers.ADAGRAD_EPS)

        model, batches = _Model(self.task), self.task.batches(1, seed=0)
        tables, others = adagrad(setting.rate * setting.table_scale), adagrad(setting.rate)
        model.compile(keras.optimizers.MultiOptimizer(lambda x: tables if x.name == "table" else others))
        times = [time.perf_counter()]
        for _ in range(2):  # the second takes as long as the first, less compiling
            _fit(model, batches)
            times.append(time.perf_counter())
        self.compile_seconds = float(-np.diff(times, 2)[0])
        return model

    def _start(self, setting: Setting, steps: int, seed: int) -> Training:
        model = self._model(setting, steps)
        model.set_weights(jax.tree.leaves(self.task.initial_params(seed)))
        for variable in model.optimizer.variables:
            variable.assign(keras.ops.zeros_like(variable.value))
        batches = self.task.batches(steps, seed)
        jax.block_until_ready((batches, [x.value for x in (*model.weights, *model.optimizer.variables)]))
        return Training(
            batches, functools.partial(_fit, model), lambda: jax.tree.map(np.array, model.params())
        )
