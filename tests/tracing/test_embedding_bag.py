"""`embedding_bag`: values, gradients, curvature and memory."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads

import kfac_jax_port as kj
from tests.support import cross_entropy, normal, train
from tests.support.curvature import fisher_matrix, jacobian, random
from tests.support.runs import Call, compiled_together, training

COMBINERS = ["sum", "mean", "sqrtn", "max"]
IDS = np.array([[1, 4, 4], [0, 0, 0], [2, 0, 5], [3, 1, 0]], "int32")  # 0 is padding
WEIGHTS = np.array([[1, 2, 3], [1, 1, 1], [0.5, 9, 2], [1, 4, 9]])


def unfused(table, ids, weights, combiner, max_norm=None):
    rows, weights = table[ids], (ids > 0) * (1.0 if weights is None else weights)
    if max_norm:
        rows = rows * jnp.minimum(1, max_norm / jnp.linalg.norm(rows, axis=-1, keepdims=True))
    empty = ~(ids > 0).any(-1, keepdims=True)
    if combiner == "max":
        return jnp.where(empty, 0, jnp.where(ids[..., None] > 0, rows, -1e9).max(-2))
    power = {"sum": 0, "mean": 1, "sqrtn": 2}[combiner]
    divisor = ((weights**power).sum(-1, keepdims=True) + empty) ** (1 / power) if power else 1
    return (rows * weights[..., None]).sum(-2) / divisor


def in_form(form, table, ids, weights, **options):
    """The same bags of three entries, as each form of input."""
    if form == "padded":
        return kj.embedding_bag(table, ids, weights, padding_id=0, **options)
    flat = jnp.append(ids.ravel(), jnp.array([0, 0]))  # filled up to a static size
    values = None if weights is None else jnp.append(weights.ravel(), jnp.ones(2))
    if form == "offsets":
        return kj.embedding_bag(
            table, flat, values, offsets=3 * jnp.arange(len(ids)), padding_id=0, **options
        )
    indices = jnp.stack([jnp.arange(len(flat)) // 3, flat], axis=1)[::-1]
    matrix = BCOO(
        (jnp.ones(len(flat)) if values is None else values[::-1], indices), shape=(len(ids), len(table))
    )
    return kj.embedding_bag(table, matrix, padding_id=0, **options)


FORMS = [("padded", "sqrtn"), ("padded", "max"), ("offsets", "sum"), ("offsets", "max"), ("bcoo", "mean")]


@jax.jit
def ours_and_unfused(table, ids, weights):
    """Returns, for each of `FORMS`, the bags, their dense gradients, and the table's row-sparse gradient."""

    def results(form, combiner):
        given = None if combiner == "max" else weights
        ours = functools.partial(in_form, form, combiner=combiner, max_norm=1.5)
        theirs = functools.partial(unfused, combiner=combiner, max_norm=1.5)

        def value_and_gradients(pool):
            return pool(table, ids, given), jax.grad(lambda t, w: jnp.sin(pool(t, ids, w)).sum(), (0, 1))(
                table, given
            )

        _, sparse = kj.sparse_value_and_grad(lambda t: jnp.sin(ours(t, ids, given)).sum())(table)
        return value_and_gradients(ours), value_and_gradients(theirs), sparse.to_dense()

    return {case: results(*case) for case in FORMS}


@pytest.mark.parametrize("case", FORMS, ids="-".join)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 3, 4, 5]), min_size=12, max_size=12), st.integers(0, 99))
def test_values_and_gradients_equal_the_unfused_formula(case, ids, seed):
    arrays = random(seed, 6, 3), np.int32(ids).reshape(4, 3), 0.1 + abs(random(seed, 4, 3))
    ours, theirs, sparse = jax.device_get(ours_and_unfused(*arrays)[case])
    chex.assert_trees_all_close(ours, theirs, atol=2e-5)
    np.testing.assert_allclose(sparse, theirs[1][0], atol=2e-5)


def test_derivatives_of_both_modes_and_orders(x64):
    @jax.jit
    def pooled(table, weights):
        bags = functools.partial(kj.embedding_bag, table, IDS, padding_id=0)
        return bags(weights, combiner="sqrtn"), bags(combiner="max")

    check_grads(pooled, (normal(0, 6, 2), jnp.asarray(WEIGHTS)), order=2)


