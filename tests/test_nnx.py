"""`kj.nnx.Optimizer`, against `kfac` on a loss that is written for the parameters."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import NamedSharding, P

import kfac_jax_port as kj
from tests.support import cross_entropy, normal, recommender_batches
from tests.support.meshes import EXPLICIT, make_mesh

BATCHES = recommender_batches(6)


class Ranker(nnx.Module):
    """It draws a dropout mask and a few negative items on every call."""

    def __init__(self, rows=40, seed=0):
        self.rngs = rngs = nnx.Rngs(seed)
        self.items = nnx.Embed(rows, 4, rngs=rngs)
        self.hidden = nnx.LoRALinear(4, 4, lora_rank=2, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(4, 4, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        query = self.head(self.dropout(nnx.tanh(self.norm(self.hidden(self.items(ids[:, 0]))))))
        negatives = jax.random.randint(self.rngs(), (len(ids), 2), 0, 40)
        return jnp.einsum("nd,ncd->nc", query, self.items(jnp.concatenate([ids[:, 1:], negatives], axis=1)))


def loss_fn(model, batch):
    return cross_entropy(model(batch["ids"]), 0 * batch["labels"]).mean()


gradients = nnx.jit(nnx.grad(loss_fn))


def dense_step(model, optimizer, batch):
    optimizer.update(model, gradients(model, batch), batch=batch)


def sparse_step(model, optimizer, batch):
    _, grads = optimizer.sparse_value_and_grad(model, batch)
    optimizer.update(model, grads, batch=batch)


@functools.cache
def bound_step(model, optimizer):
    return nnx.jit_partial(sparse_step, model, optimizer, donate_argnums=0, graph_updates=False)


def arrays(*nodes):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, [nnx.to_pure_dict(nnx.state(node)) for node in nodes])


def by_hand(model, batches, wrt=nnx.Param, **options):
    """The functional way, in which the one pass that counts returns the model's new state."""
    graph, params, rest = nnx.split(model, wrt, ...)

    def pure_loss(params, batch):
        copy = nnx.merge(graph, params, batch["rest"], copy=True)
        return loss_fn(copy, batch), nnx.state(copy, nnx.Not(wrt))

    tx = kj.kfac(0.03, pure_loss, batches[0] | {"rest": rest}, has_aux=True, **options)

    @jax.jit
    def step(params, rest, state, batch):
        grads, new_rest = jax.grad(pure_loss, has_aux=True)(params, batch | {"rest": rest})
        updates, state = tx.update(grads, state, params, batch=batch | {"rest": rest})
        return optax.apply_updates(params, updates), new_rest, state

    state = tx.init(params)
    for batch in batches:
        params, rest, state = step(params, rest, state, batch)
    return nnx.merge(graph, params, rest)


@functools.cache
def ranker_by_hand(wrt):
    return arrays(by_hand(Ranker(), BATCHES, wrt, weight_decay=0.1))


@pytest.mark.parametrize(
    ("step", "wrt"),
    [
        (nnx.jit(sparse_step, donate_argnums=(0, 1)), nnx.Param),
        (dense_step, nnx.LoRAParam),
        (lambda model, optimizer, batch: bound_step(model, optimizer)(batch), nnx.LoRAParam),
    ],
    ids=["row-sparse and donated", "LoRA, outside jit", "jit_partial, with the table frozen"],
)
def test_weights_random_streams_and_batch_statistics_end_as_in_the_functional_way(step, wrt):
    model = Ranker()
    optimizer = kj.nnx.Optimizer(model, 0.03, loss_fn, BATCHES[0], wrt=wrt, weight_decay=0.1)
    for batch in BATCHES:
        step(model, optimizer, batch)
    assert isinstance(optimizer, nnx.Optimizer) and optimizer.step[...] == len(BATCHES)
    chex.assert_trees_all_close(arrays(model), ranker_by_hand(wrt), atol=1e-4)
    frozen = nnx.All(nnx.Param, nnx.Not(wrt))
    chex.assert_trees_all_equal(nnx.state(model, frozen), nnx.state(Ranker(), frozen))


