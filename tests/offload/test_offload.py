"""Tables that stay on the host."""

import functools
import os
import re
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import kfac_jax_port as kj
from kfac_jax_port._rows import average
from tests.support import make_step, normal, recommender, recommender_batches, recommender_loss
from tests.support.meshes import EXPLICIT, line_mesh

ROWS = 500
IDS = list(np.random.default_rng(0).zipf(1.3, (10, 16, 3)).astype("int32") % ROWS)


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        rows = nn.Embed(ROWS, 4, dtype=jnp.bfloat16, name="items")(ids[:, 0]) + nn.Embed(ROWS, 4)(ids[:, 1])
        bags = kj.linen.EmbedBag(ROWS + 1, 4, combiner="mean", padding_id=1, name="bags")(ids)
        return nn.Dense(ROWS)(jnp.tanh(rows + bags))  # its bias is as long as the tables


def loss_fn(params, ids):
    return kj.losses.softmax_cross_entropy_with_integer_labels(Model().apply(params, ids), ids[:, 2]).mean()


@functools.cache
def first_params():
    return jax.jit(Model().init)(jax.random.key(0), IDS[0])


def on_host(params, place=np.array):
    """Replaces the tables that are to be offloaded with `place(table)`."""

    def moved(path, leaf):
        return place(leaf) if re.search("items|bags|table", jax.tree_util.keystr(path)) else leaf

    return jax.tree.map_with_path(moved, params)


def lengths_on_host(tree):
    return sorted(len(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))


def run(step, params, state, batches):
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state


def committed(tree):
    """Commits the JAX arrays to their devices as Orbax does, so a restored run compiles no other step."""
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding) if isinstance(x, jax.Array) else x, tree)


EXACT = {"xla_allow_excess_precision": False}  # else a GPU rounds to bfloat16 only where fusions end
OPTIMIZERS = {"K-FAC": kj.kfac(0.03, loss_fn, IDS[0], weight_decay=1.0), "lazy": kj.lazy(optax.adagrad(0.1))}


class Training(NamedTuple):
    tx: optax.GradientTransformation
    init: Callable  # offloaded, like the step
    step: Callable
    params: dict  # on the device
    batches: list

    def start(self, params):
        return committed((params, self.init(params)))


@functools.cache
def training(name):
    """Returns a training that averages: one of `OPTIMIZERS` on `Model`, or K-FAC that accumulates."""
    if name == "accumulating":
        loss, params, batches = recommender_loss, recommender(ROWS), recommender_batches(6, rows=ROWS)
        tx = kj.accumulate(kj.kfac(0.03, loss, batches[0], weight_decay=0.1), 2)
    else:
        loss, params, batches, tx = loss_fn, first_params(), IDS, OPTIMIZERS[name]
    tx = optax.chain(tx, kj.track_average())
    step = kj.offload(make_step(tx, loss, sparse=True), (0, 1), compiler_options=EXACT)
    return Training(tx, kj.offload(tx.init), step, params, batches)


@pytest.mark.parametrize(("name", "arrays"), [("K-FAC", 2), ("lazy", 1)])
def test_the_run_is_that_on_the_device_and_the_state_lies_with_the_tables(name, arrays, monkeypatch):
    monkeypatch.setattr(average, "_PART", 4 * 300)
    tx, _, step, start, _ = training(name)
    params = on_host(start)
    expected = run(make_step(tx, loss_fn, sparse=True, compiler_options=EXACT), start, tx.init(start), IDS)
    found = run(step, *training(name).start(params), IDS)
    assert found[0]["params"]["items"]["embedding"] is params["params"]["items"]["embedding"]
    assert lengths_on_host(found[1]) == [ROWS] * (arrays + 2) + [ROWS + 1] * (arrays + 2)
    chex.assert_trees_all_close(found[0], expected[0], atol=1e-5)
    means = kj.averaged(*found[::-1])
    assert lengths_on_host(means) == [ROWS, ROWS + 1]
    chex.assert_trees_all_close(means, kj.averaged(*expected[::-1]), atol=1e-5)
    np.testing.assert_allclose(
        kj.offload(loss_fn)(means, IDS[0]), jax.jit(loss_fn)(jax.device_put(means), IDS[0]), 1e-3
    )


