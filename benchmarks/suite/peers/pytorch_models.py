"""The losses of the large table tasks in PyTorch, as functions of the Flax models' own parameters.

`layers` is a model's `params["params"]`, and `batch` one of its batches, both with tensors for arrays.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.suite.tasks.globo import CONTEXT

Tensors = dict[str, Any]  # nested


def is_sparse(table: Tensor) -> bool:
    """Returns whether a table gets sparse gradients. For a short one, dense ones are faster."""
    return len(table) > 4096


def _rows(layer: Tensors, ids: Tensor) -> Tensor:
    return functional.embedding(ids, layer["embedding"], sparse=is_sparse(layer["embedding"]))


def _mlp(layers: Tensors, x: Tensor, names: list[str] | None = None) -> Tensor:
    """Applies the dense layers `names`, by default three in their order, with a ReLU between them."""
    *batch_shape, width = x.shape
    x = x.reshape(-1, width)
    for index, name in enumerate(names or ["Dense_0", "Dense_1", "Dense_2"]):
        x = torch.addmm(layers[name]["bias"], x.relu_() if index else x, layers[name]["kernel"])
    return x.reshape(*batch_shape, -1)


def _group_softmax(queries: Tensor, items: Tensor, log_count: Tensor) -> Tensor:
    logits = torch.baddbmm(-log_count[:, None, :], queries, items.mT)
    labels = torch.arange(logits.shape[1]).repeat(len(logits))
    return functional.cross_entropy(logits.flatten(0, 1), labels)


def _globo(layers: Tensors, batch: Tensors) -> Tensor:
    articles = _rows(layers["articles"], torch.cat([batch["history"], batch["article"][..., None]], -1))
    history, candidates = articles.split([articles.shape[-2] - 1, 1], -2)
    x = torch.cat([history.flatten(-2), *(_rows(layers[field], batch[field]) for field in CONTEXT)], -1)
    queries = _mlp(layers, x, ["Dense_1", "Dense_0"])  # Flax numbers the outer layer first
    return _group_softmax(queries, candidates.squeeze(-2), batch["log_count"])


def _ngrams(layers: Tensors, batch: Tensors) -> Tensor:
    names = (f"Embed_{index}" for index in itertools.count())
    rows = [_rows(layers[name], ids) for name, ids in zip(names, batch["ngrams"].unbind(-1), strict=False)]
    return functional.cross_entropy(_mlp(layers, torch.cat(rows, -1)), batch["next"].long())


def _hashed(layers: Tensors, batch: Tensors) -> Tensor:
    logits = _mlp(layers, _rows(layers["Embed_0"], batch["ids"]).flatten(-2)).squeeze(-1)
    return functional.binary_cross_entropy_with_logits(logits, batch["clicked"])


def _words(layers: Tensors, batch: Tensors) -> Tensor:
    words, neighbours = _rows(layers["words"], batch["word"]), _rows(layers["neighbours"], batch["neighbour"])
    return _group_softmax(words, neighbours, batch["log_count"])


def _jester(layers: Tensors, batch: Tensors) -> Tensor:
    user, joke = _rows(layers["users"], batch["user"]), _rows(layers["jokes"], batch["joke"])
    ratings = _mlp(layers, torch.cat([user, joke, user * joke], -1)).squeeze(-1)
    return functional.mse_loss(ratings, batch["rating"]) / 2


LOSSES: dict[str, Callable[[Tensors, Tensors], Tensor]] = {  # by the task's name
    "globo": _globo,
    "ngrams": _ngrams,
    "hashed": _hashed,
    "words": _words,
    "jester": _jester,
}
