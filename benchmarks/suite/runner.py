"""Trains one task with one optimizer, at any setting and length, on a single compilation.

Tuning, the races and several commands all train through a `Runner`. Other libraries' optimizers, in
`benchmarks.suite.peers`, share its base class `Trainer`. For an experiment:

    runner = Runner(tasks.load("gowalla", folder), "kfac", sparse=True, damping=0.3)
    runner(rate=1.0, steps=100).loss
"""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.pytrees import Params, PyTree
from benchmarks.suite import optimizers
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.task import Batch, Task

# The step takes its hyperparameters as one array: a `Setting`'s fields, and then the run's length.
_ANY_HYPERPARAMETERS = np.full(len(Setting._fields) + 1, 0.5, np.float32)
# Early stopping ends a run after `_PATIENCE` validations that gain less than `_LEAST_GAIN` of the loss.
_PATIENCE, _LEAST_GAIN = 2, 0.002
# The manual's advice for a stream.
_STREAM_RATE, _STREAM_TABLE_SCALE = 0.0025, 5.0


@dataclasses.dataclass(frozen=True)
class Point:
    """One point on a training curve."""

    steps: int  # taken so far
    seconds: float  # that those steps took, without compiling and validating
    loss: float  # the validation loss, or a stream's mean loss so far; infinite if the run diverged


@dataclasses.dataclass(frozen=True)
class Run(Point):
    """A finished run, as its last point; or with early stopping, as the point of its last real gain."""

    params: Params = dataclasses.field(repr=False)  # that were scored at this point
    curve: list[Point] = dataclasses.field(repr=False)  # every point that was scored, later ones too


class Training(NamedTuple):
    """A run that is ready for its first step."""

    batches: list[Batch]  # all of the run's, in the form that `train` takes
    train: Callable[[list[Batch]], None]  # takes a step on each batch, and waits for the result
    params: Callable[[], Params]  # returns the parameters to score
    batch_losses: Sequence[jax.Array] = ()  # for a stream, each batch's so far, from before its step


class Trainer(abc.ABC):
    """One optimizer on one task, in any library. Call it to make a run.

    Attributes:
        task: The task to train.
        optimizer: A key of `optimizers.LABELS`.
        compile_seconds: The time that tracing and compiling the step took. It is known after a run.
    """

    def __init__(self, task: Task, optimizer: str) -> None:
        self.task = task
        self.optimizer = optimizer
        self.compile_seconds = 0.0

    @abc.abstractmethod
    def _start(self, setting: Setting, steps: int, seed: int) -> Training:
        """Does all that is not timed: compiling, and making the batches and the first parameters."""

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
        """Trains from scratch, and returns the run.

        Args:
            rate: A baseline's peak rate, or the scale of K-FAC's schedule.
            steps: The run's length.
            seed: Draws the initial parameters and the order of the examples.
            every: The steps between scores. By default only the end is scored. A task that stops early is
                scored at its `checks_every` instead.
            progress: Is called with each point as it is scored.
            **tuned: A baseline's other fields of a `Setting`.
        """
        if steps < 1:
            raise ValueError(f"steps is {steps}: give at least 1.")
        setting = Setting.of(self.optimizer, {"rate": rate})._replace(**tuned)
        if self.optimizer == "kfac" and setting != Setting(rate):
            raise ValueError(f"Give K-FAC's {tuned} to Runner(...), with its other options.")
        if setting.weight_decay and not self.task.decays:
            raise ValueError(f"{self.task.name} has no weight decay, so {tuned} is unused: set its `decays`.")
        checks_every = self.task.checks_every
        curve: list[Point] = []
        result: Run | None = None
        for point, params in self._train(setting, steps, seed, checks_every or every or steps):
            curve.append(point)
            progress(point)
            if not checks_every:
                result = Run(point.steps, point.seconds, point.loss, params, curve)
            elif result is None or point.loss < result.loss * (1 - _LEAST_GAIN):
                copied = jax.tree.map(jnp.copy, params)  # the next step donates the originals
                result = Run(point.steps, point.seconds, point.loss, copied, curve)
            elif point.steps - result.steps >= _PATIENCE * checks_every:
                break
        assert result is not None
        return result

    def _train(self, setting: Setting, steps: int, seed: int, every: int) -> Iterator[tuple[Point, Params]]:
        """Yields a point and the parameters that it scores, after each `every` steps and at the end."""
        task, training, seconds = self.task, self._start(setting, steps, seed), 0.0
        for first in range(0, steps, every):
            start = time.perf_counter()
            training.train(training.batches[first : first + every])
            seconds += time.perf_counter() - start
            scored = training.params()
            loss = float(np.mean(training.batch_losses) if task.is_stream else task.validation_loss(scored))
            yield Point(min(first + every, steps), seconds, loss if math.isfinite(loss) else math.inf), scored


