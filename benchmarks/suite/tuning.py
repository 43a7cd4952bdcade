"""Tunes each optimizer at a task's budget, and K-FAC's rate at the lengths where it meets their losses.

All of it is on one seed, which no reported figure uses.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.suite import lattice, search, store
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Runner, forms, runners
from benchmarks.suite.task import Task

TUNING_SEED = 0
MAIN_TASK = "flights-4096"  # of `benchmarks.flights`, where Muon too has to reach Adam's loss
START: dict[str, dict[str, Any]] = {
    "adam": {"rate": 0.015, "table_scale": 3, "momentum": 0.6, "beta2": 0.99, "weight_decay": 1},
    "adagrad": {"rate": 0.06, "table_scale": 3, "weight_decay": 0.25},
    "muon": {"rate": 0.03, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "soap": {"rate": 0.015, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "sgd": {"rate": 0.00375, "weight_decay": 1},
    "kfac": {"rate": lattice.DEFAULT_RATE, "weight_decay": 1},
}


class Tuner:
    """Searches the settings of one form of an optimizer on one task. Trials are kept in `cache`."""

    def __init__(self, runner: Runner, cache: Path, log: Callable[[str], None] = print) -> None:
        self._runner, self._log = runner, log
        self.fields = lattice.fields(runner.task, runner.optimizer)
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

    def loss(self, setting: Setting, steps: int) -> float:
        return self._trials.loss(setting, steps, TUNING_SEED)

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

    def retune(self, steps: int, near: dict[str, Any]) -> dict[str, Any]:
        """`tune`, from a setting that is nearly right. A lone rate then moves by √2, in fewer runs."""
        if self.fields != ["rate"]:
            return self.tune(steps, near)

        def setting(index: search.Index) -> Setting:
            return Setting(lattice.DEFAULT_RATE * 2 ** (index[0] / 2))

        start = round(2 * math.log2(near["rate"] / lattice.DEFAULT_RATE))
        best = setting(search.descend(lambda index: self.loss(setting(index), steps), (start,)))
        return rounded({"rate": best.rate}) | {"steps": steps, "loss": round(self.loss(best, steps), 6)}

    def lengths(self, targets: Iterable[float], full: dict[str, Any]) -> list[dict[str, Any]]:
        """The best setting at each length on the way to the targets. `full` is the one at the budget."""
        tuned = {full["steps"]: full}

        def loss(steps: int) -> float:
            if steps not in tuned:
                tuned[steps] = self.retune(steps, nearest(tuned.values(), steps))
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
    by_length = task.races and not task.open_ended
    for optimizer in (name for name in (*task.baselines, "kfac") if name in optimizers):
        for form, runner in runners(task, [optimizer]).items():
            chases_adam = (task.name, form) == (MAIN_TASK, "muon")
            rivals = task.baselines if optimizer == "kfac" and by_length else ("adam",) * chases_adam
            stored = store.settings(task, rivals, path)
            tuner = Tuner(runner, cache, log)
            tuned = tuner.tune(task.steps, start=stored.get(form) or stored.get(optimizer))
            log(f"{task.name} {form}: best rate {tuned['rate']:.3g}, loss {tuned['loss']}")
            if rivals:
                targets = (stored[own]["loss"] for name in rivals for own in forms(task, name))
                tuned["lengths"] = tuner.lengths(targets, tuned)
            store.keep(path, task.name, form, tuned)
