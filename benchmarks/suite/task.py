"""Defines a `Task`, which is a model with its data and its budget, and the helpers that build one.

The modules of `benchmarks.suite.tasks` build the tasks, and `benchmarks.suite.runner` trains them. A set of
examples is a dict of arrays, or of further such dicts, whose first axis runs over the examples.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.errors import DataError
from benchmarks.pytrees import LossFn, Params
from kfac_jax_port import losses

Batch = dict[str, Any]  # a set of examples
Metric = Callable[[Params], SupportsFloat]  # scores the parameters, on examples that it holds
Role = Literal["table", "decoder", "other"]
RACED_FORMS = (  # the baselines of a large table task
    *("adam", "muon", "keras adagrad", "pytorch adagrad", "pytorch adam"),
    *("lazy adam", "lazy adagrad", "lazy muon"),
)
_CALIBRATION_PART = 10_000  # examples that are evaluated at a time


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and its budget. The model must name its parameters as the function `role` expects.

    Attributes:
        name: The name on the command line, and in the stored settings.
        steps: The budget: the length of a full run. It was chosen from the baselines alone.
        batch_shape: The leading axes of a batch: `(examples,)`, or `(groups, examples in a group)`.
        train: All training examples.
        init: Makes the parameters from a random key.
        loss: The training loss of a batch.
        validation_loss: The loss on held-out examples, by which optimizers are tuned and compared.
        metric: The name of `test_metric`, such as "AUC".
        test_metric: The task's usual metric on the test examples. It is only reported.
        baselines: The forms that K-FAC is compared with, such as "lazy adam"; see `benchmarks.suite.forms`.
        large_tables: Whether SOAP must leave the tables to Adam, since a batch holds few of their rows.
        decays: Whether the baselines have weight decay.
        repeats: Whether a run has many epochs. K-FAC is then told `steps_per_epoch`.
        races: Whether K-FAC is timed to each baseline's final loss. If the baselines stop improving early,
            that means nothing, and only the final losses are compared.
        deep: Whether the model is a transformer, or has as many layers.
        calibration: For a sigmoid output, the predicted over the true rate of positives, on all the data.
        open_ended: Whether the optimizers are not told the run's length. The average of the parameters is
            then scored, unless the task is a stream.
        checks_every: The steps between the validations of early stopping, or 0 for none. With early
            stopping, `steps` is a limit.
        is_stream: Whether the examples keep their order. A run's loss is then the mean over its batches,
            each scored before it is learned.
    """

    name: str
    steps: int
    batch_shape: tuple[int, ...]
    train: Batch
    init: Callable[[jax.Array], Params]
    loss: LossFn
    validation_loss: Metric
    metric: str
    test_metric: Metric
    baselines: tuple[str, ...] = ("adam", "adagrad", "muon")
    large_tables: bool = False
    decays: bool = False
    repeats: bool = False
    races: bool = True
    deep: bool = False
    calibration: Callable[[Params], float] | None = None
    open_ended: bool = False
    checks_every: int = 0
    is_stream: bool = False

    @functools.cached_property
    def _jitted_init(self) -> Callable[[jax.Array], Params]:
        return jax.jit(self.init)

    def initial_params(self, seed: int) -> Params:
        """Returns new arrays with the parameters for `seed`, which a step may donate."""
        return self._jitted_init(jax.random.key(seed))

    @functools.cached_property
    def _shapes(self) -> list[tuple[Role, tuple[int, ...]]]:
        """Each parameter's role and shape."""
        params = jax.eval_shape(self.init, jax.random.key(0))
        return [(role(path), leaf.shape) for path, leaf in jax.tree.leaves_with_path(params)]

    @property
    def roles(self) -> set[Role]:
        """The roles that the model's parameters have."""
        return {its_role for its_role, _ in self._shapes}

    @property
    def has_tables(self) -> bool:
        """Whether the model has an embedding table."""
        return "table" in self.roles

    @property
    def rows(self) -> int:
        """The number of rows in all tables."""
        return sum(shape[0] for its_role, shape in self._shapes if its_role == "table")

    @property
    def has_layers(self) -> bool:
        """Whether the model has parameters besides its tables and its decoder."""
        return "other" in self.roles

    @property
    def steps_per_epoch(self) -> int:
        """The steps in one pass over the training examples, to the nearest whole number."""
        return round(_count(self.train) / math.prod(self.batch_shape))

    @property
    def budget_label(self) -> str:
        """The steps and the batch's shape, for a report: "717 × 16 × 256"."""
        return " × ".join(map(str, (self.steps, *self.batch_shape)))

    def batches(self, steps: int, seed: int) -> list[Batch]:
        """Returns `steps` batches on the device. Each epoch is shuffled anew, unless the task is a stream.

        With the same seed, a shorter run gets the first batches of a longer one.
        """
        rng = np.random.default_rng(seed)
        count = _count(self.train)
        needed = steps * math.prod(self.batch_shape)
        epochs = math.ceil(needed / count)
        orders = [np.arange(count) if self.is_stream else rng.permutation(count) for _ in range(epochs)]
        rows_by_batch = np.concatenate(orders)[:needed].reshape(-1, *self.batch_shape)
        return jax.device_put([_take(self.train, rows) for rows in rows_by_batch])


