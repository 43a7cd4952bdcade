"""Runs every task with nothing but `kj.schedule`, beside its best tuned baseline. It resumes."""

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks import encoder
from benchmarks.data import DataError
from benchmarks.suite import report, search, store, tasks
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.optimizers import Setting, label
from benchmarks.suite.runner import Runner
from benchmarks.suite.task import Task
from benchmarks.suite.tuning import Tuner

_PRETRAINED, _FINE_TUNING = "minilm", 0.1  # it runs only by name, at the manual's scale
_ALL = [*tasks.SUITE, "flights-4096", *tasks.EPOCHS]
_HEADER = [
    *("task", "steps × batch", "best baseline", "its loss", "K-FAC", "which is"),
    *("half the data costs", "unknown length", "an eighth of the batch", "best scale"),
]
_log = functools.partial(print, flush=True)


def _percent(loss: float, reference: float) -> str:
    return f"{loss / reference - 1:+.1%}"


def _kfac(task: Task, cache: Path, **changes: Any) -> Callable[..., float]:
    """K-FAC's loss on the task with those changes, from a scale and a seed."""
    task = dataclasses.replace(task, **changes)
    tuner = Tuner(Runner(task, "kfac", sparse=task.has_tables), cache, _log)
    return lambda scale=1.0, seed=SEEDS[0]: tuner.loss(Setting(scale), task.steps, seed)


def _best_scale(loss: Callable[[float], float], usual: float) -> str:
    (best,) = search.descend(lambda index: loss(usual * 2 ** (index[0] / 2)), (0,))
    scale = usual * 2 ** (best / 2)
    return f"{scale:.2g}: {_percent(loss(scale), loss(usual))}"


def row(task: Task, cache: Path, settings: Path = store.SETTINGS) -> list[str]:
    """The two losses are means over the seeds. The other columns are changes, on the first seed."""
    kfac, cells = _kfac(task, cache), dict.fromkeys(_HEADER, "")
    cells |= {"task": task.name, "steps × batch": " × ".join(map(str, (task.steps, *task.batch_shape)))}
    if not task.baselines:
        cells |= {"K-FAC": f"{kfac(_FINE_TUNING):.4g}", "best scale": _best_scale(kfac, _FINE_TUNING)}
        return [*cells.values()]
    tuned = {
        form: own for form, own in store.settings(task, task.baselines, settings).items() if form != "kfac"
    }
    form = min(tuned, key=lambda form: tuned[form]["loss"])
    name, steps = form.split()[-1], tuned[form].get("length", task.steps)
    setting = Setting.of(name, tuned[form])
    baseline = functools.partial(Tuner(Runner(task, name, sparse=form != name), cache, _log).loss, setting)
    theirs = statistics.fmean(baseline(steps, seed) for seed in SEEDS)
    ours = statistics.fmean(kfac(seed=seed) for seed in SEEDS)
    cells |= {"best baseline": label(form), "its loss": f"{theirs:#.4g}", "K-FAC": f"{ours:#.4g}"}
    cells["which is"] = _percent(ours, theirs)
    if not (task.open_ended or task.repeats):
        size, *group = task.batch_shape
        eighth = _kfac(task, cache, steps=8 * task.steps, batch_shape=(size // 8, *group))
        cells["an eighth of the batch"] = _percent(eighth(), kfac())
        cells["unknown length"] = _percent(_kfac(task, cache, open_ended=True)(), kfac())
        if task.deep:
            cells["best scale"] = _best_scale(kfac, 1.0)
        else:
            cells["half the data costs"] = _percent(
                _on_half(task, name, form != name, setting, cache), baseline(steps, SEEDS[0])
            )
    return [*cells.values()]


def _on_half(task: Task, name: str, sparse: bool, setting: Setting, cache: Path) -> float:
    """The baseline's loss after as many passes over half of the examples."""
    half = dataclasses.replace(task, train=jax.tree.map(lambda column: column[::2], task.train))
    tuner = Tuner(Runner(half, name, sparse=sparse), cache, _log)
    return tuner.loss(setting, task.steps // 2, SEEDS[0])


def main() -> None:
    known = [*tasks.TASKS, _PRETRAINED]
    parser = argparse.ArgumentParser("python -m benchmarks.untuned", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=_ALL, help=f"any of {', '.join(known)}")
    parser.add_argument("--data", type=Path, default="data", help="the folder of data sets")
    parser.add_argument("--out", type=Path, default="results", help="the folder for cached runs")
    options, rows = parser.parse_intermixed_args(), []
    if unknown := [name for name in options.tasks if name not in known]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(known)}")
    for name in options.tasks:
        task = (encoder.build if name == _PRETRAINED else tasks.load)(name, options.data)
        rows.append(row(task, options.out / "trials"))
        _log(f"| {' | '.join(rows[-1])} |")
        jax.clear_caches()
    _log(f"\n{report.table(_HEADER, rows)}\n\nOn {report.machine()}.")


if __name__ == "__main__":
    try:
        main()
    except (DataError, store.SettingsError) as error:
        sys.exit(str(error))
