"""A click model and a transformer, on made-up data whose least possible loss is known."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import kfac_jax_port as kj
from benchmarks.models import Clicks, Transformer


class Problem(NamedTuple):
    name: str
    loss_fn: Callable[[Any, Any], jax.Array]
    shapes: Any  # of the parameters
    batches: list[Any]  # no example comes twice, so the loss before a step is a fair score
    guess: float  # the loss of the best constant prediction
    least: float

    def params(self) -> Any:
        """As Flax draws them, but by NumPy: for a GPU, a transformer's `init` takes minutes to compile."""
        rng = np.random.default_rng(0)

        def drawn(path: Any, like: Any) -> np.ndarray:
            layer, kind = (x.key for x in path[-2:])
            if kind in ("bias", "scale"):
                return np.full(like.shape, kind == "scale", np.float32)
            inputs = np.prod(like.shape[:-1]) if layer == "out" else like.shape[kind == "embedding"]
            return rng.standard_normal(like.shape, np.float32) * float(inputs) ** -0.5

        return jax.tree.map_with_path(drawn, self.shapes)


def _entropy(chances: Any) -> float:
    return float(np.mean(scipy.special.entr(chances) + scipy.special.entr(1 - chances)))


def clicks(tables: int, longest: int, width: int, layers: Sequence[int], size: int, steps: int) -> Problem:
    """Vocabularies grow evenly from 10 rows. Each id adds its own amount to the logit."""
    rng, lengths = np.random.default_rng(0), np.geomspace(10, longest, tables).astype(int).tolist()
    # The frequency of an id falls as one over its rank.
    ids = [(rows ** rng.random((steps, size), np.float32)).astype(np.int32) - 1 for rows in lengths]
    effects = (rng.normal(0, 1.5 * tables**-0.5, rows)[own] for rows, own in zip(lengths, ids, strict=True))
    chances = scipy.special.expit(sum(effects) - 3)
    clicked = rng.random(chances.shape) < chances
    batches = [{"ids": np.stack([own[i] for own in ids]), "clicked": clicked[i]} for i in range(steps)]
    model = Clicks(tuple((rows, width) for rows in lengths), tuple(layers))

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits: Any = model.apply(params, batch)
        return kj.losses.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()

    return Problem(
        f"clicks: {tables} tables, {sum(lengths):,} × {width}; batch {size:,}",
        loss_fn,
        jax.eval_shape(model.init, jax.random.key(0), batches[0]),
        batches,
        _entropy(chances.mean()),
        _entropy(chances),
    )


def language(depth: int, width: int, vocabulary: int, shape: tuple[int, int], steps: int) -> Problem:
    """Each token has four successors, which are equally likely. Products are in bfloat16."""
    rng, (size, length) = np.random.default_rng(0), shape
    successors = np.stack([rng.permutation(vocabulary) for _ in range(4)])
    tokens = [rng.integers(0, vocabulary, (steps, size))]
    for _ in range(length):
        tokens.append(successors[rng.integers(0, 4, (steps, size)), tokens[-1]])
    batches = list(np.stack(tokens, -1).astype(np.int32))
    model = Transformer(depth, width, max(width // 64, 1), vocabulary, jnp.bfloat16)

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, tokens[:, :-1])
        return kj.losses.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return Problem(
        f"transformer: {depth} × {width}, {vocabulary:,} tokens; batch {size} × {length:,}",
        loss_fn,
        jax.eval_shape(model.init, jax.random.key(0), batches[0]),
        batches,
        float(np.log(vocabulary)),
        float(np.log(4)),
    )


def problems(small: bool) -> Iterator[Problem]:
    """Makes each problem when it is asked for. The quickest to compile comes first, and the slowest next."""
    if small:
        yield clicks(4, 1000, 8, (32,), 1024, 128)
        yield language(1, 32, 64, (8, 16), 128)
        return
    large_clicks = functools.partial(clicks, 26, 4_000_000, 32, (1024, 512, 256), steps=192)
    yield large_clicks(8192)
    yield language(12, 768, 32_768, (16, 1024), 192)
    yield large_clicks(65_536)
