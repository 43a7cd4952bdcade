"""Times each interface that a user calls, on one click model at two sizes, beside the same with Adam.

A step is written as the manual writes it, and its time includes the share of K-FAC's refreshes. `fisher`
stands beside a gradient, and `diagnostics` beside a step. Keras's row needs the `keras` extra,
and the large model about 14 GB of memory.
"""

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

import kfac_jax_port as kj
from benchmarks import models, reports
from benchmarks.pytrees import LossFn, Params, PyTree
from benchmarks.timing import Timer, Training, by_turns, timer

_WIDTH = 16
_MICROBATCHES = 4
_SCHEDULE = kj.schedule(10_000)
_ADAM = optax.adam(1e-3)


class _Size(NamedTuple):
    """A size of the click model.

    Attributes:
        tables: The number of tables.
        rows: The length of each.
        batch_size: The examples in a batch, each of which looks up one row in every table.
        steps: The steps that are timed at once. A multiple of 32 holds the usual share of refreshes.
        dense_steps: The same, for a step that passes over whole tables.
        rounds: How often those steps are timed.
    """

    tables: int
    rows: int
    batch_size: int
    steps: int
    dense_steps: int
    rounds: int

    def __str__(self) -> str:
        return f"{self.tables} × {self.rows:,} rows, batch {self.batch_size:,}"


_SIZES = {"small": _Size(3, 1000, 128, 128, 64, 5), "large": _Size(8, 1_000_000, 4096, 32, 1, 2)}


class _Problem(NamedTuple):
    """The click model at one size, with its first parameters, and a new batch for each of `size.steps`."""

    size: _Size
    loss_fn: LossFn
    params: Params
    batches: list[PyTree]

    @classmethod
    def of(cls, size: _Size) -> "_Problem":
        """Makes the model and its data."""
        model = models.clicks([(size.rows, _WIDTH)] * size.tables, size.batch_size)
        rng, shape = np.random.default_rng(0), (size.steps, size.batch_size)
        ids = (rng.zipf(1.2, (size.tables, *shape)) % size.rows).astype(np.int32)
        clicked = rng.random(shape) < 0.3
        batches = [{"ids": list(ids[:, step]), "clicked": clicked[step]} for step in range(size.steps)]
        params = jax.tree.map(
            lambda x: 0.1 * rng.random(x.shape, "float32") - 0.05, jax.eval_shape(model.init)
        )
        return cls(size, model.loss_fn, *jax.device_put((params, batches)))

    def new_params(self) -> Params:
        """Returns a copy of the parameters, for a step to use up."""
        return jax.tree.map(jnp.copy, self.params)

    def kfac(self) -> optax.GradientTransformation:
        """Returns untuned K-FAC."""
        return kj.kfac(_SCHEDULE, self.loss_fn, self.batches[0])

    def batches_for(self, sparse: bool) -> list[PyTree]:
        """Returns the batches that are timed at once, with row-sparse gradients or with dense ones."""
        return self.batches if sparse else self.batches[: self.size.dense_steps]

    def training(self, tx: optax.GradientTransformation, sparse: bool) -> Training:
        """Returns a timer of the plain optax step."""
        return Training(tx, self.loss_fn, self.new_params(), self.batches_for(sparse), sparse)


def _each_batch(call: Callable[[PyTree], PyTree], batches: Sequence[PyTree]) -> Timer:
    """Returns a timer of `call(batch)` on all batches in turn, which waits only for the last result."""

    def call_all() -> PyTree:
        for batch in batches[:-1]:
            call(batch)
        return call(batches[-1])

    return timer(call_all, len(batches))


def _each_call(call: Callable[[], PyTree], calls: int) -> Timer:
    """Returns a timer of so many calls, which waits for each result before the next call."""
    return _each_batch(lambda _: jax.block_until_ready(call()), range(calls))


# Each of these returns a timer of one interface, with K-FAC or else with Adam.


def _dense(problem: _Problem, kfac: bool) -> Timer:
    return problem.training(problem.kfac() if kfac else _ADAM, sparse=False)


def _linen(problem: _Problem, kfac: bool) -> Timer:
    kind, tx = (kj.linen.TrainState, problem.kfac()) if kfac else (train_state.TrainState, _ADAM)
    state = kind.create(apply_fn=None, params=problem.new_params(), tx=tx)

    @jax.jit(donate_argnums=0)
    def step(state: train_state.TrainState, batch: PyTree) -> train_state.TrainState:
        if not kfac:
            return state.apply_gradients(grads=jax.grad(problem.loss_fn)(state.params, batch))
        _, grads = kj.sparse_value_and_grad(problem.loss_fn)(state.params, batch)
        return state.apply_gradients(grads=grads, batch=batch)

    def advance(batch: PyTree) -> train_state.TrainState:
        nonlocal state
        state = step(state, batch)
        return state

    return _each_batch(advance, problem.batches_for(kfac))


