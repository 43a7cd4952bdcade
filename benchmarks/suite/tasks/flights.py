"""Will a flight from New York arrive late, or be cancelled? Tables of width 16 under an MLP."""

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
    ids = {field: column for field, column in ids.items() if crosses or not field.startswith("date_")}
    train, validation, test = split({"ids": ids, "label": labels}, 20_146, 20_000)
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
