"""Heads and towers: which layers they are, how they step, and that they stay calibrated."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_jax_port as kj
from benchmarks import cases
from tests import reference
from tests.support import cross_entropy, make_step, normal

ROWS, WIDTH, BATCH = 20, 4, 12
ROLES = ("a head", "a tower", "under a head")


def rows(p, ids):
    return p["users"][ids[:, 0]]


def others(p, ids):
    return p["items"][ids[:, 1]]


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def scanned(p, ids):
    return jax.lax.scan(lambda x, _: (jnp.tanh(x @ p["a"]), None), rows(p, ids), length=2)[0]


HEAD = {"a": "a head", "users": "under a head"}
TOWERS = {"a": "a tower", "b": "a tower"}
MODELS = {
    "rows": (lambda p, ids: rows(p, ids) @ p["a"] + p["bias"], HEAD),
    "a bag": (lambda p, ids: kj.embedding_bag(p["users"], ids, combiner="mean") @ p["a"], HEAD),
    "a sum": (lambda p, ids: (rows(p, ids) + others(p, ids)) @ p["a"], HEAD | {"items": "under a head"}),
    "learned pooling": (lambda p, ids: jnp.einsum("nkd,k->nd", p["users"][ids], p["pool"]) @ p["a"], HEAD),
    "under remat": (jax.checkpoint(lambda p, ids: rows(p, ids) @ p["a"]), HEAD),
    "in-batch towers": (lambda p, ids: rows(p, ids) @ p["a"] @ (others(p, ids) @ p["b"]).T, TOWERS),
    "paired towers": (lambda p, ids: (rows(p, ids) @ p["a"]) * (others(p, ids) @ p["b"]), TOWERS),
    "cosines": (lambda p, ids: unit(rows(p, ids) @ p["a"]) @ unit(others(p, ids) @ p["b"]).T, TOWERS),
    "one tower": (lambda p, ids: (rows(p, ids) @ p["a"]) * others(p, ids), {"a": "a tower"}),
    "an MLP": (lambda p, ids: jax.nn.relu(rows(p, ids) @ p["a"]) @ p["b"], {}),
    "two linear layers": (lambda p, ids: rows(p, ids) @ p["a"] @ p["b"], {}),
    "a nonlinear input": (lambda p, ids: jnp.tanh(rows(p, ids)) @ p["a"], {}),
    "features beside the rows": (lambda p, ids: jnp.hstack([rows(p, ids)[:, :2], jnp.sin(ids)]) @ p["a"], {}),
    "a recurrence": (scanned, {}),
    "a hidden fallback": (lambda p, ids: jnp.tanh(rows(p, ids) @ p["a"]) @ jnp.sin(p["b"]), {}),
    "a tied decoder": (lambda p, ids: rows(p, ids) @ p["a"] @ p["users"].T, {}),
    "no table": (lambda p, ids: jnp.sin(jnp.tile(ids, 2)) @ p["a"], {}),
}


def parameters():
    shapes = {"users": (ROWS, WIDTH), "items": (ROWS, WIDTH), "bias": (WIDTH,)}
    shapes |= dict.fromkeys("abc", (WIDTH, WIDTH)) | {"pool": (2,)}
    return {name: 0.5 * normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


def roles(loss_fn):
    described = kj.describe(loss_fn, parameters(), np.zeros((BATCH, 2), np.int32))
    return {x.parameter: role for x in described if (role := x.block.split(", ")[-1]) in ROLES}


@pytest.mark.parametrize("tagged", [True, False], ids=["our loss", "the user's"])
@pytest.mark.parametrize("name", MODELS)
def test_a_layer_that_stands_alone_on_tables_is_found_and_no_other(name, tagged):
    model, expected = MODELS[name]

    def loss_fn(p, ids):
        logits = model(p, ids)
        own = -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, :1] % WIDTH, 1)
        return (cross_entropy(logits, ids[:, 0] % WIDTH) if tagged else own).mean()

    assert roles(loss_fn) == expected


def test_a_table_that_also_feeds_an_mlp_keeps_its_step():
    def loss_fn(p, ids):
        outputs = (rows(p, ids) + others(p, ids)) @ p["a"], jax.nn.relu(rows(p, ids) @ p["b"]) @ p["c"]
        return sum(kj.losses.l2_loss(x).mean() for x in outputs)

    assert roles(loss_fn) == {"a": "a head", "items": "under a head"}


def by_hand(is_tower, W, batch):
    """A head's squared error, or that of a tower times another table's rows."""
    users, items = (np.eye(ROWS)[ids] for ids in batch["ids"].T)
    a, other = users @ W["users"], items @ W["items"] if is_tower else 1
    error = a @ W["a"] * other - batch["y"]
    outputs = {"a": error * other, "users": error * other @ W["a"].T, "items": error * (a @ W["a"])}
    inputs, size = {"a": a, "users": users, "items": items}, error.size
    return (
        {name: inputs[name].T @ g / size for name, g in outputs.items()},
        {name: (inputs[name], g / np.sqrt(size)) for name, g in outputs.items()},
        {"users": users.sum(0), "items": items.sum(0)},
    )


@pytest.mark.parametrize("is_tower", [False, True], ids=["head", "tower"])
def test_their_steps_follow_the_manual(x64, is_tower):
    def loss_fn(p, batch):
        outputs = rows(p, batch["ids"]) @ p["a"]
        return kj.losses.l2_loss(outputs * (others(p, batch["ids"]) if is_tower else 1), batch["y"]).mean()

    rng, o = np.random.default_rng(0), SimpleNamespace(**reference.DEFAULTS | {"weight_decay": 0.3})
    kinds = {"a": reference.Head, "users": reference.TableUnderAHead}
    kinds = {"a": reference.Tower, "users": reference.Table, "items": reference.Table} if is_tower else kinds
    params = {name: np.float64(parameters()[name]) for name in kinds}
    ids = rng.integers(0, ROWS, (20, BATCH, 2))
    batches = [{"ids": own, "y": np.sin(own.sum(1, keepdims=True) + np.arange(WIDTH))} for own in ids]
    blocks, model = {name: kind(o) for name, kind in kinds.items()}, functools.partial(by_hand, is_tower)
    expected = reference.train(blocks, params, model, batches, lambda _: 0.03, o)

    tx = kj.kfac(0.03, loss_fn, batches[0], estimator="empirical", weight_decay=0.3)
    step, state = make_step(tx, loss_fn), tx.init(params)
    for t, (batch, weights) in enumerate(zip(batches, expected, strict=True)):
        params, state, _ = step(params, state, batch)
        for name in params:
            np.testing.assert_allclose(params[name], weights[name], atol=2e-6, err_msg=f"{name}, step {t}")


def mean_score(runs):
    """The last steps' noise moves one run's by about 4%, and Adam's by 3%."""
    train = jax.jit(lambda params, batches: runs[0]._replace(params=params, batches=batches).train()[0])
    return np.mean([run.score(train(run.params, run.batches)) for run in runs])


