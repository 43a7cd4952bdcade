"""The suite's task hashed: did a reader click this article, or was it only popular at the time?

The model is the usual one for clicks: crosses of the fields, hashed into one table of 10⁷ rows, under an MLP.
"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from benchmarks.pytrees import Params
from benchmarks.suite import metrics
from benchmarks.suite.task import RACED_FORMS, Batch, Task, metric_on, split
from benchmarks.suite.tasks import globo
from kfac_jax_port import losses

_ROWS, _WIDTH = 10_000_000, 8
_NEAR = 2000  # an article that was not clicked comes from another click, at most this many away in time


class Clicked(nn.Module):
    """Maps the hashed ids of an example's fields to the logit of a click."""

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        rows = nn.Embed(_ROWS, _WIDTH, embedding_init=nn.initializers.normal(0.05))(ids)
        x = jax.lax.collapse(rows, -2)
        for width in (128, 64):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[..., 0]


def _examples(folder: Path) -> Batch:
    """Returns an example for each click. In half of them, another click's article replaces the real one."""
    import pandas as pd

    clicks, rng = globo.load_clicks(folder), np.random.default_rng(0)
    count = len(clicks["article"])
    is_real = rng.random(count) < 0.5
    others = (np.arange(count) + rng.integers(-_NEAR, _NEAR + 1, count)) % count
    article = np.where(is_real, clicks["article"], clicks["article"][others])
    crossed = [*clicks["history"].T, clicks["region"], clicks["referrer"]]
    fields = [(clicks["user"], 0), (article, 0), (crossed[0], 0), *((x, article) for x in crossed)]
    keys = np.stack([(np.int64(a) << 32) + (np.int64(b) << 4) + i for i, (a, b) in enumerate(fields)], 1)
    ids = (pd.util.hash_array(keys.ravel()) % _ROWS).reshape(keys.shape)
    return {"ids": ids.astype(np.int32), "clicked": is_real.astype(np.float32)}


def build(name: str, folder: Path) -> Task:
    """Returns a task of one pass over the shuffled examples."""
    train, validation, test = split(_examples(folder), 70_000, 30_000)
    model: Any = Clicked()

    def loss(params: Params, batch: Batch) -> jax.Array:
        return losses.sigmoid_binary_cross_entropy(model.apply(params, batch["ids"]), batch["clicked"]).mean()

    def auc(params: Params) -> float:
        return metrics.auc(np.asarray(model.apply(params, test["ids"])), test["clicked"])

    return Task(
        name,
        352,
        (8192,),
        train,
        init=lambda key: model.init(key, train["ids"][:1]),
        loss=loss,
        validation_loss=metric_on(loss, validation),
        metric="AUC",
        test_metric=auc,
        # Dense Muon would spend all of its time in the Adam that it has for the table.
        baselines=tuple(form for form in RACED_FORMS if form != "muon"),
    )