READS = {
    "clamped": lambda t, i: t[i],
    "filled": lambda t, i: t.at[i.reshape(2, 3)].get(mode="fill", fill_value=7),
    "one by one": lambda t, i: jax.vmap(lambda i: t[i], out_axes=1)(i),
    "one row, and a range": lambda t, i: t[i[0]] + t[2:8:3],
    "ragged bags": lambda t, i: kj.embedding_bag(t, i, offsets=jnp.array([0, 2]), combiner="max"),
    "in a scan": lambda t, i: jax.lax.scan(lambda total, i: (total + t[i], total), t[0], i),
    "in a branch": lambda t, i: jax.lax.cond(i[0] > 0, jax.checkpoint(lambda: t[i]), lambda: t[-i]),
    "after writes": lambda t, i: jax.lax.scan(
        lambda t, i: (t[i], t.at[i].add(t[i - 1]))[::-1], t, i.reshape(3, 2)
    ),
    "after writes, in reverse": lambda t, i: jax.lax.scan(
        lambda t, i: (t[i], t.at[i].add(t[i - 1]))[::-1], t, i, reverse=True
    ),
    "no ids": lambda t, i: t[i[:0]],
}


@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_rows(name):
    table, ids = np.float32(normal(0, 20, 2, 3)), np.int32([3, 3, -2, 19, 25, 4])
    expected = jax.jit(READS[name])(table, ids)
    chex.assert_trees_all_close(kj.offload(READS[name])(table.copy(), ids), expected, atol=1e-6)


def test_tables_share_their_callbacks_and_each_keeps_its_order():
    def step(tables, ids):
        (a, b, *others), again = tables, tables[0][ids][:, 0].astype("int32")
        before = b[again]  # its ids come a callback later than those of the write that follows it
        b = b.at[ids].set(-1.0)
        b = jax.lax.fori_loop(0, 2, lambda _, b: b.at[ids].add(b[ids - 1]), b)
        return [a.at[ids].add(before), b, *(x.at[ids].add(x[ids - 1]) for x in others)], b[ids]

    ids, counts = np.int32([1, 3, 3]), []
    for count in (3, 6):
        tables = [np.arange(10, dtype="float32").reshape(5, 2) % 4 + i for i in range(count)]
        expected = jax.device_get(jax.jit(step)(tables, ids))
        chex.assert_trees_all_equal(kj.offload(step)(tables, ids), expected)
        counts.append(kj.offload(step).lower(tables, ids).as_text().count("custom_call"))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32])
def test_repeated_ids_add_up_without_rounding(dtype):
    table, each = np.zeros((3, 2), dtype), 1 if dtype == jnp.bfloat16 else 2**20 + 1
    kj.offload(lambda t, ids: t.at[ids].add(each))(table, np.int32([2, 7] * 512 + [0]))
    assert table.tolist() == [[each] * 2, [0, 0], [512 * each] * 2]


@pytest.mark.usefixtures("on_cpu")
def test_the_compiled_step_holds_nothing_that_grows_with_the_table():
    (batch,), sizes = recommender_batches(1), []
    tx = kj.kfac(0.03, recommender_loss, batch, weight_decay=0.1, blocks={"kernel": "none", "bias": "none"})
    tx = optax.chain(tx, kj.track_average())
    for rows in (10**5, 10**7):
        params = recommender() | {"table": np.zeros((rows, 4), "float32")}
        step = kj.offload(make_step(tx, recommender_loss, sparse=True), (0, 1))
        memory = step.lower(params, kj.offload(tx.init)(params), batch).compile().memory_analysis()
        sizes.append(memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes)
    assert sizes[1] < 1.1 * sizes[0] and sizes[1] < 10**7 / 4


def _orbax(run, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, run)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


def _joblib(run, like, path):
    joblib = pytest.importorskip("joblib")
    joblib.dump(run, path)
    return kj.migrate(joblib.load(path, mmap_mode="r"), like)


def _flax(run, like, _):
    return kj.migrate(serialization.msgpack_restore(serialization.to_bytes(run)), like)


