"""Trains the suite's tasks with untuned K-FAC on a CPU that rounds as an accelerator does.

Most of the tasks' layers are so narrow that the optimizer would keep full precision. Here it never does.
"""

import argparse
import statistics

from benchmarks import arguments, reports
from benchmarks.precision import rounded_at_any_width
from benchmarks.rounding import BFLOAT16, FLOAT32
from benchmarks.suite import forms, tasks
from benchmarks.suite.measure import SEEDS
from benchmarks.suite.task import Task

_HEADER = ["task", "loss in float32", "with TF32 in the optimizer", "and bfloat16 in the model"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_tasks(parser, tasks.TASKS, default=tasks.SUITE)
    arguments.add_data(parser)


def _mean_loss(task: Task) -> float:
    """Returns untuned K-FAC's validation loss, in the mean over the seeds."""
    runner = forms.runner(task, "kfac")
    return statistics.fmean(runner(1.0, task.steps, seed).loss for seed in SEEDS)


def run(options: argparse.Namespace) -> None:
    """Prints each task's loss, and how much each kind of rounding changes it."""
    reports.log(reports.table(_HEADER, []))
    for name in options.tasks:
        task = tasks.load(name, options.data)
        exact = _mean_loss(task)
        changes = []
        for model_bits in (FLOAT32, BFLOAT16):
            with rounded_at_any_width(model_bits):
                changes.append(f"{_mean_loss(task) / exact - 1:+.2%}")
        reports.log(f"| {name} | {exact:#.4g} | {' | '.join(changes)} |")
