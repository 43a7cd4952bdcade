"""The suite's movielens tasks: how will a user rate a film? The model is a matrix factorization."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite.task import Batch, Task, dense_and_lazy, metric_on, split
from kfac_jax_port import losses

_PENALTY = 10.0  # λ of ½ Σ error² + ½ λ Σ p², over the whole training set


class Factorization(nn.Module):
    """Predicts a rating as the mean, plus a product of rank 32, plus the user's and the film's biases."""

    users: int
    films: int
    mean: float

    @nn.compact
    def __call__(self, user: jax.Array, film: jax.Array) -> jax.Array:
        def lookup(size: int, width: int, ids: jax.Array) -> jax.Array:
            return nn.Embed(size, width, embedding_init=nn.initializers.normal(0.05))(ids)

        product = (lookup(self.users, 32, user) * lookup(self.films, 32, film)).sum(-1)
        return self.mean + product + (lookup(self.users, 1, user) + lookup(self.films, 1, film))[..., 0]


def build_plain(name: str, folder: Path) -> Task:
    """Returns a task of two epochs with no penalty, so that only the optimizer holds the rows back."""
    return dataclasses.replace(
        build(name, folder, penalty=0),
        steps=83,
        batch_shape=(2048,),
        baselines=dense_and_lazy("adam", "adagrad"),
    )


def build(name: str, folder: Path, penalty: float = _PENALTY) -> Task:
    """Returns a task whose training loss has an L2 `penalty`, which makes the tables' gradients dense."""
    users, films, ratings = data.load_movielens(folder)
    train, validation, test = split({"user": users, "film": films, "rating": ratings}, 8000, 8000)
    model: Any = Factorization(int(users.max()) + 1, int(films.max()) + 1, float(train["rating"].mean()))

    def error(params: Params, batch: Batch) -> jax.Array:
        return losses.l2_loss(model.apply(params, batch["user"], batch["film"]), batch["rating"]).mean()

    def loss(params: Params, batch: Batch) -> jax.Array:
        squares = sum(jnp.sum(table**2) for table in jax.tree.leaves(params))
        return error(params, batch) + 0.5 * penalty / len(train["rating"]) * squares

    return Task(
        name,
        50,
        (4096,),
        train,
        init=lambda key: model.init(key, users[:1], films[:1]),
        loss=loss if penalty else error,
        validation_loss=metric_on(error, validation),
        metric="RMSE",
        test_metric=metric_on(lambda params, batch: jnp.sqrt(2 * error(params, batch)), test),
        baselines=("adam", "adagrad"),  # with tables alone, Muon is Adam
    )