class _NnxClicks(nnx.Module):
    """`models.Clicks` in NNX, with these parameters of that model."""

    def __init__(self, params: Params) -> None:
        rngs = nnx.Rngs(0)
        self.tables: nnx.List[nnx.Embed] = nnx.List()
        self.layers: nnx.List[nnx.Linear] = nnx.List()
        for layer in params["params"].values():
            if (table := layer.get("embedding")) is not None:
                self.tables.append(nnx.Embed(*table.shape, embedding_init=lambda *_, x=table: x, rngs=rngs))
            else:
                kernel = layer["kernel"]
                self.layers.append(nnx.Linear(*kernel.shape, kernel_init=lambda *_, x=kernel: x, rngs=rngs))

    def loss(self, batch: PyTree) -> jax.Array:
        """Returns the mean loss of a batch."""
        x = jnp.concatenate([table(ids) for table, ids in zip(self.tables, batch["ids"], strict=True)], -1)
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return kj.losses.sigmoid_binary_cross_entropy(self.layers[-1](x)[:, 0], batch["clicked"]).mean()


def _nnx(problem: _Problem, kfac: bool, partial: bool = False) -> Timer:
    net = _NnxClicks(problem.new_params())

    def kfac_step(net: _NnxClicks, optimizer: kj.nnx.Optimizer, batch: PyTree) -> jax.Array:
        loss, grads = optimizer.sparse_value_and_grad(net, batch)
        optimizer.update(net, grads, batch=batch)
        return loss

    def adam_step(net: _NnxClicks, optimizer: nnx.Optimizer, batch: PyTree) -> jax.Array:
        loss, grads = nnx.value_and_grad(_NnxClicks.loss)(net, batch)
        optimizer.update(net, grads)
        return loss

    optimizer: nnx.Optimizer
    bound: Callable[[PyTree], jax.Array]
    if kfac:
        optimizer = kj.nnx.Optimizer(net, _SCHEDULE, _NnxClicks.loss, problem.batches[0])
    else:
        optimizer = nnx.Optimizer(net, _ADAM, wrt=nnx.Param)
    step: Callable[..., jax.Array] = kfac_step if kfac else adam_step
    if partial:
        bound = nnx.jit_partial(step, net, optimizer, donate_argnums=0, graph_updates=False)
    else:
        bound = functools.partial(nnx.jit(step, donate_argnums=(0, 1)), net, optimizer)
    return _each_batch(bound, problem.batches_for(kfac))


def _keras(problem: _Problem, kfac: bool) -> Timer:
    import keras

    size, batches = problem.size, problem.batches_for(kfac)
    inputs = [keras.Input((), dtype="int32") for _ in range(size.tables)]
    tables = [keras.layers.Embedding(size.rows, _WIDTH, embeddings_initializer="zeros") for _ in inputs]
    x = keras.layers.concatenate([table(ids) for table, ids in zip(tables, inputs, strict=True)])
    for width in models.Clicks.widths:
        x = keras.layers.Dense(width, "relu")(x)
    model = (kj.keras.Model if kfac else keras.Model)(inputs, keras.layers.Dense(1)(x))
    for index, table in enumerate(tables):
        table.embeddings.assign(jnp.copy(problem.params["params"][f"Embed_{index}"]["embedding"]))
    optimizer = kj.keras.Optimizer() if kfac else keras.optimizers.Adam()
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    data = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    fit = functools.partial(model.fit, data["ids"], np.float32(data["clicked"]), size.batch_size, verbose=0)
    return timer(lambda: fit().history, len(batches))


def _accumulate(problem: _Problem, kfac: bool) -> Timer:
    if kfac:
        tx = kj.accumulate(problem.kfac(), _MICROBATCHES)
    else:
        tx = optax.MultiSteps(_ADAM, _MICROBATCHES).gradient_transformation()
    training = problem.training(tx, sparse=kfac)
    if kfac:  # `MultiSteps` does the same work on every call, but K-FAC refreshes once in 32 whole steps
        training.batches = problem.batches * _MICROBATCHES
    return training


def _offload(problem: _Problem, kfac: bool) -> Timer:
    def place(path: jax.tree_util.KeyPath, x: jax.Array) -> PyTree:
        return np.array(x) if path[-1].key == "embedding" else x

    tx, params = problem.kfac() if kfac else kj.lazy(_ADAM), jax.tree.map_with_path(place, problem.params)
    return Training(tx, problem.loss_fn, params, problem.batches, sparse=True, offload=True)


