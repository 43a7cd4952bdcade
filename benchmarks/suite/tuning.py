"""Tunes each baseline at a task's budget of steps, for the command `suite --tune`. K-FAC is never tuned.

All tuning is on one seed, which no reported figure uses. A trial is one training run of the search. Each form
of a baseline, such as "adam" or "lazy adam", is tuned by itself, unless `forms.tuned_as` names another.
"""

import math
from collections.abc import Iterable
from pathlib import Path

from benchmarks.reports import log
from benchmarks.suite import forms, search, store
from benchmarks.suite.optimizers import MOMENTUM, Setting
from benchmarks.suite.runner import Runner
from benchmarks.suite.store import Tuned
from benchmarks.suite.task import Task

TUNING_SEED = 0
MAIN_TASK = "flights-4096"  # of the command `flights`, where Muon and Adagrad too have to reach Adam's loss
START: dict[str, dict[str, float]] = {  # where each baseline's search begins, if it has no stored setting
    "adam": {"rate": 0.015, "table_scale": 3, "momentum": 0.6, "beta2": 0.99, "weight_decay": 1},
    "adagrad": {"rate": 0.06, "table_scale": 3, "weight_decay": 0.25},
    "muon": {"rate": 0.03, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "muon+adagrad": {"rate": 0.015, "table_scale": 9, "momentum": 0.8, "weight_decay": 1},
    "soap": {"rate": 0.015, "momentum": 0.8, "beta2": 0.99, "weight_decay": 1},
    "sgd": {"rate": 0.00375, "weight_decay": 1},
}


def _searched_fields(task: Task, optimizer: str) -> list[str]:
    """Returns the fields of a `Setting` that are searched for this optimizer on this task."""
    if optimizer == "kfac":
        return ["rate"]
    is_searched = {
        "rate": True,
        "table_scale": task.has_tables and task.has_layers,
        "momentum": optimizer in MOMENTUM,
        "beta2": optimizer in ("adam", "muon", "soap"),
        "decoder_scale": "decoder" in task.roles,
        "weight_decay": task.decays,
    }
    return [name for name, wanted in is_searched.items() if wanted]


def _six_digits(value: float) -> float:
    return float(f"{value:.6g}")


class Tuner:
    """Searches the settings of one runner's optimizer. Each trial's loss stays in the folder `cache`."""

    def __init__(self, runner: Runner, cache: Path) -> None:
        self._runner = runner
        self._fields = _searched_fields(runner.task, runner.optimizer)
        file_name = f"{runner.task.name}-{runner.optimizer}-{store.fingerprint(runner)}.json"
        self._trials = store.Trials(cache / file_name, self._train)

    def _train(self, setting: Setting, steps: int, seed: int) -> float:
        """Runs one trial, prints a line about it, and returns its loss."""
        runner = self._runner
        run = runner(steps=steps, seed=seed, **setting._asdict())
        values = ", ".join(f"{name} {getattr(setting, name):.3g}" for name in self._fields)
        log(
            f"{runner.task.name} {runner.optimizer}{' (row-sparse)' if runner.sparse else ''}: {values}, "
            f"{steps} steps: loss {run.loss:.4f} in {run.seconds:.1f} s"
        )
        return run.loss

    def loss(self, setting: Setting, steps: int, seed: int = TUNING_SEED) -> float:
        """Returns a run's validation loss, from the cache if the run has been made before."""
        return self._trials.loss(setting, steps, seed)

    def tune(self, steps: int, start: Tuned | None = None) -> Tuned:
        """Returns the record of the best setting for a run of `steps`. The search begins at `start`."""
        losses: dict[Setting, float] = {}

        def loss(setting: Setting) -> float:
            return losses.setdefault(setting, self.loss(setting, steps))

        optimizer = self._runner.optimizer
        values = START[optimizer] | (start or {})
        first = Setting.of(optimizer, {name: values[name] for name in self._fields if name in values})
        on_grid = search.best_setting(loss, first, self._fields)
        # The grid's rates are a factor of 2 apart, so try the two rates halfway to the neighbours too.
        best = min((on_grid._replace(rate=on_grid.rate * 2**power) for power in (0, -0.5, 0.5)), key=loss)
        return {name: _six_digits(getattr(best, name)) for name in self._fields} | {
            "steps": steps,
            "loss": round(losses[best], 6),
            "trials": [[*map(_six_digits, (*setting, losses[setting]))] for setting in sorted(losses)],
        }

    def tune_with_length(self, steps: int, start: Tuned | None = None) -> Tuned:
        """Tunes for an eighth, a quarter, a half and all of `steps`, and returns the best of the records.

        The record's "length" says which it is.
        """
        records: list[Tuned] = []
        for length in (steps // 8, steps // 4, steps // 2, steps):
            records.append(self.tune(length, records[-1] if records else start))
        best = min(records, key=lambda record: record["loss"])
        return best | {"steps": steps, "length": best["steps"]}

    def tune_towards(self, target: float, at_budget: Tuned) -> list[Tuned]:
        """Tunes at every length that a race to the loss `target` tries, and returns a record for each.

        `at_budget` is the record for the task's full length.
        """
        records = {at_budget["steps"]: at_budget}

        def loss(steps: int) -> float:
            if steps not in records:
                records[steps] = self.tune(steps, nearest(records.values(), steps))
            return records[steps]["loss"]

        search.bracket(loss, target, at_budget["steps"])
        return [{k: v for k, v in records[steps].items() if k != "trials"} for steps in sorted(records)]


def nearest(records: Iterable[Tuned], steps: int) -> Tuned:
    """Returns the record that was tuned for the length closest to `steps`, by ratio."""
    return min(records, key=lambda record: abs(math.log(record["steps"] / steps)))


def tune(task: Task, optimizers: list[str], settings_path: Path, cache: Path) -> None:
    """Tunes each of `optimizers` that is a baseline of the task, and stores the results in `settings_path`.

    A search begins at the setting that the file already holds. Trials are cached in the folder `cache`.
    """
    for form in task.baselines:
        optimizer = forms.optimizer_of(form)
        if optimizer not in optimizers or forms.tuned_as(form) != form:
            continue
        stored = store.read(settings_path).get(task.name, {})
        tuner = Tuner(forms.runner(task, form), cache)
        tune_at = tuner.tune_with_length if task.repeats and not task.open_ended else tuner.tune
        tuned = tune_at(task.steps, stored.get(form) or stored.get(optimizer) or stored.get(f"lazy {form}"))
        log(f"{task.name} {form}: best rate {tuned['rate']:.3g}, loss {tuned['loss']}")
        if task.name == MAIN_TASK and form in ("adagrad", "muon"):
            adam_loss = store.settings(task, ["adam"], settings_path)["adam"]["loss"]
            tuned["lengths"] = tuner.tune_towards(adam_loss, tuned)
        store.save_tuned(settings_path, task.name, form, tuned)
