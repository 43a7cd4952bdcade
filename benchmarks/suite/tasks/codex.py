"""The suite's task codex: which entity completes a fact (head, relation, tail) of the graph CoDEx-M?

The model is ComplEx (Trouillon et al., 2016), which has only tables.
"""

import collections
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.pytrees import Params
from benchmarks.suite import metrics
from benchmarks.suite.task import Batch, Task, dense_and_lazy, group_softmax, metric_on

_WIDTH = 32  # real parts, then imaginary parts
_GROUP = 128  # a triple's negatives are the other tails of its group
_TEST_TRIPLES = 2000


class ComplEx(nn.Module):
    """Scores each (head, relation) against each tail, as the real part of a product of complex vectors."""

    entities: int
    relations: int

    @nn.compact
    def __call__(self, heads: jax.Array, relations: jax.Array, tails: jax.Array) -> jax.Array:
        entity = nn.Embed(self.entities, _WIDTH, name="entities")
        a, b = jnp.split(entity(heads), 2, -1)
        c, d = jnp.split(nn.Embed(self.relations, _WIDTH, name="relations")(relations), 2, -1)
        query = jnp.concatenate([a * c - b * d, a * d + b * c], -1)
        return jnp.einsum("...qd,...td->...qt", query, entity(tails))


def build(name: str, folder: Path) -> Task:
    """Returns the task, whose loss is a softmax over the tails in a group of facts."""
    train, validation, test = data.load_codex(folder)
    triples = np.concatenate([train, validation, test])
    model: Any = ComplEx(int(triples[:, ::2].max()) + 1, int(triples[:, 1].max()) + 1)
    log_counts = np.log1p(np.bincount(train[:, 2], minlength=model.entities)).astype(np.float32)

    def examples(facts: np.ndarray) -> Batch:
        head, relation, tail = np.moveaxis(facts, -1, 0)
        return {"head": head, "relation": relation, "tail": tail, "log_count": log_counts[tail]}

    def loss(params: Params, batch: Batch) -> jax.Array:
        logits = model.apply(params, batch["head"], batch["relation"], batch["tail"])
        return group_softmax(logits, batch["log_count"])

    def hits(params: Params) -> float:
        """Returns the share of test facts whose tail is among the best 10, not counting other true tails."""
        asked = test[:_TEST_TRIPLES]
        known = collections.defaultdict(set)
        for head, relation, tail in triples.tolist():
            known[head, relation].add(tail)
        others = metrics.indicator([known[h, r] - {t} for h, r, t in asked.tolist()], model.entities)
        scores = model.apply(params, asked[:, 0], asked[:, 1], np.arange(model.entities))
        return metrics.recall(scores, others, metrics.indicator(asked[:, 2:], model.entities), k=10)

    validation = np.random.default_rng(0).permutation(validation)[: len(validation) // _GROUP * _GROUP]
    return Task(
        name,
        50,
        (64, _GROUP),
        examples(train),
        init=lambda key: model.init(key, *train[:1].T),
        loss=loss,
        validation_loss=metric_on(loss, examples(validation.reshape(-1, _GROUP, 3))),
        metric="Hits@10",
        test_metric=hits,
        baselines=dense_and_lazy("adam", "adagrad"),  # with tables alone, Muon is Adam
    )
