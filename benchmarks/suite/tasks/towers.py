"""The suite's two-tower tasks: which place will a user visit (gowalla), or which game review?

The code calls either kind of item a place. The loss is a softmax over the places in a group of visits.
"""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite import metrics
from benchmarks.suite.task import (
    Batch,
    Task,
    dense_and_lazy,
    group_softmax,
    in_groups,
    log_counts,
    metric_on,
    split,
)

_GROUP = 128  # a visit's negatives are the other places of its group, so a step is linear in the batch
_TEST_USERS = 2000  # ranking every place for every user would take longer than training


class Tower(nn.Module):
    """Maps ids to vectors, by a table and a dense layer."""

    vocabulary: int

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        return nn.Dense(32)(nn.Embed(self.vocabulary, 32, embedding_init=nn.initializers.normal(0.05))(ids))


class TwoTowers(nn.Module):
    """Scores each user against each place, by the product of their towers' vectors."""

    users: int
    places: int

    @nn.compact
    def __call__(self, users: jax.Array, places: jax.Array) -> jax.Array:
        return jnp.einsum("...ud,...pd->...up", Tower(self.users)(users), Tower(self.places)(places))


def build_gowalla(name: str, folder: Path) -> Task:
    """Returns the task gowalla, on LightGCN's split."""
    return _task(name, 200, 64, *data.load_gowalla(folder))


def build_games(name: str, folder: Path) -> Task:
    """Returns the task games-towers, which stops early, or after 20 epochs of 29 steps.

    A user's last game is the test.
    """
    users = [games for games in data.load_amazon_games(folder) if len(games) > 3]
    count = max(map(max, users)) + 1
    seen = metrics.indicator([games[:-1] for games in users], count)
    test = metrics.indicator([games[-1:] for games in users], count)
    task = _task(name, 580, 64, seen, test)
    return dataclasses.replace(task, open_ended=True, checks_every=29, decays=True, repeats=True)


def _task(
    name: str, steps: int, groups: int, seen: scipy.sparse.csr_matrix, test: scipy.sparse.csr_matrix
) -> Task:
    """Returns the task on the users × places matrices `seen` and `test`, with `groups` groups in a batch."""
    users, places = seen.nonzero()
    train, validation = split({"user": users, "place": places, "log_count": log_counts(places)}, 160 * _GROUP)
    model: Any = TwoTowers(*seen.shape)

    def loss(params: Params, batch: Batch) -> jax.Array:
        return group_softmax(model.apply(params, batch["user"], batch["place"]), batch["log_count"])

    def recall(params: Params) -> float:
        chosen = np.random.default_rng(0).permutation(np.unique(test.nonzero()[0]))[:_TEST_USERS]
        scores = model.apply(params, chosen, np.arange(seen.shape[1]))
        return metrics.recall(scores, seen[chosen], test[chosen], k=20)

    return Task(
        name,
        steps,
        (groups, _GROUP),
        train,
        init=lambda key: model.init(key, users[:1], places[:1]),
        loss=loss,
        validation_loss=metric_on(loss, in_groups(validation, _GROUP)),
        metric="Recall@20",
        test_metric=recall,
        baselines=dense_and_lazy("adam", "adagrad", "muon"),
    )