def role(path: jax.tree_util.KeyPath) -> Role:
    """Returns which of a baseline's three rates the parameter at `path` has.

    A table is a leaf named `embedding`. The decoder, which scores a vocabulary, is a layer named `decoder`.
    """
    names = [getattr(entry, "key", None) for entry in path]
    if names[-1] == "embedding":
        return "table"
    return "decoder" if "decoder" in names else "other"


def dense_and_lazy(*optimizers: str) -> tuple[str, ...]:
    """Returns two forms of each optimizer. A lazy one gives other parameters, so both are tuned."""
    return tuple(form for name in optimizers for form in (name, f"lazy {name}"))


def _count(examples: Batch) -> int:
    return len(jax.tree.leaves(examples)[0])


def _take(examples: Batch, rows: np.ndarray) -> Batch:
    return jax.tree.map(lambda column: column[rows], examples)


def split(examples: Batch, *held_out: int) -> list[Batch]:
    """Returns the examples left for training, then a random part of each size in `held_out`.

    The split is the same on every call.
    """
    count = _count(examples)
    if count <= sum(held_out):
        raise DataError(f"Cannot hold out {sum(held_out)} of {count} examples: use the whole data set.")
    *parts, rest = np.split(np.random.default_rng(0).permutation(count), np.cumsum(held_out))
    return [_take(examples, rows) for rows in (rest, *parts)]


def metric_on(function: LossFn, examples: Batch) -> Metric:
    """Returns `params -> function(params, examples)`, jitted.

    The examples stay arguments of the jitted function, since XLA would be slow to fold them as constants.
    """
    jitted, on_device = jax.jit(function), jax.device_put(examples)
    return lambda params: jitted(params, on_device)


def in_groups(examples: Batch, size: int) -> Batch:
    """Returns the examples with their first axis reshaped to `(groups, size)`, for `group_softmax`."""
    return jax.tree.map(lambda column: column.reshape(-1, size, *column.shape[1:]), examples)


def group_softmax(logits: jax.Array, log_count: jax.Array) -> jax.Array:
    """Returns the mean loss of picking each example's item among the items of all examples in its group.

    `logits` is `(groups, size, size)`, with the right items on the diagonal. Popular items are drawn as
    negatives more often; taking their `log_count`, of shape `(groups, size)`, off the logits undoes that.
    """
    labels = jnp.broadcast_to(jnp.arange(logits.shape[-1]), logits.shape[:-1])
    return losses.softmax_cross_entropy_with_integer_labels(logits - log_count[:, None, :], labels).mean()


def log_counts(ids: np.ndarray) -> np.ndarray:
    """Returns, for each entry of `ids`, the logarithm of how often that id occurs in `ids`."""
    return np.log(np.bincount(ids)[ids]).astype(np.float32)


def calibration(
    logits: Callable[[Params, Batch], jax.Array], examples: Batch, positives: float
) -> Callable[[Params], float]:
    """Returns a metric: the summed sigmoid of `logits` on `examples`, over the labels' sum `positives`."""
    predicted = jax.jit(lambda params, part: jax.nn.sigmoid(logits(params, part)).sum())
    count = _count(examples)
    parts = np.array_split(np.arange(count), math.ceil(count / _CALIBRATION_PART))
    return lambda params: sum(float(predicted(params, _take(examples, rows))) for rows in parts) / positives
