"""The suite's two tasks on film reviews: ngrams predicts the next character, and words is skip-gram."""

import re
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
from kfac_jax_port import losses

_ALPHABET = "abcdefghijklmnopqrstuvwxyz.,' "
_ORDERS, _MOST_ROWS = (1, 2, 3, 4, 6, 8), 200_003
_WORDS, _GROUP = 30_762, 64
_COMMON = 1e-3  # a word with a larger share of the text is thinned, as in word2vec
_INIT = nn.initializers.normal(0.05)


class NextCharacter(nn.Module):
    """Maps the hashed ids of the last n characters, for each n in `_ORDERS`, to the next one's logits."""

    @nn.compact
    def __call__(self, ngrams: jax.Array) -> jax.Array:
        sizes = [min(len(_ALPHABET) ** order, _MOST_ROWS) for order in _ORDERS]
        rows = [nn.Embed(size, 16, embedding_init=_INIT)(ngrams[..., i]) for i, size in enumerate(sizes)]
        x = jnp.concatenate(rows, -1)
        for width in (128, 64):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(len(_ALPHABET))(x)


def build_ngrams(name: str, folder: Path) -> Task:
    """Returns the task ngrams: one pass over 3M characters."""
    text = re.sub(r"[^a-z.,']+", " ", " ".join(data.load_imdb(folder)[:3000]))[:3_050_000]
    ids = np.frombuffer(text.translate({ord(x): i for i, x in enumerate(_ALPHABET)}).encode(), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(ids, max(_ORDERS) + 1)
    ngrams = [windows[:, -1 - n : -1] @ len(_ALPHABET) ** np.arange(n) % _MOST_ROWS for n in _ORDERS]
    examples = {"ngrams": np.stack(ngrams, 1).astype(np.int32), "next": windows[:, -1].astype(np.int32)}
    train, validation, test = split(examples, 31_000, 20_000)
    model: Any = NextCharacter()

    def loss(params: Params, batch: Batch) -> jax.Array:
        logits = model.apply(params, batch["ngrams"])
        return losses.softmax_cross_entropy_with_integer_labels(logits, batch["next"]).mean()

    return Task(
        name,
        732,
        (4096,),
        train,
        init=lambda key: model.init(key, train["ngrams"][:1]),
        loss=loss,
        validation_loss=metric_on(loss, validation),
        metric="perplexity",
        test_metric=metric_on(lambda params, batch: jnp.exp(loss(params, batch)), test),
        baselines=RACED_FORMS,
    )


class SkipGram(nn.Module):
    """Scores each word against each neighbour in its group, by the product of their rows."""

    @nn.compact
    def __call__(self, words: jax.Array, neighbours: jax.Array) -> jax.Array:
        words = nn.Embed(_WORDS, 32, embedding_init=_INIT, name="words")(words)
        neighbours = nn.Embed(_WORDS, 32, embedding_init=_INIT, name="neighbours")(neighbours)
        return jnp.einsum("...wd,...nd->...wn", words, neighbours)


def _word_pairs(folder: Path) -> np.ndarray:
    """Returns pairs of common words' ids that stand one or two apart, once frequent words are thinned."""
    import pandas as pd

    ids = pd.factorize(np.array(re.findall(r"[a-z']+", " ".join(data.load_imdb(folder))), object))[0]
    counts = np.bincount(ids)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))[ids].astype(np.int32)
    chances = np.sqrt(_COMMON * len(ids) / counts)[ids]
    thinned = ranks[(ranks < _WORDS) & (np.random.default_rng(0).random(len(ids)) < chances)]
    return np.concatenate([np.stack([thinned[:-gap], thinned[gap:]], 1) for gap in (1, 2)])


def build_words(name: str, folder: Path) -> Task:
    """Returns the task words: one pass over the pairs, with a softmax over the neighbours in a group."""
    words, neighbours = _word_pairs(folder).T
    examples = {"word": words, "neighbour": neighbours, "log_count": log_counts(neighbours)}
    train, validation, test = split(examples, 800 * _GROUP, 400 * _GROUP)
    model: Any = SkipGram()

    def loss(params: Params, batch: Batch) -> jax.Array:
        return group_softmax(model.apply(params, batch["word"], batch["neighbour"]), batch["log_count"])

    return Task(
        name,
        971,
        (128, _GROUP),
        train,
        init=lambda key: model.init(key, words[:1], neighbours[:1]),
        loss=loss,
        validation_loss=metric_on(loss, in_groups(validation, _GROUP)),
        metric="test loss",
        test_metric=metric_on(loss, in_groups(test, _GROUP)),
        baselines=tuple(form for form in RACED_FORMS if "muon" not in form),  # with tables alone, it is Adam
    )