# By row: the function that makes its two timers, and what the second one times.
_STEPS: dict[str, tuple[Callable[[_Problem, bool], Timer], str]] = {
    "optax, `jax.grad`": (_dense, "`optax.adam`"),
    "`linen.TrainState`": (_linen, "Flax's, with Adam"),
    "`nnx.Optimizer`, `nnx.jit`": (_nnx, "Flax's, with Adam"),
    "`nnx.Optimizer`, `nnx.jit_partial`": (functools.partial(_nnx, partial=True), "Flax's, with Adam"),
    "Keras's `fit`": (_keras, "Keras's Adam"),
    "`accumulate`, a microbatch": (_accumulate, "`MultiSteps(adam)`"),
    "`offload`": (_offload, "the same, `lazy(adam)`"),
}


def _curvature_timers(problem: _Problem) -> dict[str, Timer]:
    """Returns timers of a gradient, and then of `fisher` and its methods on a dense vector."""
    params, batch = problem.params, problem.batches[0]
    measure, gradient = (
        jax.jit(functools.partial(kj.fisher, problem.loss_fn)),
        jax.jit(jax.grad(problem.loss_fn)),
    )
    fisher, calls = measure(params, batch), min(problem.size.dense_steps, 16)
    return {
        "`jax.grad`": _each_call(lambda: gradient(params, batch), calls),
        "`fisher`, jitted": _each_call(lambda: measure(params, batch), calls),
        "`Fisher.matvec`": _each_call(lambda: fisher.matvec(params), calls),
        "`Fisher.solve`": _each_call(lambda: fisher.solve(params, 1.0), calls),
        # Scaling makes a new operator, which has yet to decompose its factors.
        "`Fisher.decomposed`": _each_call(lambda: (1 * fisher).decomposed(), 1),
    }


def _compiled(timers: dict[str, Timer]) -> dict[str, Timer]:
    """Returns the timers, after a call of each."""
    for each in timers.values():
        each()
    return timers


def _plain_timers(problem: _Problem) -> dict[str, Timer]:
    """Returns timers of the plain step with K-FAC and with lazy Adam, and then of `diagnostics`."""
    plain = problem.training(problem.kfac(), sparse=True)
    return {
        "optax, row-sparse": plain,
        "`lazy(adam)`": problem.training(kj.lazy(_ADAM), sparse=True),
        "`diagnostics`": _each_call(lambda: kj.diagnostics(plain.state), 16),
        "with condition numbers": _each_call(lambda: kj.diagnostics(plain.state, every_step=False), 2),
    }


def _measure(size: _Size) -> Iterator[tuple[str, str, float, float]]:
    """Yields for each row its name, what stands beside it, and the seconds of both."""
    problem = _Problem.of(size)
    steps = {name: x for name, x in _STEPS.items() if x[0] is not _keras or importlib.util.find_spec("keras")}
    reports.log(f"Compiling for {size}")
    with ThreadPoolExecutor(2) as pool:  # compiling takes most of the time, and leaves a core idle
        with_kfac = pool.map(lambda name: _compiled({name: steps[name][0](problem, True)}), steps)
        plain, curvature = pool.map(lambda make: _compiled(make(problem)), (_plain_timers, _curvature_timers))

    reports.log("Timing")
    (name, step), (other, baseline), *diagnostics = by_turns(plain, size.rounds).items()
    yield name, other, step, baseline
    for timers, (name, (make, other)) in zip(with_kfac, steps.items(), strict=True):
        # Adam's runs are made one at a time, as each holds three copies of the tables.
        pair = by_turns(timers | {other: make(problem, False)}, size.rounds)
        yield name, other, pair[name], pair[other]
    (other, baseline), *rows = by_turns(curvature, size.rounds).items()
    yield from ((name, other, seconds, baseline) for name, seconds in rows)
    yield from ((name, "the row-sparse step", seconds, step) for name, seconds in diagnostics)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", choices=_SIZES, help="time the model at only this size")


def run(options: argparse.Namespace) -> None:
    """Prints a table with a row for each interface, and two columns for each size."""
    os.environ["KERAS_BACKEND"] = "jax"
    sizes = [size for name, size in _SIZES.items() if options.size in (name, None)]
    cells: dict[tuple[str, str], list[str]] = {}
    for size in sizes:
        for name, other, *seconds in _measure(size):
            cells.setdefault((name, other), []).extend(f"{1e3 * x:.2f}" for x in seconds)
    header = ["ms", "beside", *(title for size in sizes for title in (str(size), "the other"))]
    reports.print_results(reports.table(header, [[*names, *row] for names, row in cells.items()]))
