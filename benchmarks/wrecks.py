"""Made-up copies of ordinary models that a step of a fixed size wrecks, or trains far too slowly.

Each score is the loss on fresh examples over the least possible one, unless its docstring says otherwise.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.cases import Case, apply_mlp, at_end, mlp

_bernoulli = kj.losses.sigmoid_binary_cross_entropy
_FRESH = 40  # batches that are held out


def _case(
    loss_fn: Any, params: Any, batches: Any, least: float, epochs: int = 1, fresh: int = _FRESH
) -> Case:
    """Holds the first batches out, and repeats the others for `epochs`, in another order each time."""
    held_out = jax.tree.map(lambda x: np.concatenate(x[:fresh]), batches)
    rng, (steps, size) = np.random.default_rng(0), np.shape(batches[0][fresh:])[:2]
    order = np.concatenate([rng.permutation(steps * size) for _ in range(epochs)]).reshape(-1, size)
    training = jax.tree.map(lambda x: np.concatenate(x[fresh:])[order], batches)
    options = {"steps_per_epoch": steps} if epochs > 1 else {}
    return Case(loss_fn, params, training, at_end(lambda p: loss_fn(p, held_out) / least), options=options)


def _pair_effects(rng: np.random.Generator, ids: np.ndarray, rows: int, product: float = 1.0) -> np.ndarray:
    """For pairs of ids: two biases and a product of rank 4, with a variance of about 1."""
    (a, b), (u, v) = rng.normal(0, 0.55, (2, rows)), rng.normal(0, 0.66, (2, rows, 4))
    return a[ids[..., 0]] + b[ids[..., 1]] + product * (u[ids[..., 0]] * v[ids[..., 1]]).sum(-1)


def _dot(p: Any, ids: Any) -> jax.Array:
    return (p["u"][ids[:, 0]] * p["v"][ids[:, 1]]).sum(1)


def ratings(times: float, seed: int = 0) -> Case:
    """Two bare tables on ratings around 3.5, multiplied by `times`: six epochs in batches of 32."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 300, (1450, 32, 2))
    stars = times * (3.5 + 0.75 * _pair_effects(rng, ids, 300) + rng.normal(0, 0.65, ids.shape[:2]))
    return _case(
        lambda p, batch: kj.losses.squared_error(_dot(p, batch[0]), batch[1]).mean(),
        dict(zip("uv", rng.uniform(-0.05, 0.05, (2, 300, 32)), strict=True)),
        (ids, stars),
        (0.65 * times) ** 2,
        epochs=6,
        fresh=200,
    )


def sparse_ratings(epochs: float, seed: int = 0) -> Case:
    """A biased factorization with no penalty. Most films have few ratings. K-FAC is told of no epochs."""
    rng = np.random.default_rng(seed)
    ids = np.stack([rng.integers(0, 600, (50, 2048)), np.int32(8000 * rng.random((50, 2048)) ** 3)], -1)
    stars = 0.7 * _pair_effects(rng, ids, 8000, 0.3) + rng.normal(0, 0.8, ids.shape[:2])

    def loss_fn(p: Any, batch: Any) -> jax.Array:
        biases = p["a"][batch[0][:, 0]] + p["b"][batch[0][:, 1]]
        return kj.losses.l2_loss(_dot(p, batch[0]) + biases, batch[1]).mean()

    shapes = {"u": (600, 32), "v": (8000, 32), "a": (600,), "b": (8000,)}
    params = {name: rng.normal(0, 0.05, shape) for name, shape in shapes.items()}
    return _case(loss_fn, params, (ids, stars), 0.8**2 / 2, int(epochs), fresh=8)._replace(options={})


def news(steps: float, seed: int = 0) -> Case:
    """Readers pick new articles on their own topic. The score is the last batch's loss over a guess's."""
    rng = np.random.default_rng(seed)
    users = rng.integers(0, 200, (int(steps), 128))
    articles = 8 * (np.arange(int(steps))[:, None] // 50 + rng.integers(0, 4, users.shape)) + users % 8

    def loss_fn(p: Any, batch: Any) -> jax.Array:
        logits = apply_mlp(p["layers"], p["u"][batch[0]], jax.nn.relu) @ p["v"][batch[1]].T
        return kj.losses.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(128)).mean()

    tables = {"u": rng.normal(0, 0.05, (200, 8)), "v": rng.normal(0, 0.05, (articles.max() + 1, 8))}
    score = at_end(lambda p: loss_fn(p, (users[-1], articles[-1])) / np.log(128))
    return Case(loss_fn, tables | {"layers": mlp(rng, 8, 16, 8)}, (users[:-1], articles[:-1]), score, False)