def test_an_accumulating_run_is_that_on_the_device_and_its_sums_lie_with_the_table():
    tx, _, step, start, batches = training("accumulating")
    params = on_host(start)
    expected = run(make_step(tx, recommender_loss, sparse=True), start, tx.init(start), batches)
    found = run(step, *training("accumulating").start(params), batches)
    assert found[0]["table"] is params["table"] and lengths_on_host(found[1]) == [ROWS] * 8
    chex.assert_trees_all_close(found[0], expected[0], atol=1e-5)
    means = kj.averaged(*found[::-1])
    assert lengths_on_host(means) == [ROWS]
    chex.assert_trees_all_close(means, kj.averaged(*expected[::-1]), atol=1e-5)


@pytest.mark.parametrize(("through", "in_file"), [(_orbax, False), (_flax, False), (_joblib, True)])
@pytest.mark.parametrize(("name", "host_arrays"), [("K-FAC", 10), ("accumulating", 9)])
def test_a_checkpoint_resumes_the_run(name, host_arrays, through, in_file, tmp_path):
    (_, _, step, params, batches), files = training(name), []

    def from_file(table):
        files.append(tmp_path / f"{len(files)}.npy")
        np.save(files[-1], table)
        return np.load(files[-1], mmap_mode="r+" if in_file else None)

    first, second = (training(name).start(on_host(params, from_file)) for _ in range(2))
    half = run(step, *first, batches[:3])
    restored = through(half, second, tmp_path / "checkpoint")
    expected, found = (run(step, *own, batches[3:6]) for own in (half, restored))
    chex.assert_trees_all_close(found, expected, atol=1e-6, rtol=1e-5)
    kinds = [isinstance(x, np.memmap) for x in jax.tree.leaves(found) if isinstance(x, np.ndarray)]
    assert kinds == [in_file] * host_arrays
    tables = [x for x in jax.tree.leaves(found[0]) if isinstance(x, np.ndarray)]
    assert not in_file or all(map(np.array_equal, map(np.load, files[len(tables) :]), tables))


def _added(table):
    return table + kj.RowSparse(jnp.array([1]), jnp.ones((1, 2)), len(table))


@pytest.mark.parametrize(
    ("fun", "message"),
    [
        (
            lambda p: jax.grad(lambda t: (t * t).sum())(p["t"]),
            "'t' is a NumPy array.* needs more.*jnp.asarray",
        ),
        (lambda p: (_added(p["t"]), p["t"][1]), "old value of 't' is used after its update"),
        (lambda p: (_added(p["t"]), p["t"]), "old value of 't' is used after its update"),
        (lambda p: _added(p["t"])[1], "updated value is not returned"),
        (lambda p: p["t"].astype("float16"), "another type"),
        (
            lambda p: jax.lax.cond(p["t"][0].sum() > 0, _added, jnp.zeros_like, p["t"]),
            "another array in its place",
        ),
        (lambda p: jax.lax.fori_loop(0, 2, lambda i, t: _added(t).at[0].set(p["t"][1]), p["t"]), "old value"),
        (lambda p: jax.lax.fori_loop(0, 2, lambda i, t: t.at[1].add(p["t"][1]), p["t"]), "old value"),
    ],
)
def test_what_cannot_be_done_in_place_is_refused_before_any_row_changes(fun, message):
    table = np.zeros((9, 2), "float32")
    with pytest.raises(ValueError, match=message):
        kj.offload(fun)({"t": table})
    assert not table.any()


def _two_maps(tmp_path, modes=("r+", "r+")):
    np.save(tmp_path / "a.npy", np.zeros((9, 4), "float32"))
    os.link(tmp_path / "a.npy", tmp_path / "b.npy")
    return [np.load(tmp_path / f"{name}.npy", mmap_mode=mode) for name, mode in zip("ab", modes, strict=True)]


