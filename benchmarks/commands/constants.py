"""Takes each constant of the method out in turn, and shows what the suite's tasks and made-up cases lose.

A constant is taken out by giving it a value at which it has no effect. A task's figure is its validation
loss. A case's is its score, which `benchmarks.cases` or `benchmarks.wrecks` defines.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks import arguments, cases, reports, wrecks
from benchmarks.pytrees import Params, PyTree
from benchmarks.suite import tasks
from benchmarks.suite.task import Task
from kfac_jax_port import _settings as settings  # private; this benchmark exists to question it

_NEVER = 1e12
# The value at which each constant has no effect, or equals another constant that is there anyway.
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
    "USUAL_DEPTH": _NEVER,
}
_DEFAULT_TASKS = (
    "flights-cancelled",
    "movielens-plain",
    "clinc150",
    "codex",
    "codex-x8",
    "sasrec",
    "kjv-tied",
)
_CASES: dict[str, Callable[[int], cases.Case]] = {  # each is made from a seed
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
Score = Callable[[np.ndarray], float]  # trains with the constants at these values, in the order of `WITHOUT`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_tasks(parser, [*tasks.TASKS, *_CASES], default=[*_DEFAULT_TASKS, *_CASES])
    arguments.add_data(parser)
    parser.add_argument(
        "--without",
        nargs="+",
        choices=WITHOUT,
        default=[*WITHOUT],
        metavar="CONSTANT",
        help=f"any of {', '.join(WITHOUT)} (default: each of them)",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="the schedule's; 10 tries the guards")


def _usual_values() -> dict[str, float]:
    """Returns the library's value of each constant."""
    return {name: getattr(settings, name) for name in WITHOUT}


@contextlib.contextmanager
def _constants_set_to(values: jax.Array) -> Iterator[None]:
    """Replaces the library's constants with traced `values`, so that one compilation serves every variant."""
    usual = _usual_values()
    vars(settings).update(zip(WITHOUT, values, strict=True))
    try:
        yield
    finally:
        vars(settings).update(usual)


def task_score(task: Task, seed: int, scale: float = 1.0) -> Score:
    """Returns a `Score` that gives the task's validation loss at the last step, with no averaging."""
    batches = task.batches(task.steps, seed)
    rate = kj.schedule(None if task.open_ended else task.steps, scale)
    tx = kj.kfac(rate, task.loss, batches[0], steps_per_epoch=task.steps_per_epoch if task.repeats else None)
    init = jax.jit(tx.init)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: PyTree, batch: PyTree, values: jax.Array) -> tuple[Params, PyTree]:
        _, grads = kj.sparse_value_and_grad(task.loss)(params, batch)
        with _constants_set_to(values):
            updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    def score(values: np.ndarray) -> float:
        params = task.initial_params(seed)
        state = init(params)
        for batch in batches:
            params, state = step(params, state, batch, values)
        return float(task.validation_loss(params))

    return score


def case_score(case: cases.Case, scale: float = 1.0) -> Score:
    """Returns a `Score` that gives the case's score, or the last one if the case has several."""

    @jax.jit
    def train(params: Params, batches: PyTree, values: jax.Array) -> Params:
        with _constants_set_to(values):
            rate = kj.schedule(case.steps, scale) if case.decays else case.schedule
            tx = kj.kfac(rate, case.loss_fn, case.example, **case.options)
            path, _ = case._replace(params=params, batches=batches).train(tx, whole_path=not case.decays)
        return path

    return lambda values: float(np.ravel(case.score(train(case.params, case.batches, values)))[-1])


def scores(score: Score, constants: list[str]) -> list[float]:
    """Returns the score with all constants in place, and then the score without each of `constants`."""
    usual = _usual_values()
    variants = [usual, *(usual | {name: WITHOUT[name]} for name in constants)]
    return [score(np.array([*variant.values()], np.float32)) for variant in variants]


def run(options: argparse.Namespace) -> None:
    """Prints a table with a row for each constant, and a column for each task or case."""
    columns = []
    for name in options.tasks:
        if name in _CASES:
            score = case_score(_CASES[name](options.seed), options.scale)
        else:
            score = task_score(tasks.load(name, options.data), options.seed, options.scale)
        usual, *others = scores(score, options.without)
        columns.append([f"{usual:.4g}", *("" if other == usual else f"{other:.4g}" for other in others)])
        reports.log(f"{name}: {usual:.4g} with all constants")
    rows = list(zip(["none", *options.without], *columns, strict=True))
    print(f"\n{reports.table(['without', *options.tasks], rows)}\n\nAn empty cell did not change.")
