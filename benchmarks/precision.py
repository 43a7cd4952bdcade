"""Trains the suite's tasks with untuned K-FAC on a CPU that rounds as an accelerator does.

Most of the tasks' layers are so narrow that the optimizer would keep full precision. Here it never does.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.data import DataError
from benchmarks.rounding import BFLOAT16, FLOAT32, rounded_products
from benchmarks.suite import report, tasks
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.runner import Runner
from benchmarks.suite.task import Task
from kfac_jax_port._factors import algebra

_HEADER = ["task", "loss in float32", "with TF32 in the optimizer", "and bfloat16 in the model"]


@contextlib.contextmanager
def rounded_at_any_width(model_bits: int) -> Iterator[None]:
    """Rounds the optimizer's fast products to TF32, however narrow they are, and the model's as given."""
    with rounded_products(default=model_bits), mock.patch.object(algebra, "_NARROWEST_FAST", 0):
        yield


def _mean_loss(task: Task) -> float:
    runner = Runner(task, "kfac", sparse=task.has_tables)
    return statistics.fmean(runner(1.0, task.steps, seed).loss for seed in SEEDS)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=tasks.SUITE, help=f"any of {', '.join(tasks.TASKS)}")
    parser.add_argument("--data", type=Path, default="data", help="the folder of data sets")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.tasks if name not in tasks.TASKS]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(tasks.TASKS)}")
    print(report.table(_HEADER, []), flush=True)
    for name in options.tasks:
        task = tasks.load(name, options.data)
        exact, changes = _mean_loss(task), []
        for model_bits in (FLOAT32, BFLOAT16):
            with rounded_at_any_width(model_bits):
                changes.append(f"{_mean_loss(task) / exact - 1:+.2%}")
        print(f"| {name} | {exact:#.4g} | {' | '.join(changes)} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
