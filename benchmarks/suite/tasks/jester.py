"""The suite's task jester: how will a user rate a joke?"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite.task import RACED_FORMS, Batch, Task, metric_on, split
from kfac_jax_port import losses


class Rater(nn.Module):
    """Predicts a rating by an MLP over the user's row, the joke's row and their product."""

    users: int
    jokes: int

    @nn.compact
    def __call__(self, user: jax.Array, joke: jax.Array) -> jax.Array:
        init = nn.initializers.normal(0.05)
        user = nn.Embed(self.users, 16, embedding_init=init, name="users")(user)
        joke = nn.Embed(self.jokes, 16, embedding_init=init, name="jokes")(joke)
        x = jnp.concatenate([user, joke, user * joke], -1)
        for width in (64, 32):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[..., 0]


def build(name: str, folder: Path) -> Task:
    """Returns the task. It trains on standardized ratings, and reports the RMSE in the ratings' units."""
    users, jokes, ratings = data.load_jester(folder)
    examples = {"user": users, "joke": jokes, "rating": (ratings - ratings.mean()) / ratings.std()}
    train, validation, test = split(examples, 33_000, 20_000)
    model: Any = Rater(int(users.max()) + 1, int(jokes.max()) + 1)

    def loss(params: Params, batch: Batch) -> jax.Array:
        return losses.l2_loss(model.apply(params, batch["user"], batch["joke"]), batch["rating"]).mean()

    return Task(
        name,
        429,
        (4096,),
        train,
        init=lambda key: model.init(key, users[:1], jokes[:1]),
        loss=loss,
        validation_loss=metric_on(loss, validation),
        metric="RMSE",
        test_metric=metric_on(lambda params, batch: ratings.std() * jnp.sqrt(2 * loss(params, batch)), test),
        baselines=RACED_FORMS,
    )