def counts(median: float, seed: int = 0) -> Case:
    """A Poisson loss on `exp(u·v + b[u] + c)`, for counts with that median."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 500, (1000 + _FRESH, 512, 2))
    (u, v), bias = rng.normal(0, 0.45, (2, 500, 4)), rng.normal(0, 0.5, 500)
    truth = np.log(median) + bias[ids[..., 0]] + (u[ids[..., 0]] * v[ids[..., 1]]).sum(-1)
    seen = rng.poisson(np.exp(truth)).astype(np.float32)

    def loss(log_mean: Any, seen: Any) -> jax.Array:
        return (jnp.exp(log_mean) - seen * log_mean + jax.scipy.special.gammaln(seen + 1)).mean()

    return _case(
        lambda p, batch: loss(_dot(p, batch[0]) + p["b"][batch[0][:, 0]] + p["c"], batch[1]),
        dict(zip("uv", rng.normal(0, 0.1, (2, 500, 8)), strict=True))
        | {"b": np.zeros(500), "c": np.zeros(())},
        (ids, seen),
        float(loss(truth[:_FRESH], seen[:_FRESH])),
    )


def scarce_clicks(share: float, seed: int = 0) -> Case:
    """`a[i] + b[j] + u[i]·v[j] + c`. The score is the predicted over the true rate of clicks, and the
    expected loss over a constant's."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 2000, (1000, 1024, 2))
    odds = np.exp(0.7 * _pair_effects(rng, ids, 2000))
    chances = share * odds / odds.mean()
    clicked = np.float32(rng.random(chances.shape) < chances)

    def logits(p: Any, ids: Any) -> jax.Array:
        return p["a"][ids[:, 0]] + p["b"][ids[:, 1]] + _dot(p, ids) + p["c"]

    def score(p: Any) -> jax.Array:
        found, true = logits(p, ids[:200].reshape(-1, 2)), chances[:200].ravel()
        constant = optax.sigmoid_binary_cross_entropy(jax.scipy.special.logit(share), share)
        loss = optax.sigmoid_binary_cross_entropy(found, true).mean()
        return jnp.stack([jax.nn.sigmoid(found).mean() / clicked.mean(), loss / constant])

    biases = {"a": np.zeros(2000), "b": np.zeros(2000), "c": np.zeros(())}
    return Case(
        lambda p, batch: _bernoulli(logits(p, batch[0]), batch[1]).mean(),
        dict(zip("uv", rng.normal(0, 0.05, (2, 2000, 8)), strict=True)) | biases,
        (ids, clicked),
        at_end(score),
    )


def _rows_and_numbers(p: Any, ids: Any, numbers: Any) -> jax.Array:
    inputs = jnp.concatenate([p["u"][ids[:, 0]], p["v"][ids[:, 1]], numbers], 1)
    return apply_mlp(p["layers"], inputs, jax.nn.relu)[:, 0]


def _under_an_mlp(rng: np.random.Generator, rows: int, numbers: int, *widths: int) -> dict[str, Any]:
    tables = dict(zip("uv", rng.normal(0, 0.05, (2, rows, 8)), strict=True))
    return tables | {"layers": mlp(rng, 16 + numbers, *widths, 1)}


def _clicks(
    rng: np.random.Generator, params: Any, ids: Any, numbers: Any, truth: Any, **options: int
) -> Case:
    clicked, fresh = (
        np.asarray(rng.random(truth.shape) < jax.nn.sigmoid(truth), np.float32),
        options.get("fresh", _FRESH),
    )
    return _case(
        lambda p, batch: _bernoulli(_rows_and_numbers(p, *batch[:2]), batch[2]).mean(),
        params,
        (ids, numbers, clicked),
        float(optax.sigmoid_binary_cross_entropy(truth[:fresh], clicked[:fresh]).mean()),
        **options,
    )


def raw_features(size: float, seed: int = 0) -> Case:
    """Rows are joined to four numbers of about that size, which are not centred."""
    rng = np.random.default_rng(seed)
    ids, x = rng.integers(0, 300, (600 + _FRESH, 256, 2)), rng.normal(size=(600 + _FRESH, 256, 4))
    truth = _pair_effects(rng, ids, 300) + x @ [0.8, -0.5, 0.3, 0] - 1
    numbers = size * (1 + 0.4 * x) * [1, 1.3, 1.5, 0.15]
    return _clicks(rng, _under_an_mlp(rng, 300, 4, 64, 32), ids, numbers, truth)


def raw_count(size: float, seed: int = 0) -> Case:
    """Rows are joined to a count with that median and a heavy tail, under one hidden layer."""
    rng = np.random.default_rng(seed)
    ids, x = rng.integers(0, 100, (2500 + 200, 32, 2)), rng.normal(size=(2500 + 200, 32, 1))
    truth = 1.5 * _pair_effects(rng, ids, 100)
    return _clicks(rng, _under_an_mlp(rng, 100, 1, 32), ids, size * np.exp(2 * x), truth, fresh=200)


def repeated_clicks(epochs: float, seed: int = 0) -> Case:
    """A click model with ten examples a row, for that many epochs."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 2000, (160 + 100, 128, 2))
    params, none = _under_an_mlp(rng, 2000, 0, 32), np.zeros((*ids.shape[:2], 0))
    return _clicks(rng, params, ids, none, _pair_effects(rng, ids, 2000), epochs=int(epochs), fresh=100)


def large_targets(times: float, seed: int = 0, mean: float = 2.0, loss: Any = kj.losses.l2_loss) -> Case:
    """Regression under an MLP, on targets with that spread. Their `mean` is in the same unit."""
    rng = np.random.default_rng(seed)
    ids, x = rng.integers(0, 300, (600 + _FRESH, 256, 2)), rng.normal(size=(600 + _FRESH, 256, 2))
    truth = times * (mean + 0.8 * _pair_effects(rng, ids, 300, 0) + 0.6 * x[..., 0] + 0.4 * abs(x[..., 1]))
    targets = truth + times * rng.normal(0, 0.3, truth.shape)
    return _case(
        lambda p, batch: loss(_rows_and_numbers(p, *batch[:2]), batch[2]).mean(),
        _under_an_mlp(rng, 300, 2, 64, 32),
        (ids, x, targets),
        float(loss(truth[:_FRESH], targets[:_FRESH]).mean()),
    )
