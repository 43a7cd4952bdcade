"""Races untuned K-FAC to each tuned baseline's final loss, in steps and seconds; or tunes the baselines.

The race takes the baselines' stored settings, and writes tables and plots. On the large table tasks it needs
the `peers` extra, for Keras and PyTorch. Tuning takes hours. After an interruption, either goes on where it
stopped.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks import arguments
from benchmarks.reports import log
from benchmarks.suite import forms, plots, report, store, tasks, tuning
from benchmarks.suite.measure import measure
from benchmarks.suite.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_tasks(parser, tasks.TASKS, default=tasks.SUITE)
    arguments.add_data(parser)
    arguments.add_out(parser, "the results and the cached trials")
    parser.add_argument("--settings", type=Path, default=store.SETTINGS, help="the file of tuned settings")
    parser.add_argument(
        "--tune",
        nargs="*",
        choices=tuning.START,
        help="instead of timing, tune these baselines (default: all)",
    )


def _tune(chosen: list[Task], optimizers: list[str], settings_path: Path, out: Path) -> None:
    """Tunes the `optimizers` on each task, and stores their settings."""
    for task in chosen:
        tuning.tune(task, optimizers, settings_path, cache=out / "trials")
    log(f"Stored in {settings_path}. Run again without --tune to time them.")


def _race(chosen: list[Task], settings_path: Path, out: Path) -> None:
    """Measures each task with the stored settings, and writes the tables and plots to the folder `out`."""
    for task in chosen:
        forms.check_installed(task)
    settings = {task.name: store.settings(task, task.baselines, settings_path) for task in chosen}
    cache = out / "unfinished-replay"
    measurements = []
    for number, task in enumerate(chosen, 1):
        log(f"Task {number} of {len(chosen)}")
        measurements.append(measure(task, settings[task.name], cache))
        tables = report.write(measurements, out)
    plots.write(measurements, out)
    shutil.rmtree(cache)  # so that the next race times afresh
    log(f"\n{tables}\n\nWrote suite.md, suite.json and suite-*.png in {out}")


def run(options: argparse.Namespace) -> None:
    """Loads every task first, so that a missing file shows at once, and then races or tunes."""
    chosen = [tasks.load(name, options.data) for name in dict.fromkeys(options.tasks)]
    if options.tune is None:
        _race(chosen, options.settings, options.out)
    else:
        _tune(chosen, options.tune or list(tuning.START), options.settings, options.out)
