"""Takes each constant of the method out in turn, and shows what the suite's tasks and the hard cases lose."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks import cases
from benchmarks.data import DataError
from benchmarks.suite import optimizers, report, store, tasks
from benchmarks.suite.task import Task
from kfac_jax_port import _settings as settings  # private; this benchmark exists to question it

_NEVER = 1e12
# The value at which each has no effect, or is the same as a constant that is there anyway.
WITHOUT = {
    "INPUT_DAMPING": 1e-4,
    "OUTPUT_DAMPING": 1e-4,
    "TABLE_OUTPUT_DAMPING": 1.0,
    "LONE_DAMPING": 1.0,
    "FORGETTING": _NEVER,
    "MEMORY": _NEVER,
    "CLIP": _NEVER,
    "LONGEST_STEP": _NEVER,
    "MOMENTUM_STEPS": _NEVER,
    "MOST_MOMENTUM": 1.0,
    "LEAST_INPUT": 0.0,
    "OWN_SCALE": _NEVER,
    "RARE_FEATURE": 0.0,
    "VECTOR_SCALE": 1.0,
    "HEAD_SCALE": 1.0,
    "TOWER_SCALE": 1.0,
    "PRIOR_LOOKUPS": 0.0,
    "PRIOR_VISITS": 0.0,
    "MOST_REACH": 1.0,
    "COUNT_DECAY": 1 - 1e-7,
    "STALE_RISE": _NEVER,
    "STALE_FALL": _NEVER,
    "STALE_TRACE": _NEVER,
}
TASKS = ("flights-cancelled", "gowalla", "clinc150", "codex", "sasrec", "kjv-tied")
CASES = {
    "clicks": 0.02,
    "rare_output": 0.002,
    "noisy_labels": 0.002,
    "small_tied_table": 0.003,
    "unlike_features": 1000,
    "corrupt_batch": 1e5,
    "late_feature": 1e4,
    "faint_feature": 1e-3,
    "drifting_ids": 3000,
    "falling_gradient": 100,
}
Score = Callable[[np.ndarray], float]  # of the constants' values


@contextlib.contextmanager
def _set_to(values: jax.Array) -> Iterator[None]:
    """As arguments of the step, so that one compilation serves them all."""
    usual = {name: getattr(settings, name) for name in WITHOUT}
    vars(settings).update(zip(WITHOUT, values, strict=True))
    try:
        yield
    finally:
        vars(settings).update(usual)


def of_task(task: Task, seed: int) -> Score:
    """The validation loss, at the task's stored setting."""
    tuned, batches = store.settings(task, ["kfac"])["kfac"], task.batches(task.steps, seed)
    if task.open_ended:
        raise store.SettingsError(f"{task.name} has no known length. Choose a task that has one.")
    rate = optimizers.schedule(tuned["rate"], task.steps)
    tx = kj.kfac(rate, task.loss, batches[0], weight_decay=tuned.get("weight_decay", 0))
    init = jax.jit(tx.init)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any, values: jax.Array) -> tuple[Any, Any]:
        _, grads = kj.sparse_value_and_grad(task.loss)(params, batch)
        with _set_to(values):
            updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    def score(values: np.ndarray) -> float:
        params = task.initial_params(seed)
        state = init(params)
        for batch in batches:
            params, state = step(params, state, batch, values)
        return float(task.validation_loss(params))

    return score


def of_case(case: cases.Case) -> Score:
    @jax.jit
    def train(params: Any, batches: Any, values: jax.Array) -> Any:
        with _set_to(values):
            return case._replace(params=params, batches=batches).train()[0]

    return lambda values: float(case.score(train(case.params, case.batches, values)))


def scores(score: Score, constants: list[str]) -> list[float]:
    """With all constants, and then without each of these."""
    usual = {name: getattr(settings, name) for name in WITHOUT}
    variants = [usual, *(usual | {name: WITHOUT[name]} for name in constants)]
    return [score(np.array([*own.values()], np.float32)) for own in variants]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.constants", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TASKS, *CASES], help="tasks of the suite, or cases")
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=[*WITHOUT], help="the constants")
    parser.add_argument("--data", type=Path, default="data", help="the folder that holds gowalla/, kjv/, ...")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in (*tasks.TASKS, *CASES)]:
        parser.error(
            f"there is no task or case {unknown[0]!r}; choose from {', '.join([*tasks.TASKS, *CASES])}"
        )
    columns, log = [], functools.partial(print, flush=True)
    for name in options.names:
        if name in CASES:
            score = of_case(getattr(cases, name)(CASES[name], options.seed))
        else:
            score = of_task(tasks.load(name, options.data), options.seed)
        usual, *others = scores(score, options.without)
        columns.append([f"{usual:.4g}", *("" if x == usual else f"{x:.4g}" for x in others)])
        log(f"{name}: {usual:.4g} with all constants")
    rows = zip(["none", *options.without], *columns, strict=True)
    log(f"\n{report.table(['without', *options.names], list(rows))}\n\nAn empty cell did not change.")


if __name__ == "__main__":
    try:
        main()
    except (DataError, store.SettingsError) as error:
        sys.exit(str(error))
