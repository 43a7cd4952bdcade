"""Small made-up problems on which a careless step goes wrong, for the tests and `benchmarks.constants`."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

import kfac_jax_port as kj

RATE = 0.03
_bernoulli = kj.losses.sigmoid_binary_cross_entropy
_categorical = kj.losses.softmax_cross_entropy_with_integer_labels


class Case(NamedTuple):
    loss_fn: Callable[[Any, Any], jax.Array]
    params: Any
    batches: Any  # stacked on their first axis
    score: Callable[[Any], Any]  # of the parameters after each step, stacked likewise
    decays: bool = True  # whether the rate is `kj.schedule`, or else a constant `RATE`
    options: Mapping[str, Any] = {}  # for `kj.kfac`

    @property
    def example(self) -> Any:
        return jax.tree.map(lambda x: x[0], self.batches)

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.batches)[0])

    @property
    def schedule(self) -> optax.Schedule:
        return kj.schedule(self.steps) if self.decays else optax.constant_schedule(RATE)

    def train(self, tx: Any = None, whole_path: bool = True) -> tuple[Any, Any]:
        """The parameters after each step or only the last, and the last state. By default K-FAC's."""
        tx = optax.with_extra_args_support(
            tx or kj.kfac(self.schedule, self.loss_fn, self.example, **self.options)
        )

        def step(run: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], Any]:
            updates, state = tx.update(jax.grad(self.loss_fn)(run[0], batch), run[1], run[0], batch=batch)
            params = optax.apply_updates(run[0], updates)
            return (params, state), params if whole_path else None

        (last, state), path = jax.jit(lambda p, b: jax.lax.scan(step, (p, tx.init(p)), b))(
            self.params, self.batches
        )
        return path if whole_path else jax.tree.map(lambda x: x[None], last), state


