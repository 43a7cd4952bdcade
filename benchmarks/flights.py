"""Untuned K-FAC against tuned Adam, Adagrad and Muon, on a Flax model of real flight delays."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

import kfac_jax_port as kj
from benchmarks.data import DataError
from benchmarks.suite import ladder, plots, report, store, tasks
from benchmarks.suite.ladder import Ladder
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.optimizers import LABELS
from benchmarks.suite.runner import Point, Runner, forms
from benchmarks.suite.task import Task
from benchmarks.suite.tuning import MAIN_TASK

_OPTIMIZERS = ("adam", "adagrad", "muon", "kfac")
_FIRST_RUNG = -4  # the search starts at a quarter of Adam's steps, which spares the long runs
_EVERY = 8  # steps between evaluations, which are not timed


def race(task: Task, settings: dict[str, Any], bar: tqdm) -> tuple[str, list[plots.Curve]]:
    """A table of each optimizer's loss and what it needs to reach Adam's, and the curves of those runs."""

    def progress(name: str, steps: int, point: Point) -> None:
        bar.set_description(f"{LABELS[name]}, {steps} steps", refresh=False)
        bar.total, bar.n = steps, point.steps
        bar.set_postfix(loss=f"{point.loss:.4f}")

    ladders = {}
    for name in _OPTIMIZERS:
        bar.set_description(f"Compiling {LABELS[name]}")
        runner = Runner(task, name, sparse=forms(task, name)[name])
        runner.compile()
        ladders[name] = Ladder(runner, settings[name], SEEDS[0], _EVERY, functools.partial(progress, name))
    target = ladders["adam"].point(task.steps).loss

    def cost(name: str) -> ladder.Cost | None:
        if name == "adam":
            return ladder.Cost(task.steps, ladders[name].point(task.steps).seconds)
        return ladder.cost(ladders[name].point, target, task.steps, _FIRST_RUNG)

    for name in ladders:  # makes the runs; their costs are read once they are timed again
        cost(name)
    ladder.retime(list(ladders.values()), longest=2)  # the search rises, so it ends between those
    rows, curves, adam = [], [], ladders["adam"].point(task.steps).seconds
    for name, own in ladders.items():
        needed = cost(name)
        figures = (
            [f"{needed.steps:.0f}", f"{needed.seconds:.2f}", f"{adam / needed.seconds:.1f}"] if needed else []
        )
        shown = min(own.runs.values(), key=lambda run: (max(run.loss, target), run.steps))
        ratio = f"{task.calibration(shown.params):.3f}" if task.calibration else ""
        compiling = f"{own.runner.compile_seconds:.1f}"
        rows.append(
            [
                LABELS[name],
                f"{own.point(task.steps).loss:.4f}",
                *(figures or ["missed", "", ""]),
                compiling,
                ratio,
            ]
        )
        curves.append(plots.Curve(name, shown.curve))
    header = [
        "optimizer",
        f"loss after {task.steps} steps",
        "steps",
        "seconds",
        "times sooner",
        "seconds to compile",
        "predicted / true delays",
    ]
    return f"The validation loss, and what it takes to reach Adam's:\n\n{report.table(header, rows)}", curves


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.flights", description=__doc__)
    parser.add_argument("--plot", action="store_true", help="draw the loss against steps and seconds")
    parser.add_argument(
        "--out", type=Path, help="the folder for that plot (default: results); implies --plot"
    )
    options = parser.parse_args()

    print("Reading the flights", flush=True)
    task = tasks.load(MAIN_TASK)
    settings = store.settings(task, task.baselines)
    print(f"\n{kj.describe(task.loss, task.initial_params(0), task.batches(1, 0)[0])}\n", flush=True)
    with tqdm(
        total=task.steps, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}{postfix}"
    ) as bar:
        table, curves = race(task, settings, bar)
    print(
        f"{table}\n\nThe baselines are tuned on both rates, momentum, β₂ and weight decay. K-FAC has only\n"
        "kj.schedule(steps). Each length is a run with its own schedule, and its seconds leave out\n"
        f"compiling. A calibrated model predicts 1.0 times the true delays.\nRun on {report.machine()}."
    )
    if options.plot or options.out:
        path = (options.out or Path("results")) / "flights.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        plots.training("Flight delays", curves, path)
        print(f"The plot is {path}")


if __name__ == "__main__":
    try:
        main()
    except (DataError, store.SettingsError) as error:
        sys.exit(str(error))
