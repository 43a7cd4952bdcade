"""Each optimizer's one setting for all tasks of a known length, which is how most people run it."""

import math
from collections.abc import Callable
from pathlib import Path

from benchmarks.suite import lattice, store, tuning
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import runners
from benchmarks.suite.task import Task

SECTION = "untuned"  # of the settings, beside the tasks
OPTIMIZERS = ("adam", "adagrad", "muon", "soap", "kfac")
_FIXED = ("beta2", "decoder_scale")  # they matter least, and each trial is a pass over the suite
_MOST_EXCESS = math.log(1.5)  # or one task that collapses would choose the setting for all


def on_task(setting: Setting, task: Task, optimizer: str) -> Setting:
    """The same optimizer, in the fields that the task's own search has."""
    if not task.has_layers:
        setting = setting._replace(rate=setting.rate * setting.table_scale)
    values = {name: getattr(setting, name) for name in lattice.fields(task, optimizer)}
    return Setting.of(optimizer, tuning.rounded(values))


def tune(
    suite: list[Task], optimizer: str, path: Path, cache: Path, log: Callable[[str], None] = print
) -> None:
    """Stores the setting with the least mean excess, in log loss, over each task's own best."""
    own = [task for task in suite if optimizer in (*task.baselines, "kfac") and not task.open_ended]
    tuners = [tuning.Tuner(runners(task, [optimizer])[optimizer], cache, log) for task in own]
    floors = [store.settings(task, [optimizer], path)[optimizer]["loss"] for task in own]
    least = math.inf

    def excess(setting: Setting) -> float:
        nonlocal least
        total = 0.0
        for task, tuner, floor in zip(own, tuners, floors, strict=True):
            loss = tuner.loss(on_task(setting, task, optimizer), task.steps)
            total += min(max(0.0, math.log(loss / floor)), _MOST_EXCESS)
            if total > least:  # it has lost, so spare the later tasks, which cost more
                break
        least = min(least, total)
        return total

    fields = {name for tuner in tuners for name in tuner.fields}
    start = store.read(path).get(SECTION, {}).get(optimizer) or tuning.START[optimizer]
    first = Setting.of(optimizer, {k: v for k, v in start.items() if k in fields})
    best = lattice.best(excess, first, fields.difference(_FIXED))
    log(f"untuned {optimizer}: best rate {best.rate:.3g}, mean excess {least / len(own):.2%}")
    store.keep(
        path, SECTION, optimizer, tuning.rounded({k: v for k, v in best._asdict().items() if k in fields})
    )