def at_end(score: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda path: score(jax.tree.map(lambda x: x[-1], path))


def mlp(rng: np.random.Generator, *widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in itertools.pairwise(widths)]


def apply_mlp(layers: Any, x: Any, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = activation(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _chances(rng: np.random.Generator, mean: float, *shape: int) -> np.ndarray:
    odds = rng.lognormal(0, 0.7, shape)
    return mean * odds / odds.mean()


def clicks(share: float, seed: int = 0) -> Case:
    """A logit for each id, and a bias. The score is the predicted over the true rate of clicks."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 500, (2000, 256))
    clicked = rng.random(ids.shape) < _chances(rng, share, 500)[ids]
    return Case(
        lambda p, batch: _bernoulli(p["table"][batch[0]] + p["bias"], batch[1]).mean(),
        {"table": np.zeros(500), "bias": np.zeros(())},
        (ids, np.float32(clicked)),
        at_end(lambda p: jax.nn.sigmoid(p["table"] + p["bias"]).mean() / clicked.mean()),
    )


def clicks_under_an_mlp(share: float, seed: int = 0, widths: tuple[int, ...] = (16, 32, 1)) -> Case:
    """Two tables, with the same score. With the widths `(16, 1)` they are under a head."""
    rng = np.random.default_rng(seed)
    ids = np.stack([rng.integers(0, 500, (2000, 256)), rng.zipf(1.3, (2000, 256)) % 200], -1)
    chances = _chances(rng, share, 500)[ids[..., 0]] * _chances(rng, 1, 200)[ids[..., 1]]
    clicked = rng.random(chances.shape) < chances

    def logits(p: Any, ids: Any) -> jax.Array:
        rows = jnp.concatenate([p["users"][ids[:, 0]], p["items"][ids[:, 1]]], 1)
        return apply_mlp(p["layers"], rows, jax.nn.relu)[:, 0]

    tables = {"users": rng.normal(0, 0.05, (500, 8)), "items": rng.normal(0, 0.05, (200, 8))}
    return Case(
        lambda p, batch: _bernoulli(logits(p, batch[0]), batch[1]).mean(),
        tables | {"layers": mlp(rng, *widths)},
        (ids, np.float32(clicked)),
        at_end(lambda p: jax.nn.sigmoid(logits(p, ids.reshape(-1, 2))).mean() / clicked.mean()),
    )


def rare_positives(share: float, seed: int = 0) -> Case:
    """Most batches have none. The score is the expected loss over the best possible."""
    rng = np.random.default_rng(seed)
    ids, chances = rng.integers(0, 20, (2000, 64)), _chances(rng, share, 20)
    best = optax.sigmoid_binary_cross_entropy(jax.scipy.special.logit(chances), chances).mean()

    def loss_fn(p: Any, batch: Any) -> jax.Array:
        return _bernoulli(apply_mlp(p["layers"], p["table"][batch[0]], jnp.tanh)[:, 0], batch[1]).mean()

    return Case(
        loss_fn,
        {"table": rng.normal(0, 0.3, (20, 4)), "layers": mlp(rng, 4, 8, 1)},
        (ids, np.float32(rng.random(ids.shape) < chances[ids])),
        at_end(lambda p: loss_fn(p, (np.arange(20), chances)) / best),
    )


def noisy_labels(share: float, seed: int = 0) -> Case:
    """The id gives the class away, but for a few random labels. The score is as in `rare_positives`."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 30, (9000, 16))
    labels = np.where(rng.random(ids.shape) < share, rng.integers(0, 3, ids.shape), ids % 3)
    chances = (1 - share) * np.eye(3)[np.arange(30) % 3] + share / 3

    def logits(p: Any, ids: Any) -> jax.Array:
        return apply_mlp(p["layers"], p["table"][ids], jax.nn.relu)

    def loss(logits: Any) -> jax.Array:
        return optax.softmax_cross_entropy(logits, chances).mean()

    return Case(
        lambda p, batch: _categorical(logits(p, batch[0]), batch[1]).mean(),
        {"table": rng.normal(0, 0.3, (30, 8)), "layers": mlp(rng, 8, 16, 3)},
        (ids, labels),
        at_end(lambda p: loss(logits(p, np.arange(30))) / loss(np.log(chances))),
    )


def small_tied_table(spread: float, seed: int = 0) -> Case:
    """The next item is from the history's group of 50. The score is the loss over the best possible."""
    rng = np.random.default_rng(seed)
    items = rng.integers(0, 10, (320, 128, 1)) * 50 + rng.integers(0, 50, (320, 128, 6))

    def loss_fn(table: Any, items: Any) -> jax.Array:
        return _categorical(table[items[:, 1:]].mean(1) @ table.T, items[:, 0]).mean()

    fresh = items[300:].reshape(-1, 6)
    return Case(
        loss_fn,
        rng.normal(0, spread, (500, 32)),
        items[:300],
        at_end(lambda p: loss_fn(p, fresh) / np.log(50)),
    )


def small_layers_without_biases(spread: float, seed: int = 0) -> Case:
    """The id gives the class away. The score is the loss over that of a uniform guess."""
    rng = np.random.default_rng(seed)

    def loss_fn(p: Any, ids: Any) -> jax.Array:
        layers = [(kernel, 0) for kernel in p["kernels"]]
        return _categorical(apply_mlp(layers, p["table"][ids], jax.nn.relu), ids % 32).mean()

    params = {"table": rng.normal(0, spread, (200, 32)), "kernels": list(rng.normal(0, spread, (4, 32, 32)))}
    return Case(
        loss_fn,
        params,
        rng.integers(0, 200, (300, 128)),
        at_end(lambda p: loss_fn(p, np.arange(200)) / np.log(32)),
    )


def unlike_features(times: float, seed: int = 0, form: str = "kernel") -> Case:
    """Exact regression, with one feature in other units. The score is the share of the loss that is left."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(256, 4))
    batch = x * [times, 1, 1, 1], x @ rng.normal(0, 0.5, 4) + 0.3

    def loss_fn(p: Any, batch: Any) -> jax.Array:
        sums = batch[0] @ p["w"] if form == "kernel" else (batch[0] * p["w"]).sum(1)
        return kj.losses.l2_loss(sums + p["b"], batch[1]).mean()

    params, batches = {"w": np.zeros(4), "b": np.zeros(())}, tuple(np.stack([x] * 300) for x in batch)
    return Case(loss_fn, params, batches, at_end(lambda p: loss_fn(p, batch) / loss_fn(params, batch)))


def rare_output(share: float, seed: int = 0) -> Case:
    """One layer gives a rare label beside two common ones. The score is its predicted over its true rate."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3000, 64, 6))
    chances = jax.nn.sigmoid(
        x @ rng.normal(0, 0.3, (6, 3)) + jax.scipy.special.logit(np.array([share, 0.3, 0.5]))
    )
    labels = np.asarray(rng.random(chances.shape) < chances, np.float32)
    return Case(
        lambda p, batch: _bernoulli(apply_mlp(p, batch[0], jnp.tanh), batch[1]).mean(),
        mlp(rng, 6, 3),
        (x, labels),
        at_end(lambda p: jax.nn.sigmoid(apply_mlp(p, x, jnp.tanh))[..., 0].mean() / labels[..., 0].mean()),
    )


def _regression(w: ArrayLike, batch: Any) -> jax.Array:
    return kj.losses.l2_loss(batch[0] @ w, batch[1]).mean()


def corrupt_batch(size: float, seed: int = 0) -> Case:
    """One batch's inputs are that many times too large. The score is the loss 300 steps on, over the best."""
    rng = np.random.default_rng(seed)
    x, truth = rng.normal(size=(2348, 32, 8)), rng.normal(size=(8, 4))
    y = x @ truth + 0.3 * rng.normal(size=(2348, 32, 4))
    clean = x[:100].reshape(-1, 8), y[:100].reshape(-1, 4)
    x[2048] *= size
    return Case(
        _regression,
        np.zeros((8, 4)),
        (x, y),
        at_end(lambda w: _regression(w, clean) / _regression(truth, clean)),
    )


def late_feature(size: float, seed: int = 0) -> Case:
    """It is zero until late in the run. The score is the greatest change of the outputs, over the rate."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2400, 32, 8))
    x[..., 0] *= np.where(np.arange(2400) < 2100, 0, size)[:, None]
    y = x @ rng.normal(size=(8, 4)) + 0.3 * rng.normal(size=(2400, 32, 4))

    def longest(path: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.mean((x[1:] @ jnp.diff(path, axis=0)) ** 2, (1, 2))).max() / RATE

    return Case(_regression, np.zeros((8, 4)), (x, y), longest, decays=False)


def faint_feature(size: float, seed: int = 0) -> Case:
    """It is rare, useless and that faint. The score is the loss where it is 1, over the best possible."""
    rng = np.random.default_rng(seed)
    x, truth = rng.normal(size=(300, 256, 8)), rng.normal(size=(8, 4)) * (np.arange(8) > 0)[:, None]
    y = x @ truth + 0.3 * rng.normal(size=(300, 256, 4))
    fresh = x[0].copy(), y[0]
    x[..., 0] = size * (rng.random((300, 256)) < 0.005)
    return Case(
        _regression,
        np.zeros((8, 4)),
        (x, y),
        at_end(lambda w: _regression(w, fresh) / _regression(truth, fresh)),
    )


def _last_steps(path: jax.Array, changes: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The RMS change of the outputs in the last 200 steps, over the rate."""
    return jnp.sqrt(jnp.mean(changes(jnp.diff(path[-201:], axis=0)) ** 2)) / RATE


def drifting_ids(steps: float, seed: int = 0) -> Case:
    """After that many steps, other ids take over. The score is their loss 600 steps on, over the least."""
    rng = np.random.default_rng(seed)
    ids, truth = rng.integers(0, 10, (int(steps) + 600, 64)), rng.normal(0, 2, 20)
    ids[-600:] += 10
    return Case(
        lambda table, batch: kj.losses.l2_loss(table[batch[0]], batch[1]).mean(),
        np.zeros(20),
        (ids, truth[ids] + rng.normal(size=ids.shape)),
        at_end(lambda table: 1 + jnp.mean((table - truth)[10:] ** 2)),
        decays=False,
    )


def falling_gradient(times: float, seed: int = 0) -> Case:
    """Late in a long run the loss gets that many times smaller. The score is a step's size over the rate."""
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(100_000) < 88_000, 1, 1 / times)
    return Case(
        lambda w, batch: batch[2] * _regression(w, batch),
        np.zeros((2, 1)),
        (rng.normal(size=(100_000, 8, 2)), 10 * rng.normal(size=(100_000, 8, 1)), weights),
        lambda path: _last_steps(path, lambda steps: 2**0.5 * steps),
        decays=False,
    )
