"""A deep model's inputs change quickly, so it has more refreshes early in its run."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_jax_port as kj
from kfac_jax_port._curvature import make_plan
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._tracing import trace
from tests.support import cross_entropy, normal, reference
from tests.support.runs import compiled_together, training


def _layer(x, kernel):
    return x + jnp.tanh(x @ kernel) / 4


def _unrolled(kernels, x):
    for kernel in kernels:
        x = _layer(x, kernel)
    return x


def _scanned(kernels, x):
    return jax.lax.scan(lambda x, kernel: (_layer(x, kernel), None), x, kernels)[0]


def _squared(model):
    return lambda params, x: kj.losses.l2_loss(model(params, x)).mean()


@pytest.mark.parametrize(
    ("model", "shapes", "depth"),
    [
        (_unrolled, [(4, 4)] * 5, 5),
        (lambda p, x: _scanned(p[0], x), [(20, 4, 4)], 20),
        (lambda p, x: _scanned(p[2], _scanned(p[1], x @ p[0])), [(4, 4), (7, 4, 4), (9, 4, 4)], 17),
        (lambda p, x: _unrolled(p[:3], x) * _unrolled(p[3:], x), [(4, 4)] * 5, 3),
        (lambda p, x: jnp.tanh(jnp.einsum("bi,eio->beo", x, p[0])) @ p[1], [(30, 4, 4), (4, 4)], 2),
        (lambda p, x: _unrolled(p * 15, x), [(4, 4)] * 2, 2),
        (lambda p, x: jax.lax.fori_loop(0, 30, lambda _, x: _unrolled(p, x), x), [(4, 4)] * 2, 2),
        (lambda p, x: jnp.tanh(x * p[0]) + p[1], [(4,)] * 2, 0),
    ],
    ids=["unrolled", "scanned", "two scans", "towers", "experts", "shared", "recurrent", "no kernel"],
)
def test_depth_counts_the_kernels_that_the_data_passes_in_turn(model, shapes, depth):
    params = [np.ones(shape, np.float32) for shape in shapes]
    program = trace(_squared(model), params, np.ones((3, 4), np.float32), False, None)
    assert Stacking(make_plan(program, "auto", {})).depth == depth


def test_a_deep_model_is_refreshed_when_the_manual_says():
    depth, every, steps = 18, 6, 50  # 6 is no power of two, so the gap before its first multiple is long
    loss_fn, kernels, x = _squared(_scanned), normal(0, depth, 4, 4), normal(1, 32, 4)

    @jax.jit
    def refreshes(rate):
        tx = kj.kfac(rate, loss_fn, x, update_every=every)

        def step(state, _):
            state = tx.update(jax.grad(loss_fn)(kernels, x), state, kernels, batch=x)[1]
            return state, state.history.refreshes[0]

        return jax.lax.scan(step, tx.init(kernels), length=steps)[1]

    rates = [*(kj.schedule(99, scale) for scale in (2.0, 0.7, 0.1)), 0.03]
    for rate, p in zip(rates, (3, 2, 1, 1), strict=True):
        wanted = np.cumsum([reference.is_due(t, every, p) for t in range(steps)])
        np.testing.assert_array_equal(refreshes(rate), wanted)


def _transformer_loss(params, tokens):
    def normalized(x):
        return jax.nn.standardize(x, epsilon=1e-6)

    def layer(x, p):
        q, k, v = (normalized(x)[:, :, None] @ p[name] for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0] @ p["out"]
        return x + jax.nn.gelu(normalized(x) @ p["up"]) @ p["down"], None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens[:, :-1]], params["layers"])
    return cross_entropy(normalized(x) @ params["decoder"], tokens[:, 1:]).mean()


@compiled_together
def test_a_deep_transformer_learns_at_a_high_rate():
    """The high rate stands in for a great width. With a shallow model's refreshes, a guess is better."""
    rng, layers, width, words = np.random.default_rng(0), 12, 48, 512

    def drawn(*shape):
        return rng.standard_normal(shape, np.float32) * width**-0.5

    blocks = {name: drawn(layers, width, width) for name in ("q", "k", "v", "out", "up", "down")}
    params = {"embedding": drawn(words, width), "layers": blocks, "decoder": drawn(width, words)}
    successors, first = rng.permutation(words), rng.integers(0, words, (30, 6))
    tokens = itertools.accumulate(range(64), lambda token, _: successors[token], initial=first)
    batches = list(np.stack(list(tokens), -1).astype(np.int32))
    tx = kj.kfac(kj.schedule(192, scale=6), _transformer_loss, batches[0])
    _, _, losses = yield training(tx, _transformer_loss, params, batches)
    assert losses[15:].mean() < np.log(words) - 1
