"""Checks the accelerator that JAX finds, at its default precision. It needs JAX and Flax, and no network.

The values of all code that depends on the platform are compared with the CPU's. Click models and
a transformer are then trained with K-FAC, Adam and Muon by turns, on made-up data, and their steps are timed.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

import kfac_jax_port as kj
from benchmarks.accelerator import training, values
from benchmarks.accelerator.problems import Problem, problems
from benchmarks.suite import report

_LEAST_LEARNED = 0.5  # of the way from a constant guess to the least possible loss


def _faults(problem: Problem, run: training.Run) -> Iterator[str]:
    counts = kj.diagnostics(run.state)
    for name in ("skipped_steps", "refused_inversions"):
        if counts[name]:
            yield f"{problem.name} has {counts[name]} {name}"
    if not problem.guess - run.losses[-1] >= _LEAST_LEARNED * (problem.guess - problem.least):
        yield f"{problem.name} ends at {run.losses[-1]:.4f}, where a constant guess has {problem.guess:.4f}"


def _values() -> tuple[str, list[str]]:
    lines = [(name, error, values.CHECKS[name][1]) for name, error in values.errors().items()]
    faults = [f"{name} differs by {error:.0e}" for name, error, limit in lines if not error <= limit]
    rows = [[name, f"{error:.0e}", f"{limit:.0e}"] for name, error, limit in lines]
    return report.table(["against the CPU", "relative error", "limit"], rows), faults


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, which a CPU can train too")
    small, start = parser.parse_args(arguments).small, time.perf_counter()
    if jax.default_backend() == "cpu" and not small:
        sys.exit("JAX finds no accelerator. Install its build for your card, or pass --small to use the CPU.")

    def progress(news: str) -> None:  # so that a run which is cut short keeps its figures
        print(f"At {time.perf_counter() - start:.0f} s: {news}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor() as pool:  # all is compiled before anything is timed
        prepared = [(x, {n: training.Run(x, n, pool) for n in training.OPTIMIZERS}) for x in problems(small)]
        progress("checking the values, while the steps compile")
        table, faults = _values()
        print(table, end="\n\n", flush=True)
        progress("waiting for the compiler")
    times, losses = [], []
    while prepared:  # one at a time in the card's memory
        problem, runs = prepared.pop()
        progress(f"training {problem.name}")
        training.train(problem, runs)
        progress(", ".join(f"{name} {run.milliseconds:.2f} ms" for name, run in runs.items()))
        faults += _faults(problem, runs["K-FAC"])
        ours, adam = runs["K-FAC"].milliseconds, min(runs[x].milliseconds for x in ("Adam", "lazy Adam"))
        ratios = ours / adam, ours / runs["Muon"].milliseconds
        times.append(
            [problem.name, *(f"{x:.2f}" for x in (*(x.milliseconds for x in runs.values()), *ratios))]
        )
        losses.append(
            [problem.name, *(f"{x:.4f}" for x in (*(x.losses[-1] for x in runs.values()), problem.least))]
        )
        del runs
    print(
        report.table(["ms a step", *training.OPTIMIZERS, "over the faster Adam", "over Muon"], times),
        end="\n\n",
    )
    print(report.table(["last loss, with nothing tuned", *training.OPTIMIZERS, "least possible"], losses))
    print(f"\nRun on {report.machine()}, in {time.perf_counter() - start:.0f} s.")
    if faults:
        sys.exit("Failed: " + "; ".join(faults))
    print("Passed.")


if __name__ == "__main__":
    main()
