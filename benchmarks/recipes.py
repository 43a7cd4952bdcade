"""The manual's recipes for a known length and for an unknown one, on every regime, with nothing tuned."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import encoder
from benchmarks.data import DataError
from benchmarks.suite import report, store, tasks, untuned
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Run, Runner
from benchmarks.suite.task import Task

_CONSTANT = 0.5  # the constant rate over the decaying one's peak
_NO_AVERAGE = 1e6  # a power at which only the last step counts


class Regime(NamedTuple):
    title: str
    task: str
    rate: float  # this and the next are from the manual's table
    weight_decay: float = 0.0
    changes: Mapping[str, Any] = {}


REGIMES = (
    Regime("short", "flights-8192", 0.03),
    Regime("short", "gowalla", 0.03),
    Regime("short", "clinc150", 0.03),
    Regime("short", "kjv-tied", 0.03),
    Regime("longer, small batches", "kjv-chars", 0.015, changes={"steps": 1600, "batch_shape": (8,)}),
    Regime("small batches", "flights-1024", 0.003, changes={"steps": 2240, "batch_shape": (128,)}),
    Regime("many epochs", "flights-epochs", 0.03, 2.0, {"spares_layers": True}),
    Regime("many epochs, stopped early", "games-towers", 0.03, 2.0),
    Regime("a stream", "flights-stream", 0.0075),
    Regime("fine-tuning", "minilm", 0.003),
)


def cells(regime: Regime, task: Task, adagrad: Setting) -> list[str]:
    """K-FAC by each recipe, and by the second without its average; then Adagrad by its best."""
    task = dataclasses.replace(task, **regime.changes)
    known = dataclasses.replace(task, open_ended=False, checks_every=0)
    unknown = dataclasses.replace(task, open_ended=True)

    def run(runner: Runner, setting: Setting) -> Run:
        return runner(steps=task.steps, seed=SEEDS[0], **setting._asdict())

    peak = Setting(regime.rate, weight_decay=regime.weight_decay)
    constant = peak._replace(rate=_CONSTANT * peak.rate)
    decaying, averaging = (Runner(own, "kfac", sparse=True) for own in (known, unknown))
    runs = [run(decaying, peak), *(run(averaging, constant._replace(power=x)) for x in (8.0, _NO_AVERAGE))]
    if "adagrad" in task.baselines:
        forms = [known, unknown]
        forms += [
            dataclasses.replace(own, spares_layers=not task.spares_layers)
            for own in forms
            if regime.weight_decay
        ]
        setting, runners = untuned.on_task(adagrad, task, "adagrad"), [Runner(x, "adagrad") for x in forms]
        theirs = [
            *(run(own, setting) for own in runners),
            run(runners[1], setting._replace(power=_NO_AVERAGE)),
        ]
        runs.append(min(theirs, key=lambda run: run.loss))
    return [
        f"{x.loss:.4f}" + (f" ({task.calibration(x.params):.2f})" if task.calibration else "") for x in runs
    ]


def main() -> None:
    names = [regime.task for regime in REGIMES]
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--data", type=Path, default="data", help="the folder of data sets")
    options, rows, log = parser.parse_args(), [], functools.partial(print, flush=True)
    if unknown := [name for name in options.tasks if name not in names]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(names)}")
    adagrad = Setting.of("adagrad", store.read(store.SETTINGS)[untuned.SECTION]["adagrad"])
    for regime in (regime for regime in REGIMES if regime.task in options.tasks):
        task = (encoder.build if regime.task == "minilm" else tasks.load)(regime.task, options.data)
        rows.append([regime.title, regime.task, f"{regime.rate:g}", *cells(regime, task, adagrad), ""][:7])
        log(", ".join(rows[-1]))
    header = ["regime", "task", "rate", "known", "unknown", "without its average", "untuned Adagrad"]
    log(f"\n{report.table(header, rows)}")


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
