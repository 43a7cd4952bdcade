"""Models with one batch each, for measuring what a step costs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.suite import tasks
from benchmarks.timing import training_step


class Model(NamedTuple):
    loss_fn: Callable[[Any, Any], jax.Array]
    init: Callable[[], Any]
    batch: Any

    def step(self, optimizer: str, sparse: bool, **options: Any) -> tuple[Any, tuple[Any, ...]]:
        """The jitted step of "Adam", or of "K-FAC" with those options; and the shapes of its arguments."""
        tx = kj.kfac(0.03, self.loss_fn, self.batch, **options) if optimizer == "K-FAC" else optax.adam(1e-3)
        params = jax.eval_shape(self.init)
        return training_step(tx, self.loss_fn, sparse), (params, jax.eval_shape(tx.init, params), self.batch)


def of_task(name: str, folder: str = "data") -> Model:
    task = tasks.load(name, folder)
    return Model(task.loss, lambda: task.init(jax.random.key(0)), task.batches(1, seed=0)[0])


class Clicks(nn.Module):
    tables: Sequence[tuple[int, int]]
    widths: Sequence[int] = (128, 64)

    @nn.compact
    def __call__(self, batch: Any) -> jax.Array:
        rows = [nn.Embed(*shape)(ids) for shape, ids in zip(self.tables, batch["ids"], strict=True)]
        if "bag" in batch:
            rows.append(kj.linen.EmbedBag(50_000, 16, combiner="mean")(batch["bag"]))
        x = jnp.concatenate(rows, axis=-1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[..., 0]


def clicks(tables: Sequence[tuple[int, int]], size: int = 1024, bag: int = 0) -> Model:
    """Tables of these shapes under an MLP, and a bag of that length. Ids follow Zipf's law."""
    rng, model = np.random.default_rng(0), Clicks(tuple(tables))
    batch: Any = {"ids": [np.int32(rng.zipf(1.2, size) % rows) for rows, _ in tables]}
    batch |= {"clicked": rng.random(size) < 0.3}
    if bag:
        batch["bag"] = np.int32(rng.zipf(1.2, (size, bag)) % 50_000)

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits: Any = model.apply(params, batch)
        return kj.losses.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()

    return Model(loss_fn, lambda: model.init(jax.random.key(0), batch), batch)


def many_tables(count: int, widths: Sequence[int], bag: int = 0) -> Model:
    """Vocabularies from 10 to 100,000 rows, no two alike."""
    lengths = np.geomspace(10, 100_000 - count, count).astype(int) + np.arange(count)
    return clicks([(int(rows), widths[i % len(widths)]) for i, rows in enumerate(lengths)], bag=bag)


class Transformer(nn.Module):
    depth: int
    width: int = 128
    heads: int = 4
    vocabulary: int = 1000
    dtype: Any = jnp.float32  # of the products; the parameters and the logits stay float32

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x, dense = nn.Embed(self.vocabulary, self.width)(ids), functools.partial(nn.Dense, dtype=self.dtype)
        for _ in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(self.heads, self.dtype)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(nn.LayerNorm()(x))))
        return dense(self.vocabulary, name="decoder")(nn.LayerNorm()(x)).astype(jnp.float32)


def transformer(depth: int) -> Model:
    """Unrolled, and of width 128."""
    model, batch = Transformer(depth), np.random.default_rng(0).integers(0, 1000, (8, 32), np.int32)

    def loss_fn(params: Any, ids: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, ids)
        return kj.losses.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    return Model(loss_fn, lambda: model.init(jax.random.key(0), batch), batch)
