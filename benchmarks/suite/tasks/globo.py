"""The suite's globo tasks: which news article will a reader click next?

The model has tables under an MLP. Its loss is a softmax over the articles in a group of clicks.
"""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite.task import (
    RACED_FORMS,
    Batch,
    Task,
    group_softmax,
    in_groups,
    log_counts,
    metric_on,
    split,
)

_HISTORY = 3
CONTEXT = ("user", "hour", "region", "referrer", "system")


class NextArticle(nn.Module):
    """Scores each click's history and context against the article of every click in its group."""

    articles: int  # with 0, which stands in a history for no click
    context: tuple[int, ...]  # the vocabularies of `CONTEXT`

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        init = nn.initializers.normal(0.05)
        articles = nn.Embed(self.articles, 32, embedding_init=init, name="articles")
        rows = [jax.lax.collapse(articles(batch["history"]), -2)]
        for field, size in zip(CONTEXT, self.context, strict=True):
            rows.append(nn.Embed(size, 16, embedding_init=init, name=field)(batch[field]))
        query = nn.Dense(32)(nn.relu(nn.Dense(128)(jnp.concatenate(rows, -1))))
        return jnp.einsum("...qd,...ad->...qa", query, articles(batch["article"]))


def load_clicks(folder: Path) -> Batch:
    """Returns all clicks in order of time, each with its user's last `_HISTORY` articles."""
    clicks = data.load_globo(folder)
    articles = clicks["article"] + 1
    order = np.argsort(clicks["user"], kind="stable")
    history = np.zeros((len(order), _HISTORY), np.int32)
    for back in range(1, _HISTORY + 1):
        now, before = order[back:], order[:-back]
        history[now, back - 1] = np.where(clicks["user"][now] == clicks["user"][before], articles[before], 0)
    return clicks | {"article": articles, "history": history, "log_count": log_counts(articles)}


def build(name: str, folder: Path) -> Task:
    """Returns a task of one pass over the shuffled clicks."""
    clicks = load_clicks(folder)
    return _task(name, 717, (16, 256), clicks, *split(clicks, 100 * 256, 100 * 256))


def build_stream(name: str, folder: Path) -> Task:
    """Returns a task of one pass over the 16 days, in order. The last clicks are the test."""
    clicks = load_clicks(folder)
    steps = 2900
    past = {field: column[: steps * 1024] for field, column in clicks.items()}
    future = {field: column[-(2**14) :] for field, column in clicks.items()}
    task = _task(name, steps, (16, 64), clicks, past, future, future)
    lazy = ("lazy adam", "lazy adagrad", "lazy muon", "lazy muon+adagrad")
    return dataclasses.replace(task, is_stream=True, open_ended=True, races=False, baselines=lazy)


def _task(
    name: str, steps: int, shape: tuple[int, int], whole: Batch, train: Batch, validation: Batch, test: Batch
) -> Task:
    """Returns the task on three splits, with batches of `shape`. `whole` gives the vocabularies."""
    model: Any = NextArticle(int(whole["article"].max()) + 1, tuple(int(whole[x].max()) + 1 for x in CONTEXT))

    def loss(params: Params, batch: Batch) -> jax.Array:
        return group_softmax(model.apply(params, batch), batch["log_count"])

    return Task(
        name,
        steps,
        shape,
        train,
        init=lambda key: model.init(key, {field: column[:1] for field, column in train.items()}),
        loss=loss,
        validation_loss=metric_on(loss, in_groups(validation, shape[1])),
        metric="test loss",
        test_metric=metric_on(loss, in_groups(test, shape[1])),
        baselines=RACED_FORMS,
    )
