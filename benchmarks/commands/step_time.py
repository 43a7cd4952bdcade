"""Times K-FAC's step, with its share of the refreshes, beside that of Adam under `kj.lazy`, by batch size.

On a task without large tables, Adam is plain optax's.
"""

import argparse
import dataclasses

import optax

import kfac_jax_port as kj
from benchmarks import arguments, reports
from benchmarks.suite import tasks
from benchmarks.suite.task import Task
from benchmarks.timing import Training, by_turns

_STEPS = 32  # that are timed together; they hold one of K-FAC's refreshes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_tasks(parser, tasks.TASKS, default=tasks.LARGE)
    arguments.add_data(parser)
    parser.add_argument(
        "--batches",
        nargs="+",
        type=arguments.at_least(1),
        default=[128, 1024, 8192],
        help="examples in a batch",
    )
    parser.add_argument(
        "--rounds", type=arguments.at_least(1), default=7, help="of timing; the median counts"
    )


def _with_batch(task: Task, examples: int) -> Task:
    """Returns the task with about so many examples in a batch, and any groups in it no larger."""
    if len(task.batch_shape) == 1:
        return dataclasses.replace(task, batch_shape=(examples,))
    group = min(task.batch_shape[1], examples)
    return dataclasses.replace(task, batch_shape=(examples // group, group))


def _cell(task: Task, rounds: int) -> str:
    """Returns K-FAC's milliseconds a step, and in brackets their ratio to Adam's."""
    batches, is_lazy = task.batches(_STEPS, seed=0), "lazy adam" in task.baselines
    kfac = kj.kfac(kj.schedule(10_000), task.loss, batches[0])
    adam = kj.lazy(optax.adam(1e-3)) if is_lazy else optax.adam(1e-3)
    timers = {
        "kfac": Training(kfac, task.loss, task.initial_params(0), batches, sparse=task.has_tables),
        "adam": Training(adam, task.loss, task.initial_params(0), batches, sparse=is_lazy),
    }
    seconds = by_turns(timers, rounds)
    return f"{1e3 * seconds['kfac']:.2f} ({seconds['kfac'] / seconds['adam']:.2f})"


def run(options: argparse.Namespace) -> None:
    """Prints a row for each task."""
    rows = []
    for name in options.tasks:
        reports.log(f"Timing {name}")
        task = tasks.load(name, options.data)
        rows.append([name, *(_cell(_with_batch(task, size), options.rounds) for size in options.batches)])
    header = ["K-FAC's ms (over Adam's)", *(f"batch {size:,}" for size in options.batches)]
    reports.print_results(reports.table(header, rows))
