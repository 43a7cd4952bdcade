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
from benchmarks import cases, wrecks
from benchmarks.data import DataError
from benchmarks.suite import report, tasks
from benchmarks.suite.task import Task
from kfac_jax_port import _settings as settings  # private; this benchmark exists to question it

_NEVER = 1e12
# The value at which each has no effect, or is the same as a constant that is there anyway.
WITHOUT = {
    "INPUT_DAMPING": 1e-4,
    "OUTPUT_DAMPING": 1e-4,
    "TABLE_OUTPUT_DAMPING": 1.0,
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
    "WEAK_DECAY": 0.0,
    "TIED_SCALE": 1.0,
    "USUAL_OUTPUT": _NEVER,
    "PRIOR_COUNT": 0.0,
    "PRIOR_SQUARES": 1e-6,
    "LEAST_LOSS": 1.0,
    "LOSS_SHARE": 1.0,
    "LOSS_RISE": _NEVER,
    "MANY_LOOKUPS": _NEVER,
    "SCALE_GAIN": 0.0,
    "MOST_LOG_SCALE": 30.0,
    "FORGET": 0.0,
    "REPEAT_BOOST": 1.0,
    "REPEAT_BOUND": 1.0,
    "MOST_FORGOTTEN": _NEVER,
    "FEW_LOOKUPS": _NEVER,
    "WARMUP": 0.0,
    "OPEN_WARMUP": 1.0,
    "FIRST_STEPS": 1.0,
    "OPEN_REPEAT": 1.0,
    "MOST_REPEAT_SCALE": _NEVER,
    "LAYER_SCALE": 1.0,
    "SMALL_INPUT": 1.0,
    "HEAD_START": 0.0,
    "STALE_RISE": _NEVER,
    "STALE_FALL": _NEVER,
    "STALE_TRACE": _NEVER,
}
TASKS = ("flights-cancelled", "movielens-plain", "clinc150", "codex", "codex-x8", "sasrec", "kjv-tied")
CASES: dict[str, Callable[..., cases.Case]] = {
    make.__name__: functools.partial(make, size)
    for make, size in (
        (cases.clicks, 0.02),
        (cases.rare_output, 0.002),
        (cases.noisy_labels, 0.002),
        (cases.small_tied_table, 0.003),
        (cases.unlike_features, 1000),
        (cases.corrupt_batch, 1e5),
        (cases.late_feature, 1e4),
        (cases.faint_feature, 1e-3),
        (cases.falling_gradient, 100),
        (wrecks.ratings, 1),
        (wrecks.scarce_clicks, 0.0009),
        (wrecks.raw_features, 1000),
        (wrecks.large_targets, 1e4),
        (wrecks.repeated_clicks, 10),
    )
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


def of_task(task: Task, seed: int, scale: float = 1.0) -> Score:
    """The validation loss, with no average."""
    batches, rate = (
        task.batches(task.steps, seed),
        kj.schedule(None if task.open_ended else task.steps, scale),
    )
    tx = kj.kfac(rate, task.loss, batches[0], steps_per_epoch=task.steps_per_epoch if task.repeats else None)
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


def of_case(case: cases.Case, scale: float = 1.0) -> Score:
    """The case's score, or the last of them."""

    @jax.jit
    def train(params: Any, batches: Any, values: jax.Array) -> Any:
        with _set_to(values):
            rate = kj.schedule(case.steps, scale) if case.decays else case.schedule
            tx = kj.kfac(rate, case.loss_fn, case.example, **case.options)
            return case._replace(params=params, batches=batches).train(tx, whole_path=not case.decays)[0]

    return lambda values: float(np.ravel(case.score(train(case.params, case.batches, values)))[-1])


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
    parser.add_argument("--scale", type=float, default=1.0, help="the schedule's; 10 tries the guards")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in (*tasks.TASKS, *CASES)]:
        parser.error(
            f"there is no task or case {unknown[0]!r}; choose from {', '.join([*tasks.TASKS, *CASES])}"
        )
    columns, log = [], functools.partial(print, flush=True)
    for name in options.names:
        if name in CASES:
            score = of_case(CASES[name](options.seed), options.scale)
        else:
            score = of_task(tasks.load(name, options.data), options.seed, options.scale)
        usual, *others = scores(score, options.without)
        columns.append([f"{usual:.4g}", *("" if x == usual else f"{x:.4g}" for x in others)])
        log(f"{name}: {usual:.4g} with all constants")
    rows = zip(["none", *options.without], *columns, strict=True)
    log(f"\n{report.table(['without', *options.names], list(rows))}\n\nAn empty cell did not change.")


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
