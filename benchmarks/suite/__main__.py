"""Times K-FAC against tuned baselines with the stored settings, or tunes those again. Both resume."""

import argparse
import functools
import shutil
import sys
from pathlib import Path

from benchmarks.data import DataError
from benchmarks.suite import plots, report, store, tasks, tuning
from benchmarks.suite.measure import measure
from benchmarks.suite.task import Task

_log = functools.partial(print, flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(tasks.TASKS)} (default: the suite)")
    parser.add_argument("--data", type=Path, default="data", help="the folder that holds gowalla/, kjv/, ...")
    parser.add_argument(
        "--out", type=Path, default="results", help="the folder for results and cached trials"
    )
    parser.add_argument("--settings", type=Path, default=store.SETTINGS, help="the file of tuned settings")
    parser.add_argument(
        "--tune",
        nargs="*",
        choices=tuning.START,
        help="instead of timing, tune these baselines (default: all)",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.tasks if name not in tasks.TASKS]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(tasks.TASKS)}")
    return arguments


def _tune(chosen: list[Task], arguments: argparse.Namespace) -> None:
    optimizers, cache = arguments.tune or list(tuning.START), arguments.out / "trials"
    for task in chosen:
        tuning.tune(task, optimizers, arguments.settings, cache, _log)
    _log(f"Stored in {arguments.settings}. Run again without --tune to time them.")


def _replay(chosen: list[Task], path: Path, folder: Path) -> None:
    settings = {task.name: store.settings(task, task.baselines, path) for task in chosen}
    kept, measurements = folder / "unfinished-replay", []
    for number, task in enumerate(chosen, 1):
        _log(f"Task {number} of {len(chosen)}")
        measurements.append(measure(task, settings[task.name], kept, _log))
        tables = report.write(measurements, folder)
    plots.write(measurements, folder)
    shutil.rmtree(kept)  # so that the next replay times afresh
    _log(f"\n{tables}\n\nWrote suite.md, suite.json and suite-*.png in {folder}")


def main() -> None:
    arguments = _arguments()
    # Load everything first, so that a missing file shows at once and not minutes in.
    chosen = [tasks.load(name, arguments.data) for name in dict.fromkeys(arguments.tasks or tasks.SUITE)]
    if arguments.tune is None:
        _replay(chosen, arguments.settings, arguments.out)
    else:
        _tune(chosen, arguments)


if __name__ == "__main__":
    try:
        main()
    except (DataError, store.SettingsError) as error:
        sys.exit(str(error))