class Normalized(nnx.Module):
    """The smallest model whose dropout and batch statistics differ in `eval` mode."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(2, use_scale=False, use_bias=False, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(2, 3, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.dropout(self.norm(ids / 20)))


def test_an_update_changes_the_trained_weights_alone_and_follows_eval_mode():
    model = Normalized()
    optimizer = kj.nnx.Optimizer(model, 0.03, loss_fn, BATCHES[0])
    model.eval()
    grads = gradients(model, BATCHES[0])
    before = arrays(nnx.state(model, nnx.Not(nnx.Param)))
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads, batch=BATCHES[0]))(model, optimizer)
    chex.assert_trees_all_equal(arrays(nnx.state(model, nnx.Not(nnx.Param))), before)
    fresh = Normalized()
    fresh.eval()
    chex.assert_trees_all_close(arrays(model), arrays(by_hand(fresh, BATCHES[:1])), atol=1e-4)


class Scorer(nnx.Module):
    """A table and a head, with 32 lookups in a batch."""

    def __init__(self):
        self.items, self.head = nnx.Embed(400, 4, rngs=nnx.Rngs(0)), nnx.Linear(8, 3, rngs=nnx.Rngs(1))

    def __call__(self, ids):
        return self.head(self.items(ids).reshape(len(ids), -1))


def test_the_options_and_the_aux_arrive_and_a_step_compiles_once():
    traces = []

    def with_aux(model, batch):
        return loss_fn(model, batch), {"size": len(batch["ids"])}

    @nnx.jit
    def step(model, optimizer, batch):
        traces.append(1)
        (_, aux), grads = optimizer.sparse_value_and_grad(model, batch)
        optimizer.update(model, grads, batch=batch)
        return aux

    model, options = Scorer(), {"has_aux": True, "weight_decay": 1.0}
    options |= {"mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p), "blocks": {"head/kernel": "none"}}
    optimizer = kj.nnx.Optimizer(model, 0.03, with_aux, jax.eval_shape(lambda: BATCHES[0]), **options)
    assert [step(model, optimizer, batch)["size"] for batch in BATCHES] == [16] * 6 and len(traces) == 1
    left = model.items.embedding[...] / Scorer().items.embedding[...]
    np.testing.assert_allclose(
        left[6 * 32 - 1], 0.97**6, rtol=1e-5
    )  # as many idle rows decay as are looked up
    assert "head/kernel" not in kj.diagnostics(optimizer, every_step=False)["condition_number"]
    assert kj.diagnostics(optimizer, every_step=True)["step_size"]["items/embedding"] > 0


@pytest.mark.usefixtures("on_cpu")
def test_a_row_sparse_step_makes_no_temporary_as_long_as_the_table():
    def build():
        model, blocks = Ranker(1_000_000), dict.fromkeys(["hidden", "norm", "head"], "none")
        return model, kj.nnx.Optimizer(model, 0.03, loss_fn, BATCHES[0], blocks=blocks)

    step = nnx.jit(sparse_step, donate_argnums=(0, 1))
    memory = step.lower(*nnx.eval_shape(build), BATCHES[0]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 500_000
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 10_000


@pytest.mark.usefixtures("on_cpu")
def test_a_run_resumes_from_orbax_bit_for_bit(tmp_path):
    def build(seed):
        model = Ranker(seed=seed)
        return model, kj.nnx.Optimizer(model, 0.03, loss_fn, BATCHES[0], weight_decay=0.1)

    step, run = nnx.jit(sparse_step, donate_argnums=(0, 1)), build(0)
    for batch in BATCHES[:4]:
        step(*run, batch)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(1)))
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])  # Orbax looks among the default devices
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=cpu), shapes)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", nnx.state(run))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", shapes)
    resumed = nnx.merge(graph, jax.device_get(restored))  # arrays committed to a device would compile anew
    for own in (run, resumed):
        step(*own, BATCHES[4])  # a refresh, which draws again
    chex.assert_trees_all_equal(arrays(*resumed), arrays(*run))


class Sharded(nnx.Module):
    def __init__(self, axis=None):
        rngs, table = nnx.Rngs(0), normal(0, 40, 4)
        self.table = nnx.Param(jax.device_put(table, P(axis)) if axis else table)
        init = nnx.initializers.lecun_normal()
        self.hidden = nnx.Linear(
            4, 8, kernel_init=nnx.with_partitioning(init, (None, axis)) if axis else init, rngs=rngs
        )
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        if axis:  # the first step would shard them so, and the second would compile again
            for statistic in (self.norm.mean, self.norm.var):
                statistic.set_value(jax.device_put(statistic.get_value(), P(axis)))

    def __call__(self, ids):
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        rows = self.table[...].at[ids[:, 0]].get(out_sharding=P("data") if explicit else None)
        hidden = self.dropout(self.norm(nnx.tanh(self.hidden(rows))))
        return jax.sharding.reshard(hidden, P("data")) if explicit else hidden


def test_a_sharded_model_trains_as_on_one_device_and_its_state_is_sharded_alike():
    def squares(model, batch):
        return kj.losses.l2_loss(jnp.exp(model(batch["ids"]) / 3)).mean()

    def trained(model, batches):
        optimizer, step = kj.nnx.Optimizer(model, 0.03, squares, BATCHES[0]), nnx.jit(sparse_step)
        for batch in batches:
            step(model, optimizer, batch)
        return model, optimizer

    mesh = make_mesh((2, 2), ("data", "model"), EXPLICIT)
    with jax.set_mesh(mesh):
        model, optimizer = trained(Sharded("model"), jax.device_put(BATCHES, P("data")))
    momentum = optimizer.opt_state.velocity["hidden"]["kernel"].get_value()
    assert momentum.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "model")), 2)
    assert model.table.get_value().sharding.is_equivalent_to(NamedSharding(mesh, P("model")), 2)
    found, expected = (
        jax.device_get(nnx.state(own, nnx.Param)) for own in (model, trained(Sharded(), BATCHES)[0])
    )
    chex.assert_trees_all_close(*map(jax.tree.leaves, (found, expected)), atol=1e-4)


def test_describe_takes_the_model_and_its_loss_as_they_are():
    report = kj.describe(loss_fn, Ranker(), BATCHES[0])
    assert report["items/embedding"].gradient == "row-sparse" and report["norm/scale"].layer == "scale"
    assert report["hidden/lora/lora_a"].block == "kronecker: full 4 ⊗ full 2"


def stock(loss_fn):
    return nnx.Optimizer(Ranker(), kj.kfac(0.03, loss_fn, BATCHES[0]), wrt=nnx.Param)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stock(loss_fn), r"kj.nnx.Optimizer\(model"),
        (lambda: stock(lambda model, batch: model.score(batch)), r"kj.nnx.Optimizer\(model"),
        (lambda: stock(lambda model, batch: model.head(batch["ids"]).sum()), r"kj.nnx.Optimizer\(model"),
        (lambda: kj.nnx.Optimizer(Ranker(), optax.adam(0.1), loss_fn, BATCHES[0]), "stock `nnx.Optimizer`"),
        (
            lambda: kj.nnx.Optimizer(Ranker(), 0.1, lambda model, x, y: 0.0, BATCHES[0]),
            r"loss_fn\(model, batch",
        ),
        (lambda: kj.nnx.Optimizer(Ranker(), 0.1, loss_fn, BATCHES[0], wrt=nnx.Cache), "selects nothing"),
        (lambda: kj.nnx.Optimizer(Ranker(), 0.1, loss_fn, BATCHES[0]).update(Ranker(), {}), "batch=batch"),
    ],
)
def test_a_mistake_gets_its_remedy(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class Sampler(nnx.Module):
    def __init__(self):
        self.items = nnx.Embed(40, 4, rngs=nnx.Rngs(0))

    def loss(self, ids, key):
        rows = self.items(ids + jax.random.randint(key, ids.shape, 0, 8))
        return kj.losses.l2_loss(rows * jax.random.bernoulli(key, 0.7, rows.shape) - 1).mean()


@pytest.mark.parametrize(("sparse", "fresh"), [(False, True), (True, False)])
def test_the_batch_may_hold_the_random_streams(sparse, fresh):
    def with_streams(model, batch):
        return model.loss(batch[0], batch[1].noise())

    def with_key(model, batch):
        return model.loss(*batch)

    def trained(loss, extra, sparse):
        @nnx.jit
        def step(model, optimizer, batch):
            grads = (
                optimizer.sparse_value_and_grad(model, batch)[1] if sparse else nnx.grad(loss)(model, batch)
            )
            optimizer.update(model, grads, batch=batch)

        model, ids = Sampler(), jnp.arange(16)
        optimizer = kj.nnx.Optimizer(model, 0.03, loss, (ids, extra[0]))
        for own in extra:
            step(model, optimizer, (ids, own))
        return arrays(model)

    def streams():
        return [nnx.Rngs(noise=seed) for seed in range(3)] if fresh else [nnx.Rngs(noise=0)] * 3

    expected = trained(with_key, [rngs.noise() for rngs in streams()], sparse=True)
    chex.assert_trees_all_close(trained(with_streams, streams(), sparse), expected, atol=1e-6)
