"""What a task is, and how its examples are split and dealt into batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import DataError
from kfac_jax_port import losses

Params = Any
Batch = dict[str, Any]
_PART = 10_000  # examples that are evaluated at a time


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and its budget. `role` says how its parameters are named."""

    name: str
    steps: int  # the budget, chosen from the baselines alone
    batch_shape: tuple[int, ...]
    train: Batch
    init: Callable[[jax.Array], Params]
    loss: Callable[[Params, Batch], jax.Array]
    validation_loss: Callable[[Params], Any]
    metric: str
    test_metric: Callable[[Params], Any]
    baselines: tuple[str, ...] = ("adam", "adagrad", "muon")
    large_tables: bool = False  # a batch holds few of their rows, so a baseline's lazy form may be faster
    only_lazy: bool = False  # its tables are so long that a dense baseline's step takes several times as long
    decays: bool = False  # the baselines train it with weight decay
    repeats: bool = False  # it runs for many epochs, and K-FAC is told their length
    races: bool = True  # False if baselines stop improving early: then only the final losses compare
    deep: bool = False  # it is a transformer, or has as many layers
    calibration: Callable[[Params], Any] | None = None  # a sigmoid's predicted over true, on all the data
    open_ended: bool = False  # the length is unknown, so the average is scored, unless it is a stream
    checks_every: int = 0  # steps between the validations that stop it early; `steps` is then a limit
    is_stream: bool = False  # the examples keep their order, and each batch is scored before it is learned

    @functools.cached_property
    def _init(self) -> Callable[[jax.Array], Params]:
        return jax.jit(self.init)

    def initial_params(self, seed: int) -> Params:
        return self._init(jax.random.key(seed))

    @functools.cached_property
    def roles(self) -> set[str]:
        shapes = jax.eval_shape(self.init, jax.random.key(0))
        return {role(path) for path, _ in jax.tree.leaves_with_path(shapes)}

    @property
    def has_tables(self) -> bool:
        return "table" in self.roles

    @property
    def has_layers(self) -> bool:
        return "other" in self.roles

    @property
    def steps_per_epoch(self) -> int:
        return round(_count(self.train) / np.prod(self.batch_shape))

    def batches(self, steps: int, seed: int) -> list[Batch]:
        """Epochs, on the device. A shorter run sees the first batches of a longer one."""
        rng = np.random.default_rng(seed)
        count = _count(self.train)
        needed = steps * int(np.prod(self.batch_shape))
        epoch: Any = np.arange if self.is_stream else rng.permutation
        order = np.concatenate([epoch(count) for _ in range(-(-needed // count))])
        return jax.device_put(
            [_take(self.train, rows) for rows in order[:needed].reshape(-1, *self.batch_shape)]
        )


def _count(examples: Batch) -> int:
    return len(jax.tree.leaves(examples)[0])


def _take(examples: Batch, rows: np.ndarray) -> Batch:
    return jax.tree.map(lambda column: column[rows], examples)


def split(examples: Batch, *held_out: int) -> list[Batch]:
    """The examples left for training, then a random part of each size given. The same on every call."""
    count = _count(examples)
    if count <= sum(held_out):
        raise DataError(f"Cannot hold out {sum(held_out)} of {count} examples: use the whole data set.")
    *parts, rest = np.split(np.random.default_rng(0).permutation(count), np.cumsum(held_out))
    return [_take(examples, rows) for rows in (rest, *parts)]


def on(function: Callable[[Params, Batch], jax.Array], examples: Batch) -> Callable[[Params], jax.Array]:
    """`function` compiled, on fixed examples. They stay arguments, or XLA would fold them slowly."""
    compiled, examples = jax.jit(function), jax.device_put(examples)
    return lambda params: compiled(params, examples)


def in_groups(examples: Batch, size: int) -> Batch:
    """The examples as rows of `size`, for a softmax over each row."""
    return jax.tree.map(lambda column: column.reshape(-1, size, *column.shape[1:]), examples)


def group_softmax(logits: jax.Array, log_count: jax.Array) -> jax.Array:
    """The loss of picking each example's own item among its group's: `logits` is `(groups, size, size)`.

    Popular items are drawn as negatives more often; taking their log count off the logit undoes that.
    """
    labels = jnp.broadcast_to(jnp.arange(logits.shape[-1]), logits.shape[:-1])
    return losses.softmax_cross_entropy_with_integer_labels(logits - log_count[:, None, :], labels).mean()


def log_counts(ids: np.ndarray) -> np.ndarray:
    """For each of `ids`, the logarithm of how often it occurs."""
    return np.log(np.bincount(ids)[ids]).astype(np.float32)


def calibration(
    logits: Callable[[Params, Batch], jax.Array], examples: Batch, positives: float
) -> Callable[[Params], float]:
    """The sum of the predicted probabilities over `positives`, the sum of the labels."""
    total, count = jax.jit(lambda params, part: jax.nn.sigmoid(logits(params, part)).sum()), _count(examples)
    parts = np.array_split(np.arange(count), -(-count // _PART))
    return lambda params: sum(float(total(params, _take(examples, rows))) for rows in parts) / positives


def is_table(path: jax.tree_util.KeyPath) -> bool:
    return getattr(path[-1], "key", None) == "embedding"


def role(path: jax.tree_util.KeyPath) -> str:
    """Which rate a parameter has. A table is named `embedding`, and a vocabulary's output layer `decoder`."""
    names = [getattr(entry, "key", None) for entry in path]
    return "table" if is_table(path) else "decoder" if "decoder" in names else "other"
