"""The suite's task sasrec: which video game will a user review next?

The model is one attention layer over the last 8 games (Kang and McAuley, 2018).
"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite import metrics
from benchmarks.suite.task import Batch, Task, dense_and_lazy, metric_on
from kfac_jax_port import losses

_WIDTH, _LENGTH, _BATCH = 32, 8, 512
_VALIDATION_BATCHES, _TEST_USERS = 16, 2000


class Recommender(nn.Module):
    """A causal attention layer whose inputs and candidates share one table of games."""

    games: int  # with 0, which is padding

    @nn.compact
    def __call__(self, history: jax.Array, candidates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the user's vector at each position, and the candidates' vectors."""
        init = nn.initializers.normal(0.05)
        games = nn.Embed(self.games, _WIDTH, embedding_init=init, name="games")
        positions = nn.Embed(_LENGTH, _WIDTH, embedding_init=init, name="positions")
        x = games(history) + positions(jnp.broadcast_to(jnp.arange(_LENGTH), history.shape))
        mask = nn.combine_masks(nn.make_causal_mask(history), nn.make_attention_mask(history, history))
        x += nn.MultiHeadDotProductAttention(1)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.relu(nn.Dense(_WIDTH)(nn.LayerNorm()(x)))
        return nn.LayerNorm()(x + nn.Dense(_WIDTH)(hidden)), games(candidates)


def _window(games: list[int]) -> list[int]:
    """Returns the last `_LENGTH + 1` games, padded in front with 0."""
    return ([0] * _LENGTH + games)[-_LENGTH - 1 :]


def build(name: str, folder: Path) -> Task:
    """Returns the task. It trains on every position of a window, and validates on the last."""
    # A user's last game is the test and the one before is the validation, as in the paper.
    users = [games for games in data.load_amazon_games(folder) if len(games) > 3]
    users = [users[index] for index in np.random.default_rng(0).permutation(len(users))]
    model: Any = Recommender(max(map(max, users)) + 1)
    counts = np.bincount([game for games in users for game in games[:-2]], minlength=model.games)

    def examples(histories: list[list[int]]) -> Batch:
        windows = np.array([*map(_window, histories)], np.int32)
        log_count = np.log1p(counts[windows[:, 1:]]).astype(np.float32)
        return {"history": windows[:, :-1], "next": windows[:, 1:], "log_count": log_count}

    def by_position(params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the losses and a mask of real games, both positions × users.

        The negatives are the batch's other games at the same position.
        """
        real = (batch["history"] > 0).T
        logits = jnp.einsum("upd,vpd->puv", *model.apply(params, batch["history"], batch["next"]))
        logits += jnp.where(real, -batch["log_count"].T, -1e9)[:, None, :]
        labels = jnp.broadcast_to(jnp.arange(real.shape[1]), real.shape)
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels), real

    def loss(params: Params, batch: Batch) -> jax.Array:
        values, real = by_position(params, batch)
        return (values * real).sum() / real.sum()

    def last_loss(params: Params, batches: Batch) -> jax.Array:
        return jax.lax.map(lambda batch: by_position(params, batch)[0][-1], batches).mean()

    def hits(params: Params) -> float:
        """Returns the share of users whose last game is among the best 10 that they have not reviewed."""
        test = examples(users[:_TEST_USERS])
        vectors, games = model.apply(params, test["history"], np.arange(model.games))
        seen = metrics.indicator([[0, *history[:-1]] for history in users[:_TEST_USERS]], model.games)
        wanted = metrics.indicator(test["next"][:, -1:], model.games)
        return metrics.recall(vectors[:, -1] @ games.T, seen, wanted, k=10)

    train = examples([games[:end] for games in users for end in range(len(games) - 2, 1, -_LENGTH)])
    validation = examples([games[:-1] for games in users[: _VALIDATION_BATCHES * _BATCH]])
    return Task(
        name,
        120,
        (_BATCH,),
        train,
        init=lambda key: model.init(key, train["history"][:1], train["next"][:1]),
        loss=loss,
        validation_loss=metric_on(
            last_loss, jax.tree.map(lambda x: x.reshape(-1, _BATCH, _LENGTH), validation)
        ),
        metric="Hits@10",
        test_metric=hits,
        baselines=dense_and_lazy("adam", "adagrad", "muon", "soap"),
        large_tables=True,
        deep=True,
    )
