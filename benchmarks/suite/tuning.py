"""Tunes each baseline at a task's budget. K-FAC is never tuned.

All of it is on one seed, which no reported figure uses.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.suite import lattice, search, store
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Runner, runners
from benchmarks.suite.task import Task

TUNING_SEED = 0
MAIN_TASK = "flights-4096"  # of `benchmarks.flights`, where Muon and Adagrad too have to reach Adam's loss
START: dict[str, dict[str, Any]] = {
    "adam": {"rate": 0.015, "table_scale": 3, "momentum": 0.6, "beta2": 0.99, "weight_decay": 1},
    "adagrad": {"rate": 0.06, "table_scale": 3, "weight_decay": 0.25},
    "muon": {"rate": 0.03, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "muon+adagrad": {"rate": 0.015, "table_scale": 9, "momentum": 0.8, "weight_decay": 1},
    "soap": {"rate": 0.015, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "sgd": {"rate": 0.00375, "weight_decay": 1},
}


class Tuner:
    """Searches the settings of one form of an optimizer on one task. Trials are kept in `cache`."""

    def __init__(self, runner: Runner, cache: Path, log: Callable[[str], None] = print) -> None:
        self._runner, self._log = runner, log
        self.fields = (
            ["rate"] if runner.optimizer == "kfac" else lattice.fields(runner.task, runner.optimizer)
        )
        name = f"{runner.task.name}-{runner.optimizer}-{store.fingerprint(runner)}.json"
        self._trials = store.Trials(cache / name, self._train)

    def _train(self, setting: Setting, steps: int, seed: int) -> float:
        runner = self._runner
        run = runner(steps=steps, seed=seed, **setting._asdict())
        values = ", ".join(f"{name} {getattr(setting, name):.3g}" for name in self.fields)
        self._log(
            f"{runner.task.name} {runner.optimizer}{' (row-sparse)' * runner.sparse}: {values}, "
            f"{steps} steps: loss {run.loss:.4f} in {run.seconds:.1f} s"
        )
        return run.loss

    def loss(self, setting: Setting, steps: int, seed: int = TUNING_SEED) -> float:
        return self._trials.loss(setting, steps, seed)

    def tune(self, steps: int, start: dict[str, Any] | None = None) -> dict[str, Any]:
        """The best setting for a run of `steps`, with its loss and the trials made on the way."""
        tried: dict[Setting, float] = {}

        def loss(setting: Setting) -> float:
            return tried.setdefault(setting, self.loss(setting, steps))

        values = START[self._runner.optimizer] | (start or {})
        first = Setting.of(self._runner.optimizer, {k: values[k] for k in self.fields if k in values})
        best = lattice.best(loss, first, self.fields)
        best = min((best._replace(rate=best.rate * 2**half) for half in (0, -0.5, 0.5)), key=loss)
        return rounded({name: getattr(best, name) for name in self.fields}) | {
            "steps": steps,
            "loss": round(tried[best], 6),
            "trials": [[*map(_short, (*setting, tried[setting]))] for setting in sorted(tried)],
        }

    def tune_with_length(self, steps: int, start: dict[str, Any] | None = None) -> dict[str, Any]:
        """`tune`, for a run that may also be a half, a quarter or an eighth as long: `length` says which."""
        tuned: list[dict[str, Any]] = []
        for length in (steps // 8, steps // 4, steps // 2, steps):
            tuned.append(self.tune(length, tuned[-1] if tuned else start))
        best = min(tuned, key=lambda own: own["loss"])
        return best | {"steps": steps, "length": best["steps"]}

    def lengths(self, targets: Iterable[float], full: dict[str, Any]) -> list[dict[str, Any]]:
        """The best setting at each length on the way to the targets. `full` is the one at the budget."""
        tuned = {full["steps"]: full}

        def loss(steps: int) -> float:
            if steps not in tuned:
                tuned[steps] = self.tune(steps, nearest(tuned.values(), steps))
            return tuned[steps]["loss"]

        for target in targets:
            search.bracket(loss, target, full["steps"])
        return [{k: v for k, v in tuned[steps].items() if k != "trials"} for steps in sorted(tuned)]


def nearest(lengths: Iterable[dict[str, Any]], steps: int) -> dict[str, Any]:
    """The setting that was tuned for the length closest to `steps`."""
    return min(lengths, key=lambda tuned: abs(math.log(tuned["steps"] / steps)))


def _short(value: float) -> float:
    return float(f"{value:.6g}")


def rounded(values: dict[str, float]) -> dict[str, Any]:
    """As they are stored."""
    return {name: _short(value) for name, value in values.items()}


def tune(
    task: Task, optimizers: list[str], path: Path, cache: Path, log: Callable[[str], None] = print
) -> None:
    """Tunes those of `optimizers` that the task has, from their settings in `path`, and stores them there."""
    for optimizer in (name for name in task.baselines if name in optimizers):
        for form, runner in runners(task, [optimizer]).items():
            stored, tuner = store.settings(task, (), path), Tuner(runner, cache, log)
            tune_at = tuner.tune_with_length if task.repeats and not task.open_ended else tuner.tune
            tuned = tune_at(task.steps, stored.get(form) or stored.get(optimizer))
            log(f"{task.name} {form}: best rate {tuned['rate']:.3g}, loss {tuned['loss']}")
            if task.name == MAIN_TASK and form in ("adagrad", "muon"):
                tuned["lengths"] = tuner.lengths(
                    [store.settings(task, ["adam"], path)["adam"]["loss"]], tuned
                )
            store.keep(path, task.name, form, tuned)