def test_a_head_predicts_the_true_rate():
    runs = [cases.clicks_under_an_mlp(0.01, seed, widths=(16, 1)) for seed in range(12)]
    assert kj.describe(runs[0].loss_fn, runs[0].params, runs[0].example)["layers/0/0"].block.endswith(
        "a head"
    )
    assert mean_score(runs) == pytest.approx(1, abs=0.03)


def test_towers_predict_the_true_rate():
    def logits(p, ids):
        return ((rows(p, ids) @ p["a"] + p["bias"]) * (others(p, ids) @ p["b"])).sum(1)

    def loss_fn(p, batch):
        return kj.losses.sigmoid_binary_cross_entropy(logits(p, batch[0]), batch[1]).mean()

    def run(rng):
        def score(path):
            end = jax.tree.map(lambda x: x[-1], path)
            return jax.nn.sigmoid(logits(end, ids.reshape(-1, 2))).mean() / clicked.mean()

        ids = rng.integers(0, ROWS, (2000, 256, 2))
        clicked = np.float32(rng.random(ids.shape[:2]) < 0.015 * rng.lognormal(0, 0.5, ROWS)[ids].prod(-1))
        return cases.Case(loss_fn, parameters(), (ids, clicked), score)

    assert roles(lambda p, ids: loss_fn(p, (ids, np.zeros(BATCH)))) == TOWERS
    assert mean_score([run(np.random.default_rng(seed)) for seed in range(6)]) == pytest.approx(1, abs=0.03)
