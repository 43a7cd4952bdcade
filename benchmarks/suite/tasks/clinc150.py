"""The suite's task clinc150: which of 150 intents does an utterance have?

The model is a linear classifier on the mean of the embeddings of its words and bigrams.
"""

import itertools
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite.task import Batch, Task, dense_and_lazy, metric_on
from kfac_jax_port import embedding_bag, losses

_BAG = 32  # terms of an utterance; words come first, so the few longer utterances lose bigrams only


class BagClassifier(nn.Module):
    """Maps the ids of an utterance's terms, padded with 0, to a logit for each intent."""

    vocabulary: int
    classes: int

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        table = self.param("embedding", nn.initializers.normal(0.05), (self.vocabulary, 64))
        bag = embedding_bag(table, ids, combiner="mean", padding_id=0)
        return nn.Dense(self.classes)(bag)


def _terms(utterance: str) -> list[str]:
    """Returns the utterance's words, and then its pairs of neighbouring words."""
    words = re.findall(r"[\w']+", utterance.lower())
    return words + [" ".join(pair) for pair in itertools.pairwise(words)]


def build(name: str, folder: Path) -> Task:
    """Returns the task. Its vocabulary is the training set's terms, and other terms are dropped."""
    splits = data.load_clinc150(folder)
    terms = sorted({term for utterance, _ in splits[0] for term in _terms(utterance)})
    term_ids = {term: index for index, term in enumerate(terms, 1)}  # 0 is padding
    intents = sorted({intent for pairs in splits for _, intent in pairs})

    def encode(pairs: list[tuple[str, str]]) -> Batch:
        ids = np.zeros((len(pairs), _BAG), np.int32)
        for row, (utterance, _) in zip(ids, pairs, strict=True):
            known = [term_ids[term] for term in _terms(utterance) if term in term_ids][:_BAG]
            row[: len(known)] = known
        return {"ids": ids, "intent": np.array([intents.index(intent) for _, intent in pairs], np.int32)}

    train, validation, test = map(encode, splits)
    model: Any = BagClassifier(len(terms) + 1, len(intents))

    def loss(params: Params, batch: Batch) -> jax.Array:
        logits = model.apply(params, batch["ids"])
        return losses.softmax_cross_entropy_with_integer_labels(logits, batch["intent"]).mean()

    def accuracy(params: Params, batch: Batch) -> jax.Array:
        return (model.apply(params, batch["ids"]).argmax(-1) == batch["intent"]).mean()

    return Task(
        name,
        60,
        (256,),
        train,
        init=lambda key: model.init(key, train["ids"][:1]),
        loss=loss,
        validation_loss=metric_on(loss, validation),
        metric="accuracy",
        test_metric=metric_on(accuracy, test),
        baselines=dense_and_lazy("adam", "adagrad", "muon"),
    )