@pytest.mark.parametrize("combiner", COMBINERS)
@compiled_together
def test_an_empty_bag_gives_zeros_and_a_finite_gradient(combiner):
    def results(table):
        pool = functools.partial(kj.embedding_bag, combiner=combiner, padding_id=0)
        return *jax.value_and_grad(lambda t: pool(t, IDS[1]).sum())(table), pool(table, IDS[:, :0])

    table = random(0, 6, 2)
    table[0] = np.nan  # padding must not even be read
    value, gradient, of_no_ids = yield Call(results, (table,))
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)
    np.testing.assert_array_equal(of_no_ids, np.zeros((4, 2)))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_padding_reads_no_row_of_a_large_batch_either(dtype):
    rng = np.random.default_rng(0)
    table, ids = rng.integers(-9, 9, (50, 128)).astype(dtype), rng.integers(-9, 50, (200, 23))
    table[7, 3], ids[0] = -np.inf, -1
    for first_and_last in 1, np.inf, np.nan:
        table[[0, -1], 5] = first_and_last
        expected = np.where(ids[..., None] >= 0, np.float32(table)[ids], 0).sum(1)
        np.testing.assert_array_equal(np.float32(jax.jit(kj.embedding_bag)(table, ids)), expected)


def test_ids_out_of_range_are_padding():
    table, ids = np.arange(1.0, 5.0), np.array([[4, -1, 1], [-5, 99, 2**31 - 1]])
    assert jax.jit(functools.partial(kj.embedding_bag, combiner="mean"))(table, ids).tolist() == [2, 0]
    assert jax.jit(jax.grad(lambda t, i: kj.embedding_bag(t, i).sum()))(table, ids).tolist() == [0, 1, 0, 0]


def test_max_norm_clips_what_is_read_and_not_the_table():
    table = jnp.array([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])
    np.testing.assert_allclose(
        kj.embedding_bag(table, np.arange(3)[:, None], max_norm=1.0),
        [[0.6, 0.8], [0.3, 0.4], [0, 0]],
        rtol=1e-6,
    )
    assert table.tolist()[0] == [3, 4]


def test_ragged_input_longer_than_a_chunk_with_empty_bags():
    ids, offsets = np.random.default_rng(0).integers(0, 9, 2500), np.array([0, 0, 7, 7, 2100, 2500])
    table = np.float32(random(0, 9, 2))
    expected = [table[part].sum(0) for part in np.split(ids, offsets[1:])]
    pooled = jax.jit(functools.partial(kj.embedding_bag, offsets=offsets))(table, ids)
    np.testing.assert_allclose(pooled, expected, rtol=1e-4)


@pytest.mark.parametrize("combiner", ["sum", "max"])
def test_traced_offsets_that_do_not_ascend_give_nan_bags(combiner):
    table, nan = np.arange(1.0, 6.0)[:, None], np.nan

    def pooled(table, offsets):
        return kj.embedding_bag(table, jnp.arange(5), offsets=offsets, combiner=combiner)[:, 0]

    for offsets, expected in [
        ([0, 1, 1, 4], [1, 0, 9 if combiner == "sum" else 4, 5]),
        ([0, 1, 4, 2], [1, nan, nan, nan]),
        ([0, 1, 5, 9], [1, 14 if combiner == "sum" else 5, nan, nan]),
        ([1, 2, 3, 4], [nan, 3, 4, 5]),
        ([0, -1, 3, 4], [nan, nan, 4, 5]),
    ]:
        np.testing.assert_array_equal(jax.jit(pooled)(table, np.array(offsets)), expected)


def test_a_step_on_such_offsets_is_skipped_and_counted():
    def loss_fn(table, offsets):
        return kj.losses.l2_loss(kj.embedding_bag(table, jnp.arange(5), offsets=offsets)).sum()

    table, bad = jnp.asarray(np.arange(1.0, 6.0)[:, None]), np.array([0, 3, 2, 4])
    after, state, _ = train(kj.kfac(0.1, loss_fn, bad), loss_fn, table, [bad], sparse=True)
    assert kj.diagnostics(state)["skipped_steps"] == 1 and after.tolist() == table.tolist()


@pytest.mark.parametrize(
    ("form", "axes"), [("padded", (None, 0)), ("offsets", (0, None)), ("padded", (0, 0)), ("offsets", (0, 0))]
)
@compiled_together
def test_vmap_over_ids_tables_or_both(form, axes):
    arrays = random(0, 2, 6, 3), np.stack([IDS, IDS[::-1]])
    arguments = jax.device_put([x if axis == 0 else x[0] for x, axis in zip(arrays, axes, strict=True)])
    ours = jax.vmap(lambda t, i: in_form(form, t, i, None, combiner="mean"), axes)
    theirs = jax.vmap(lambda t, i: unfused(t, i, None, "mean"), axes)
    actual, expected = yield Call(ours, arguments), Call(theirs, arguments)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert kj.describe(lambda t, i: ours(t, i).sum(), *arguments)["params"].layer == "table"


