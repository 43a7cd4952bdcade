"""Runs each task with nothing but `kj.schedule`, beside its best tuned baseline.

Every run is cached, so after an interruption it goes on where it stopped. The task minilm fine-tunes a
pretrained encoder. It needs the `rates` extra, and runs only if it is named.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks import arguments, reports
from benchmarks.suite import forms, search, store, tasks
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.task import Task
from benchmarks.suite.tasks import minilm
from benchmarks.suite.tuning import Tuner

_FINE_TUNING_SCALE = 0.1  # the manual's advice for a pretrained model
_HEADER = ("task", "steps × batch", "best baseline", "its loss", "K-FAC", "which is")
_VARIANTS = ("half the data costs", "unknown length", "an eighth of the batch", "best scale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_tasks(parser, [*tasks.TASKS, "minilm"], [*tasks.SUITE, *tasks.SPECIAL])
    arguments.add_data(parser)
    arguments.add_out(parser, "the cached runs")
    parser.add_argument(
        "--variants",
        action="store_true",
        help="also try half the data, no known length, small batches, other scales",
    )


def _percent(loss: float, reference: float) -> str:
    return f"{loss / reference - 1:+.1%}"


def _kfac_loss(task: Task, cache: Path, **changes: Any) -> Callable[..., float]:
    """Returns `(scale, seed) -> loss` for K-FAC, on the task with `changes` made to its fields."""
    task = dataclasses.replace(task, **changes)
    tuner = Tuner(forms.runner(task, "kfac"), cache)
    return lambda scale=1.0, seed=SEEDS[0]: tuner.loss(Setting(scale), task.steps, seed)


def _baseline_loss(task: Task, form: str, setting: Setting, cache: Path) -> Callable[[int, int], float]:
    """Returns `(steps, seed) -> loss` for the baseline `form`, such as "adam" or "lazy adam"."""
    tuner = Tuner(forms.runner(task, form), cache)
    return lambda steps, seed: tuner.loss(setting, steps, seed)


def _best_scale(loss: Callable[[float], float], usual: float) -> str:
    """Returns a cell with the best scale in steps of √2 from `usual`, and the change of the loss at it."""
    (exponent,) = search.descend(lambda index: loss(usual * 2 ** (index[0] / 2)), (0,))
    scale = usual * 2 ** (exponent / 2)
    return f"{scale:.2g}: {_percent(loss(scale), loss(usual))}"


def _against_the_best_baseline(
    task: Task, cache: Path, settings_path: Path, variants: bool
) -> dict[str, str]:
    """Returns the cells of a task that has baselines, by their column's name."""
    settings = store.settings(task, task.baselines, settings_path)
    form = min((forms.tuned_as(x) for x in task.baselines), key=lambda form: settings[form]["loss"])
    setting = Setting.of(forms.optimizer_of(form), settings[form])
    baseline_steps = settings[form].get("length", task.steps)
    baseline, kfac = _baseline_loss(task, form, setting, cache), _kfac_loss(task, cache)
    baseline_mean = statistics.fmean(baseline(baseline_steps, seed) for seed in SEEDS)
    kfac_mean = statistics.fmean(kfac(seed=seed) for seed in SEEDS)
    cells = {
        "best baseline": forms.label(form),
        "its loss": f"{baseline_mean:#.4g}",
        "K-FAC": f"{kfac_mean:#.4g}",
        "which is": _percent(kfac_mean, baseline_mean),
    }
    if task.open_ended or task.repeats or not variants:
        return cells
    size, *group = task.batch_shape
    small_batches = _kfac_loss(task, cache, steps=8 * task.steps, batch_shape=(size // 8, *group))
    cells["an eighth of the batch"] = _percent(small_batches(), kfac())
    cells["unknown length"] = _percent(_kfac_loss(task, cache, open_ended=True)(), kfac())
    if task.deep:
        cells["best scale"] = _best_scale(kfac, 1.0)
    else:  # as many passes, over half of the examples
        half = dataclasses.replace(task, train=jax.tree.map(lambda column: column[::2], task.train))
        loss_on_half = _baseline_loss(half, form, setting, cache)(task.steps // 2, SEEDS[0])
        cells["half the data costs"] = _percent(loss_on_half, baseline(baseline_steps, SEEDS[0]))
    return cells


def row(task: Task, cache: Path, settings_path: Path = store.SETTINGS, variants: bool = False) -> list[str]:
    """Returns the task's row. The two losses are means over the seeds; later columns use the first."""
    cells = {"task": task.name, "steps × batch": task.budget_label}
    if task.baselines:
        cells |= _against_the_best_baseline(task, cache, settings_path, variants)
    else:  # a pretrained model
        kfac = _kfac_loss(task, cache)
        cells["K-FAC"] = f"{kfac(_FINE_TUNING_SCALE):.4g}"
        if variants:
            cells["best scale"] = _best_scale(kfac, _FINE_TUNING_SCALE)
    return [cells.get(column, "") for column in _HEADER + _VARIANTS * variants]


def run(options: argparse.Namespace) -> None:
    """Prints each task's row as it comes, and the whole table at the end."""
    rows = []
    for name in options.tasks:
        task = (minilm.build if name == "minilm" else tasks.load)(name, options.data)
        rows.append(row(task, options.out / "trials", variants=options.variants))
        reports.log(f"| {' | '.join(rows[-1])} |")
        jax.clear_caches()
    reports.print_results(reports.table(_HEADER + _VARIANTS * options.variants, rows))
