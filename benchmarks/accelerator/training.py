"""Trains a problem with each optimizer by turns, and times the steps."""

import time
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.accelerator.problems import Problem
from benchmarks.suite.optimizers import Setting, baseline, schedule

OPTIMIZERS = ("Adam", "lazy Adam", "Muon", "K-FAC")
TURN = 32  # steps, which hold whole periods of K-FAC's refreshes


def programs(problem: Problem, optimizer: str) -> tuple[Any, Any]:
    """Returns the optimizer's jitted `init` and step.

    All but dense Adam have row-sparse gradients. Muon leaves the tables and the decoder to lazy Adam.
    """
    loss_fn, steps = problem.loss_fn, len(problem.batches)
    if optimizer == "K-FAC":
        tx: Any = kj.kfac(kj.schedule(steps), loss_fn, problem.batches[0])
    else:
        tx = baseline("muon", Setting.of("muon", {"rate": 0.003}), steps)
        tx = tx if optimizer == "Muon" else optax.adam(schedule(0.003, steps))
        tx = optax.with_extra_args_support(tx) if optimizer == "Adam" else kj.lazy(tx)
    value_and_grad: Any = jax.value_and_grad if optimizer == "Adam" else kj.sparse_value_and_grad

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(tx.init), jax.jit(step, donate_argnums=(0, 1))


class Run:
    """One optimizer's training on one problem. Making it starts its compilation in `pool`."""

    def __init__(self, problem: Problem, optimizer: str, pool: Executor) -> None:
        init, step = programs(problem, optimizer)
        init = init.lower(problem.shapes)
        step = step.lower(problem.shapes, init.out_info, problem.batches[0])
        self._compiled = pool.submit(step.compile), pool.submit(init.compile)
        self.seconds: list[float] = []  # of a step, in each turn
        self.losses: list[float] = []  # likewise

    def start(self, params: Any) -> None:
        self._step, init = (compiled.result() for compiled in self._compiled)
        self.params = jax.device_put(jax.tree.map(np.copy, params))  # a CPU would share NumPy's memory
        self.state = jax.block_until_ready(init(self.params))

    def turn(self, batches: list[Any]) -> None:
        start, losses = time.perf_counter(), []
        for batch in batches:
            self.params, self.state, loss = self._step(self.params, self.state, batch)
            losses.append(loss)
        jax.block_until_ready(self.params)
        self.seconds.append((time.perf_counter() - start) / len(batches))
        self.losses.append(float(np.mean(jax.device_get(losses))))

    @property
    def milliseconds(self) -> float:
        """The first turn loads the program, and K-FAC refreshes more often in it."""
        return 1e3 * float(np.median(self.seconds[1:]))


def prepare(problem: Problem, pool: Executor) -> dict[str, Run]:
    """Returns a run for each optimizer. K-FAC's takes the longest to compile, so it starts first."""
    runs = {name: Run(problem, name, pool) for name in reversed(OPTIMIZERS)}
    return {name: runs[name] for name in OPTIMIZERS}


def train(problem: Problem, runs: dict[str, Run]) -> None:
    params, batches = problem.params(), jax.block_until_ready(jax.device_put(problem.batches))
    for run in runs.values():
        run.start(params)
    for start in range(0, len(batches), TURN):
        for run in runs.values():
            run.turn(batches[start : start + TURN])
