"""The suite's flights tasks: will a flight from New York arrive late, or be cancelled?

The model has a table of width 16 for each categorical field, under an MLP.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite import metrics
from benchmarks.suite.task import Batch, Task, calibration, dense_and_lazy, metric_on, split
from kfac_jax_port import losses


class DelayModel(nn.Module):
    """Maps a flight's ids, by field, to a logit. `vocabularies` has each field's name and number of ids."""

    vocabularies: tuple[tuple[str, int], ...]

    @nn.compact
    def __call__(self, ids: Batch) -> jax.Array:
        init = nn.initializers.normal(0.05)
        rows = [nn.Embed(size, 16, embedding_init=init, name=f)(ids[f]) for f, size in self.vocabularies]
        x = jnp.concatenate(rows, axis=-1)
        for width in (128, 64):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[..., 0]


def build(name: str, steps: int, batch_size: int, crosses: bool = True, cancelled: bool = False) -> Task:
    """Returns a task on shuffled flights, whose label is a late arrival, or with `cancelled` a cancellation.

    `crosses` adds two tables that cross the date with other fields. Without them, the MLP must learn what
    they hold.
    """
    ids, labels = data.load_flights(cancelled)
    examples = {"ids": ids if crosses else _uncrossed(ids), "label": labels}
    return _task(name, steps, batch_size, examples, *split(examples, 20_146, 20_000))


def build_stream(name: str, steps: int, batch_size: int) -> Task:
    """Returns a task of one pass over the year, in order. The flights after its last step are the test."""
    ids, labels = data.load_flights(by_date=True)
    examples = {"ids": _uncrossed(ids), "label": labels}
    past = jax.tree.map(lambda column: column[: steps * batch_size], examples)
    future = jax.tree.map(lambda column: column[steps * batch_size :], examples)
    task = _task(name, steps, batch_size, examples, past, future, future)
    return dataclasses.replace(
        task, is_stream=True, open_ended=True, decays=True, races=False, calibration=None
    )


def _uncrossed(ids: Batch) -> Batch:
    """Returns the ids without the fields that cross the date with another."""
    return {field: column for field, column in ids.items() if not field.startswith("date_")}


def _task(
    name: str, steps: int, batch_size: int, whole: Batch, train: Batch, validation: Batch, test: Batch
) -> Task:
    """Returns the task on three splits. `whole` has all examples, for the vocabularies and calibration."""
    ids, labels = whole["ids"], whole["label"]
    model: Any = DelayModel(tuple((field, int(column.max()) + 1) for field, column in ids.items()))

    def loss(params: Params, batch: Batch) -> jax.Array:
        return losses.sigmoid_binary_cross_entropy(model.apply(params, batch["ids"]), batch["label"]).mean()

    return Task(
        name,
        steps,
        (batch_size,),
        train,
        init=lambda key: model.init(key, {field: column[:1] for field, column in ids.items()}),
        loss=loss,
        validation_loss=metric_on(loss, validation),
        metric="AUC",
        test_metric=lambda params: metrics.auc(np.asarray(model.apply(params, test["ids"])), test["label"]),
        baselines=dense_and_lazy("adam", "adagrad", "muon"),
        calibration=calibration(model.apply, ids, float(labels.sum())),
    )