class Runner(Trainer):
    """K-FAC or one of optax's baselines, in a jitted step that serves every setting and length.

    Making a runner traces the step. It is compiled on first use, so that a command which resumes compiles
    only what is left to run.

    Args:
        task: The task to train.
        optimizer: A key of `optimizers.LABELS`.
        sparse: Whether gradients are row-sparse. A baseline then runs under `kj.lazy`.
        **options: Further arguments of `kj.kfac`. A baseline takes none.

    Attributes:
        lowered: The traced step.
    """

    def __init__(self, task: Task, optimizer: str, *, sparse: bool = False, **options: Any) -> None:
        if optimizer not in optimizers.LABELS:
            raise ValueError(
                f"There is no optimizer {optimizer!r}. Choose from {', '.join(optimizers.LABELS)}."
            )
        if options and optimizer != "kfac":
            raise ValueError(f"The options {options} are K-FAC's: leave them out for {optimizer!r}.")
        super().__init__(task, optimizer)
        self.sparse = sparse
        self._options = options
        (self._example,) = task.batches(1, seed=0)
        self._scores_average = task.open_ended and not task.is_stream  # an average lags behind drifting data
        self._init = jax.jit(lambda params, hyperparameters: self._build(hyperparameters).init(params))
        self._averaged = jax.jit(kj.averaged)

        params = task.initial_params(seed=0)
        state = jax.eval_shape(self._init, params, _ANY_HYPERPARAMETERS)
        start = time.perf_counter()
        step = jax.jit(self._step, donate_argnums=(0, 1))
        self.lowered = step.lower(params, state, self._example, _ANY_HYPERPARAMETERS)
        self.compile_seconds = time.perf_counter() - start
        self._compiled: jax.stages.Compiled | None = None

    def _build(self, hyperparameters: jax.Array) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer for traced hyperparameters: a `Setting`'s fields, and then the length."""
        task = self.task
        setting = Setting(*hyperparameters[:-1])
        steps = None if task.open_ended else hyperparameters[-1]
        options: dict[str, Any]
        if self.optimizer != "kfac":
            baseline = optimizers.baseline(self.optimizer, setting, steps, task.decays, task.large_tables)
            tx = kj.lazy(baseline) if self.sparse else optax.with_extra_args_support(baseline)
        elif task.is_stream:
            options = {"table_scale": _STREAM_TABLE_SCALE} | self._options
            tx = kj.kfac(_STREAM_RATE * setting.rate, task.loss, self._example, **options)
        else:
            options = ({"steps_per_epoch": task.steps_per_epoch} if task.repeats else {}) | self._options
            tx = kj.kfac(kj.schedule(steps, setting.rate), task.loss, self._example, **options)
        return optax.chain(tx, kj.track_average()) if self._scores_average else tx

    def _step(
        self, params: Params, state: PyTree, batch: Batch, hyperparameters: jax.Array
    ) -> tuple[Params, PyTree, jax.Array | None]:
        """Returns the new parameters and state, and for a stream the batch's loss before the step."""
        if self.sparse:
            loss, grads = kj.sparse_value_and_grad(self.task.loss)(params, batch)
        else:
            loss, grads = jax.value_and_grad(self.task.loss)(params, batch)
        extra = {"batch": batch} if self.optimizer == "kfac" else {}
        updates, state = self._build(hyperparameters).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, loss if self.task.is_stream else None

    def compile(self) -> jax.stages.Compiled:
        """Returns the compiled step. The first call compiles it."""
        if self._compiled is None:
            start = time.perf_counter()
            self._compiled = self.lowered.compile()
            self.compile_seconds += time.perf_counter() - start
            # The first call of a program loads it, which is no part of a step.
            params = self.task.initial_params(seed=0)
            state = self._init(params, _ANY_HYPERPARAMETERS)
            jax.block_until_ready(self._compiled(params, state, self._example, _ANY_HYPERPARAMETERS))
        return self._compiled

    def _start(self, setting: Setting, steps: int, seed: int) -> Training:
        task, step = self.task, self.compile()
        hyperparameters = jnp.array([*setting, steps], jnp.float32)
        batches, params = task.batches(steps, seed), task.initial_params(seed)
        state = self._init(params, hyperparameters)
        jax.block_until_ready((batches, params, state, hyperparameters))
        batch_losses: list[jax.Array] = []

        def train(batches: list[Batch]) -> None:
            nonlocal params, state
            for batch in batches:
                params, state, batch_loss = step(params, state, batch, hyperparameters)
                batch_losses.append(batch_loss)
            jax.block_until_ready((params, state))

        def scored() -> Params:
            return self._averaged(state, params) if self._scores_average else params

        return Training(batches, train, scored, batch_losses)
