"""Trains one task with one optimizer, at any rate and length, on a single compilation.

For an experiment: `Runner(tasks.load("gowalla", folder), "kfac", sparse=True, damping=0.3)(1.0, 100).loss`.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.suite import optimizers
from benchmarks.suite.task import Batch, Params, Task

_ANY_NUMBERS = np.full(len(optimizers.Setting._fields) + 1, 0.5, np.float32)  # a setting, then the steps
# Early stopping ends a run after so many validations that gain less than this share of the loss.
_PATIENCE, _LEAST_GAIN = 2, 0.002
STREAM_RATE = 0.0025  # this and the next are the manual's advice for a stream
STREAM_OPTIONS: dict[str, Any] = {"table_scale": 5.0}


@dataclasses.dataclass(frozen=True)
class Point:
    """The validation loss after some steps, and the seconds that those steps alone took."""

    steps: int
    seconds: float
    loss: float  # infinite if the run diverged


@dataclasses.dataclass(frozen=True)
class Run(Point):
    """Its end, or with early stopping the point that is kept."""

    params: Params = dataclasses.field(repr=False)
    curve: list[Point] = dataclasses.field(repr=False)


class Runner:
    """`sparse` selects row-sparse gradients, and a baseline's lazy form. `options` go to `kj.kfac`."""

    def __init__(self, task: Task, optimizer: str, *, sparse: bool = False, **options: Any) -> None:
        if optimizer not in optimizers.LABELS:
            raise ValueError(
                f"There is no optimizer {optimizer!r}. Choose from {', '.join(optimizers.LABELS)}."
            )
        if options and optimizer != "kfac":
            raise ValueError(f"The options {options} are K-FAC's: leave them out for {optimizer!r}.")
        self.task, self.optimizer, self.sparse, self._options = task, optimizer, sparse, options
        (self._example,) = task.batches(1, seed=0)
        self._averages = task.open_ended and not task.is_stream  # an average lags behind drifting data
        self._init = jax.jit(lambda params, numbers: self._build(numbers).init(params))
        self._model = jax.jit(lambda w, state: kj.averaged(state, w)) if self._averages else lambda w, _: w
        params, numbers = task.initial_params(seed=0), _ANY_NUMBERS
        state = jax.eval_shape(self._init, params, numbers)
        self.state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        start = time.perf_counter()
        self.lowered = jax.jit(self._step, donate_argnums=(0, 1)).lower(params, state, self._example, numbers)
        self._seconds = time.perf_counter() - start
        self._compiled: Any = None

    def _build(self, numbers: jax.Array) -> Any:
        task, setting = self.task, optimizers.Setting(*numbers[:-1])
        steps = None if task.open_ended else numbers[-1]
        tx: Any
        if self.optimizer != "kfac":
            tx = optimizers.baseline(self.optimizer, setting, steps, task.decays, task.large_tables)
            tx = kj.lazy(tx) if self.sparse else tx
        elif task.is_stream:
            tx = kj.kfac(
                STREAM_RATE * setting.rate, task.loss, self._example, **STREAM_OPTIONS | self._options
            )
        else:
            options: Any = {"steps_per_epoch": task.steps_per_epoch} if task.repeats else {}
            tx = kj.kfac(
                kj.schedule(steps, setting.rate), task.loss, self._example, **options | self._options
            )
        return optax.chain(tx, kj.track_average()) if self._averages else tx

    def _step(self, params: Params, state: Any, batch: Batch, numbers: jax.Array) -> tuple[Params, Any, Any]:
        value_and_grad: Any = kj.sparse_value_and_grad if self.sparse else jax.value_and_grad
        loss, grads = value_and_grad(self.task.loss)(params, batch)
        extra = {"batch": batch} if self.optimizer == "kfac" else {}
        updates, state = self._build(numbers).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, loss if self.task.is_stream else None

    def compile(self) -> Any:
        """The step. It is compiled on first use, so that resuming compiles only what is left to run."""
        if self._compiled is None:
            start = time.perf_counter()
            self._compiled = self.lowered.compile()
            self._seconds += time.perf_counter() - start
            # The first call of a program loads it, which is no part of a step.
            params = self.task.initial_params(seed=0)
            state = self._init(params, _ANY_NUMBERS)
            jax.block_until_ready(self._compiled(params, state, self._example, _ANY_NUMBERS))
        return self._compiled

    @property
    def compile_seconds(self) -> float:
        """With the tracing."""
        self.compile()
        return self._seconds

    def __call__(
        self,
        rate: float,
        steps: int,
        seed: int = 0,
        *,
        every: int | None = None,
        progress: Callable[[Point], None] = lambda point: None,
        **tuned: float,
    ) -> Run:
        """Trains from scratch, and scores the model at the end and after `every` steps.

        `tuned` holds other fields of a `Setting`.
        """
        if steps < 1:
            raise ValueError(f"steps is {steps}: give at least 1.")
        setting = optimizers.Setting.of(self.optimizer, {"rate": rate})._replace(**tuned)
        if self.optimizer == "kfac" and setting != optimizers.Setting(rate):
            raise ValueError(f"Give K-FAC's {tuned} to Runner(...), with its other options.")
        if setting.weight_decay and not self.task.decays:
            raise ValueError(f"{self.task.name} has no weight decay, so {tuned} is unused: set its `decays`.")
        task, curve, kept = self.task, list[Point](), None
        for point, params in self._train(setting, steps, seed, task.checks_every or every or steps):
            curve.append(point)
            progress(point)
            if not task.checks_every:
                kept = point, params
            elif kept is None or point.loss < kept[0].loss * (1 - _LEAST_GAIN):
                kept = point, jax.tree.map(jnp.copy, params)  # the next step donates them
            elif point.steps - kept[0].steps >= _PATIENCE * task.checks_every:
                break
        assert kept is not None
        point, params = kept
        return Run(point.steps, point.seconds, point.loss, params, curve)

    def _train(
        self, setting: optimizers.Setting, steps: int, seed: int, every: int
    ) -> Iterator[tuple[Point, Params]]:
        """The model's score after `every` steps and at the end. The clock stops while it is scored."""
        task, numbers = self.task, jnp.array([*setting, steps], jnp.float32)
        batches, params = task.batches(steps, seed), task.initial_params(seed)
        step, state = self.compile(), self._init(params, numbers)
        jax.block_until_ready((batches, params, state, numbers))
        seconds, scores = 0.0, []
        for first in range(0, steps, every):
            start = time.perf_counter()
            for batch in batches[first : first + every]:
                params, state, score = step(params, state, batch, numbers)
                scores.append(score)
            jax.block_until_ready((params, state))
            seconds += time.perf_counter() - start
            model = self._model(params, state)
            loss = float(np.mean(scores) if task.is_stream else task.validation_loss(model))
            yield Point(min(first + every, steps), seconds, loss if math.isfinite(loss) else math.inf), model


def forms(task: Task, optimizer: str) -> dict[str, bool]:
    """The optimizer's forms by name, and whether each has row-sparse gradients.

    K-FAC's two forms give the same parameters, so it has the faster. A lazy baseline is another optimizer.
    """
    if optimizer == "kfac":
        return {"kfac": task.has_tables}
    dense = {} if task.only_lazy else {optimizer: False}
    return dense | ({f"lazy {optimizer}": True} if task.large_tables else {})


def runners(task: Task, names: Iterable[str]) -> dict[str, Runner]:
    """Every form of these optimizers, by name."""
    return {
        form: Runner(task, name, sparse=sparse)
        for name in names
        for form, sparse in forms(task, name).items()
    }