PAIRS = {
    "one array": (lambda t, _: (t[:, :2],) * 2, True),
    "a view": (lambda t, _: (t[:, :2], t[:, :2].view()), True),
    "some rows": (lambda t, _: (t[:5, :2], t[4:, :2]), True),
    "one buffer": (lambda t, _: (t[:, :2], np.frombuffer(t.data, "float32").reshape(-1, 2)), True),
    "two maps": (lambda _, path: [x[:, :2] for x in _two_maps(path)], True),
    "a map to read": (lambda _, path: [np.asarray(x)[:, :2] for x in _two_maps(path, ("r+", "r"))], True),
    "other rows": (lambda t, _: (t[:4, :2], t[4:, :2]), False),
    "other columns": (lambda t, _: (t[:, :2], t[:, 2:]), False),
    "other rows of a file": (lambda _, path: ((x := _two_maps(path))[0][:4, :2], x[1][4:, :2]), False),
    "private maps": (lambda _, path: [x[:, :2] for x in _two_maps(path, "cc")], False),
}


@pytest.mark.parametrize("name", PAIRS)
def test_tables_that_share_memory_can_be_read_and_not_updated(name, tmp_path):
    make, is_shared = PAIRS[name]
    tables = dict(zip("ab", make(np.zeros((9, 4), "float32"), tmp_path), strict=True))
    step = kj.offload(lambda p: p | {"a": _added(p["a"])})
    step(jax.tree.map(np.array, tables))  # the refusal must not depend on the first call
    assert kj.offload(lambda p: p["a"][1] + p["b"][1])(tables).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"'a' shares .* 'b'.*np.array") if is_shared else nullcontext():
        step(tables)
    assert tables["a"].sum() == (0 if is_shared else 2) and not tables["b"].any()


LAYOUTS = {
    "Fortran": lambda rows: np.zeros((rows, 2), "float32", order="F"),
    "columns": lambda rows: np.zeros((rows, 3), "float32")[:, 1:],
    "reversed": lambda rows: np.zeros((rows, 2), "float32")[::-1],
    "unaligned": lambda rows: np.zeros(8 * rows + 1, "uint8")[1:].view("float32").reshape(rows, 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_layout_of_a_table_is_copied(name):
    table, step = LAYOUTS[name](10**6), kj.offload(lambda t: (t[:3], _added(t)))
    step(table)
    tracemalloc.start()
    rows, _ = step(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[:, 0].tolist() == [0, 1, 0] and table.sum() == 4 and peak < table.nbytes / 10


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("first", "change"), [(1 / 3, 1e-12), (2**40, 1), (1 / 3 + 1j / 7, 1e-12j)])
def test_wide_types_keep_their_digits_on_any_thread(first, change):
    def step(table, matrix):
        matrix = jnp.tanh(matrix @ matrix) + jnp.sin(matrix.T @ matrix)  # the callbacks then change threads
        ids = jnp.int32(matrix[0, :1] < 9)
        return table.at[ids].set(table[ids] + change).at[ids].add(change)

    table, step = np.full((3, 2), first), kj.offload(step)
    for _ in range(5):
        step(table, jnp.ones((300, 300)))
    assert table[1].tolist() == [sum([change] * 10, np.array(first)).item()] * 2


def test_other_misuse_names_the_remedy():
    table = np.zeros((9, 2), "float32")
    with pytest.raises(ValueError, match=r"read-only.*'r\+'"):
        kj.offload(_added)(np.broadcast_to(table, table.shape))
    with pytest.raises(ValueError, match="outermost"):
        jax.jit(lambda: kj.offload(_added)(table))()
    with pytest.raises(ValueError, match="`argnums` has 1"):
        kj.offload(_added, 1)(table)
    mesh = line_mesh(EXPLICIT, 2)
    with pytest.raises(ValueError, match="one device"):
        kj.offload(lambda t, i: t[i])(
            table, jax.device_put(np.int32([0, 1]), jax.NamedSharding(mesh, jax.P()))
        )
    pinned = jax.device_put(table, jax.memory.Space.Host)
    for call in (kj.sparse_value_and_grad(lambda t: t[0].sum()), kj.lazy(optax.sgd(1.0)).init, _added):
        with pytest.raises(ValueError, match=r"pinned_host.*offload"):
            call(pinned)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_the_example_trains_a_table_larger_than_its_memory(tmp_path):
    root = Path(__file__).parents[2]
    command = [sys.executable, root / "examples" / "larger_than_memory.py", "--folder", tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(root)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert "12.8 GB, and a limit of 4.0 GB" in done.stdout and "rows: 1.00" in done.stdout, done.stderr
