"""Will a flight from New York arrive late, or be cancelled? Tables of width 16 under an MLP."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.suite import metrics
from benchmarks.suite.task import Batch, Params, Task, calibration, on, split
from kfac_jax_port import losses


class DelayModel(nn.Module):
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
    """Without the two tables that cross the date with other fields, the MLP must learn what they hold."""
    ids, labels = data.load_flights(cancelled)
    examples = {"ids": ids if crosses else _uncrossed(ids), "label": labels}
    return _task(name, steps, batch_size, examples, *split(examples, 20_146, 20_000))


def build_stream(name: str, steps: int, batch_size: int) -> Task:
    """The year in order, in one pass. What is left of it is the test."""
    ids, labels = data.load_flights(by_date=True)
    examples, end = {"ids": _uncrossed(ids), "label": labels}, steps * batch_size
    past, future = (
        jax.tree.map(lambda x, part=part: x[part], examples) for part in (np.s_[:end], np.s_[end:])
    )
    task = _task(name, steps, batch_size, examples, past, future, future)
    return dataclasses.replace(
        task, is_stream=True, open_ended=True, decays=True, races=False, calibration=None
    )


def _uncrossed(ids: Batch) -> Batch:
    return {field: column for field, column in ids.items() if not field.startswith("date_")}


def _task(
    name: str, steps: int, batch_size: int, whole: Batch, train: Batch, validation: Batch, test: Batch
) -> Task:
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
        validation_loss=on(loss, validation),
        metric="AUC",
        test_metric=lambda params: metrics.auc(np.asarray(model.apply(params, test["ids"])), test["label"]),
        large_tables=True,
        calibration=calibration(model.apply, ids, float(labels.sum())),
    )
