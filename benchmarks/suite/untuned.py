"""Each optimizer's one setting for the whole suite, which is how most people run it."""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.suite import lattice, store, tuning
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import runners
from benchmarks.suite.task import Task

SECTION = "untuned"  # of the settings, beside the tasks
OPTIMIZERS = ("adam", "adagrad", "muon", "soap", "kfac")
_FIXED = ("beta2", "decoder_scale")  # they matter least, and each trial is a pass over the suite
_COLLAPSED = math.log(1.5)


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
    own = [task for task in suite if optimizer in (*task.baselines, "kfac")]
    tuners = [tuning.Tuner(runners(task, [optimizer])[optimizer], cache, log) for task in own]
    bests = [store.settings(task, [optimizer], path)[optimizer] for task in own]
    fields = {name for tuner in tuners for name in tuner.fields}

    def excesses(setting: Setting) -> Iterator[float]:
        for task, tuner, tuned in zip(own, tuners, bests, strict=True):
            loss = tuner.loss(on_task(setting, task, optimizer), task.steps)
            yield max(0.0, math.log(loss / tuned["loss"]))

    def descend(start: Setting) -> Setting:
        least = math.inf

        def excess(setting: Setting) -> float:
            nonlocal least
            for total in itertools.accumulate(excesses(setting)):
                if total > least:  # it has lost, so spare the later tasks, which cost more
                    break
            least = min(least, total)
            return total

        return lattice.best(excess, start, fields.difference(_FIXED))

    start = store.read(path).get(SECTION, {}).get(optimizer) or tuning.START[optimizer]
    best = descend(Setting.of(optimizer, {k: v for k, v in start.items() if k in fields}))
    worst, rate = max(zip(excesses(best), (tuned["rate"] for tuned in bests), strict=True))
    if worst > _COLLAPSED:  # such a task gives no slope to follow, so start again from its own rate
        scale = best.table_scale * (best.rate / rate if "table_scale" in fields else 1)
        other = descend(best._replace(rate=rate, table_scale=scale))
        best = min(best, other, key=lambda setting: sum(excesses(setting)))
    log(f"untuned {optimizer}: best rate {best.rate:.3g}, mean excess {fmean(excesses(best)):.2%}")
    store.keep(
        path, SECTION, optimizer, tuning.rounded({k: v for k, v in best._asdict().items() if k in fields})
    )
