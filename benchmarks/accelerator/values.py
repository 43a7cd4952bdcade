"""All code that differs between platforms, run on the accelerator and on the CPU."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax.experimental.sparse import BCOO

import kfac_jax_port as kj
from benchmarks.timing import training_step

_EXACT = 1e-4  # where the library states each product's precision
_ROUNDED = 0.05  # where a model's own products round: to 11 bits on a GPU, and to 8 on a TPU


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _ids(rows: int, *shape: int) -> np.ndarray:
    return (np.random.default_rng(0).zipf(1.3, shape) % rows * 7919 % rows).astype(np.int32)


def _changes(tx: Any, loss_fn: Any, params: Any, batches: Any) -> Any:
    step, now = training_step(tx, loss_fn, sparse=True), jax.tree.map(jnp.array, params)
    state = tx.init(now)
    for batch in batches:
        now, state = step(now, state, batch)
    return jax.tree.map(np.subtract, now, params)


def _merging() -> Any:
    def loss_fn(table: jax.Array, ids: jax.Array) -> jax.Array:
        return kj.losses.l2_loss(table[ids]).mean()

    table, batches = _normal(0, 200_000, 8), _ids(200_000, 3, 2048)
    optimizers = kj.lazy(optax.adam(0.03)), kj.kfac(0.03, loss_fn, batches[0], weight_decay=1.0)
    return [_changes(optax.chain(tx, kj.track_average()), loss_fn, table, batches) for tx in optimizers]


def _offloaded() -> Any:
    def loss_fn(table: jax.Array, ids: jax.Array) -> jax.Array:
        return kj.losses.l2_loss(table[ids]).mean()

    table, batches = _normal(0, 5000, 8), _ids(5000, 3, 256)
    tx = kj.kfac(0.03, loss_fn, batches[0])
    step, state = kj.offload(training_step(tx, loss_fn, sparse=True), (0, 1)), kj.offload(tx.init)(table)
    for ids in batches:
        table, state = step(table, state, ids)
    return table - _normal(0, 5000, 8)


def _bags() -> Any:
    table, ids = _normal(0, 5000, 16), _ids(5200, 256, 40) - 200  # the negative ones are padding

    def pooled(table: jax.Array) -> list[jax.Array]:
        forms = {"ids": ids}, {"ids": ids.ravel(), "offsets": np.sort(_ids(ids.size, 256))}
        forms[1]["offsets"][0] = 0
        return [kj.embedding_bag(table, combiner=c, **form) for c in ("mean", "max") for form in forms]

    gradient = jax.grad(lambda table: sum(jnp.sin(bags).sum() for bags in pooled(table)))
    return jax.jit(lambda table: (pooled(table), gradient(table)))(table)


def _mlp() -> tuple[Any, Any, Any]:
    widths = itertools.pairwise((12, 300, 160, 40, 40, 5))  # the second layer's products are fast ones
    params = [(_normal(m * n, m, n) * m**-0.5, np.zeros(n, np.float32)) for m, n in widths]

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        x = batch[0]
        for kernel, bias in params:
            x = jnp.tanh(x @ kernel + bias)
        return kj.losses.l2_loss(x, batch[1]).mean()

    return loss_fn, params, [(_normal(i, 1024, 12), 0.5 * _normal(9 + i, 1024, 5)) for i in range(3)]


def _layers() -> Any:
    loss_fn, params, batches = _mlp()
    return _changes(kj.kfac(0.01, loss_fn, batches[0]), loss_fn, params, batches)


def _fisher() -> Any:
    loss_fn, params, batches = _mlp()

    def measured(params: Any, batch: Any) -> Any:
        fisher = kj.fisher(loss_fn, params, batch, estimator="exact")
        return fisher.solve(params, 0.01), fisher.logdet(0.01), fisher.diagonal()

    return jax.jit(measured)(params, batches[0])


def _matrix() -> Any:
    rng = np.random.default_rng(0)
    return scipy.sparse.csr_array(np.float32(rng.random((600, 400)) * (rng.random((600, 400)) < 0.05)))


def _wals() -> Any:
    fits = [kj.wals.fit(_matrix(), 16, sweeps=2, cg_steps=steps) for steps in (None, 3)]
    folded = kj.wals.project_rows(fits[0], kj.wals.problem(_matrix()[:3]))
    return [fit[:2] for fit in fits], folded


def _sparse() -> Any:
    functions = kj.sparse.reduce_sum, kj.sparse.reduce_max, kj.sparse.softmax
    results = [jax.jit(functools.partial(f, axis=1))(BCOO.from_scipy_sparse(_matrix())) for f in functions]
    return [x.todense() if isinstance(x, BCOO) else x for x in results]


CHECKS: dict[str, tuple[Callable[[], Any], float]] = {
    "tables: repeated ids, decay, `lazy`, the average": (_merging, _EXACT),
    "a table on the host": (_offloaded, _EXACT),
    "bags and their gradients": (_bags, _EXACT),
    "layers: inverses and the polar step": (_layers, _ROUNDED),
    "`fisher`: eigendecompositions": (_fisher, _ROUNDED),
    "WALS: both solvers, and folding in": (_wals, 10 * _EXACT),
    "`sparse`": (_sparse, _EXACT),
}


@contextlib.contextmanager
def _as_an_accelerator() -> Iterator[None]:
    """Where there is none, the CPU takes an accelerator's branches."""
    original = jax.lax.platform_dependent

    def chosen(*args: Any, **branches: Any) -> Any:
        ours = branches.keys() == {"cpu", "default"}
        return branches["default"](*args) if ours else original(*args, **branches)

    if jax.default_backend() != "cpu":
        yield
        return
    jax.clear_caches()
    with mock.patch.object(jax.lax, "platform_dependent", chosen):
        yield
    jax.clear_caches()


def _relative(found: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) + 1e-30) for x, y in pairs]))


def errors() -> dict[str, float]:
    """By check, the greatest error of any array, in norm and relative to the CPU's."""
    with jax.default_device(jax.devices("cpu")[0]):
        expected = {name: jax.device_get(check()) for name, (check, _) in CHECKS.items()}
    with _as_an_accelerator():
        return {
            name: _relative(jax.device_get(check()), expected[name]) for name, (check, _) in CHECKS.items()
        }