@pytest.mark.parametrize(
    ("form", "combiner"),
    [("padded", "mean"), ("offsets", "sqrtn"), ("bcoo", "sum"), ("by hand", "sqrtn"), ("in a scan", "mean")],
)
@pytest.mark.usefixtures("x64")
@compiled_together
def test_the_block_has_the_exact_gauss_newton_diagonal(form, combiner):
    table, mixer = random(0, 6, 2), random(1, 2, 3)

    def loss_fn(table, batch):
        if form == "by hand":
            pooled = unfused(table, *batch, combiner)
        elif form == "in a scan":
            halves = jax.tree.map(lambda x: x.reshape(2, 2, 3), batch)
            pooled = jax.lax.map(lambda half: in_form("padded", table, *half, combiner=combiner), halves)
        else:
            pooled = in_form(form, table, *batch, combiner=combiner)
        return kj.losses.l2_loss(pooled @ mixer).mean()

    ours, matrix = yield (
        fisher_matrix(loss_fn, table, (IDS, WEIGHTS), estimator="exact"),
        jacobian(lambda table, batch: unfused(table, *batch, combiner) @ mixer, table, (IDS, WEIGHTS)),
    )
    exact = matrix.T @ matrix / len(matrix)
    np.testing.assert_allclose(ours, exact * np.kron(np.eye(6), np.ones((2, 2))), atol=1e-6)


@pytest.mark.usefixtures("x64")
@compiled_together
def test_a_bag_by_hand_takes_the_same_steps_and_padding_never_moves():
    rng = np.random.default_rng(0)
    batches = [ids * (rng.random(ids.shape) < 0.7) for ids in rng.integers(1, 30, (20, 32, 6))]
    start = {"table": random(0, 30, 4) / 4, "w": random(1, 4, 2) / 2}

    def run(pool):
        def loss_fn(p, ids):
            pooled = pool(p["table"], ids, None, combiner="mean")
            return cross_entropy(pooled @ p["w"], (ids > 25).any(1).astype(int)).mean()

        return training(kj.kfac(0.1, loss_fn, batches[0]), loss_fn, start, batches, sparse=True)

    by_hand, fused = yield run(unfused), run(functools.partial(in_form, "padded"))
    chex.assert_trees_all_close(by_hand[0], fused[0], atol=1e-6)
    for params, _, losses in (by_hand, fused):
        assert losses[-1] < 0.5 * losses[0]
        np.testing.assert_array_equal(params["table"][0], start["table"][0])


@pytest.mark.parametrize(
    "options", [{}, {"combiner": "max"}, {"max_norm": 1.0}, {"offsets": np.arange(256) * 200}]
)
@pytest.mark.usefixtures("on_cpu")
def test_the_forward_pass_makes_no_array_of_all_rows(options):
    ids = np.zeros((256 * 200,) if "offsets" in options else (256, 200), "int32")
    compiled = (
        jax.jit(lambda t, i: kj.embedding_bag(t, i, **options))
        .lower(np.ones((1000, 64), "float32"), ids)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 200 * 64 * 4 / 8


def test_the_flax_layers_wrap_the_function():
    options = {"combiner": "mean", "padding_id": 0}
    layer = kj.nnx.EmbedBag(6, 3, rngs=nnx.Rngs(0), **options)
    table = layer.embedding[...]
    linen_layer = kj.linen.EmbedBag(6, 3, dtype=jnp.bfloat16, **options)

    @jax.jit
    def results(ids, weights):
        weighted = layer(ids, weights), unfused(table, ids, weights, "mean")
        narrow = (
            linen_layer.apply({"params": {"embedding": table}}, ids[None])[0],
            layer(ids).astype(jnp.bfloat16),
        )
        return weighted, narrow

    weighted, narrow = results(IDS, WEIGHTS)
    np.testing.assert_allclose(*weighted, atol=1e-6)
    np.testing.assert_array_equal(*narrow)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: kj.embedding_bag(t, IDS * 1.0), "`ids` has dtype float32"),
        (lambda t: kj.embedding_bag(t, IDS, WEIGHTS[0]), r"`weights` has shape \(3,\)"),
        (lambda t: kj.embedding_bag(t, IDS, combiner="min"), "'min'"),
        (lambda t: kj.embedding_bag(t, IDS, WEIGHTS, combiner="max"), "no `weights`"),
        (lambda t: kj.embedding_bag(t, IDS, max_norm=0), "`max_norm` is 0"),
        (lambda t: kj.embedding_bag(t[:0], IDS), "no rows"),
        (lambda t: kj.embedding_bag(t[:, :0], IDS), "no width"),
        (lambda t: kj.embedding_bag(t, IDS[0], offsets=[2, 1]), "must ascend"),
        (lambda t: kj.embedding_bag(t, IDS, offsets=[0]), "must be flat"),
        (
            lambda t: kj.embedding_bag(t, BCOO((np.ones(1), np.zeros((1, 2), int)), shape=(5, 5))),
            "as long as the table",
        ),
        (lambda t: kj.linen.EmbedBag(0, 3), "no rows"),
        (lambda t: kj.nnx.EmbedBag(3, 0, rngs=nnx.Rngs(0)), "no width"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((6, 2)))
