"""Which news article will a reader click next? Tables under an MLP, trained by an in-batch softmax."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.suite.task import Batch, Params, Task, group_softmax, in_groups, log_counts, on, split

_HISTORY = 3
_CONTEXT = ("user", "hour", "region", "referrer", "system")


class NextArticle(nn.Module):
    articles: int  # with 0, which stands in a history for no click
    context: tuple[int, ...]  # the vocabularies of `_CONTEXT`

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        init = nn.initializers.normal(0.05)
        articles = nn.Embed(self.articles, 32, embedding_init=init, name="articles")
        rows = [jax.lax.collapse(articles(batch["history"]), -2)]
        for field, size in zip(_CONTEXT, self.context, strict=True):
            rows.append(nn.Embed(size, 16, embedding_init=init, name=field)(batch[field]))
        query = nn.Dense(32)(nn.relu(nn.Dense(128)(jnp.concatenate(rows, -1))))
        return jnp.einsum("...qd,...ad->...qa", query, articles(batch["article"]))


def _clicks(folder: Path) -> Batch:
    """In order of time, each with its user's last articles."""
    clicks = data.load_globo(folder)
    articles, order = clicks["article"] + 1, np.argsort(clicks["user"], kind="stable")
    history = np.zeros((len(order), _HISTORY), np.int32)
    for back in range(1, _HISTORY + 1):
        now, before = order[back:], order[:-back]
        history[now, back - 1] = np.where(clicks["user"][now] == clicks["user"][before], articles[before], 0)
    return clicks | {"article": articles, "history": history, "log_count": log_counts(articles)}


def build(name: str, folder: Path) -> Task:
    clicks = _clicks(folder)
    return _task(name, 717, (16, 256), clicks, *split(clicks, 100 * 256, 100 * 256))


def build_stream(name: str, folder: Path) -> Task:
    """The 16 days in order, in one pass. The clicks that follow it are the test."""
    clicks, steps = _clicks(folder), 2900
    past, future = (
        {k: x[part] for k, x in clicks.items()} for part in (np.s_[: steps * 1024], np.s_[-(2**14) :])
    )
    task = _task(name, steps, (16, 64), clicks, past, future, future)
    return dataclasses.replace(task, is_stream=True, open_ended=True, races=False)


def _task(
    name: str, steps: int, shape: tuple[int, int], whole: Batch, train: Batch, validation: Batch, test: Batch
) -> Task:
    model: Any = NextArticle(
        int(whole["article"].max()) + 1, tuple(int(whole[x].max()) + 1 for x in _CONTEXT)
    )

    def loss(params: Params, batch: Batch) -> jax.Array:
        return group_softmax(model.apply(params, batch), batch["log_count"])

    return Task(
        name,
        steps,
        shape,
        train,
        init=lambda key: model.init(key, {field: column[:1] for field, column in train.items()}),
        loss=loss,
        validation_loss=on(loss, in_groups(validation, shape[1])),
        metric="test loss",
        test_metric=on(loss, in_groups(test, shape[1])),
        baselines=("adam", "adagrad", "muon", "muon+adagrad"),
        large_tables=True,
        only_lazy=True,
    )
