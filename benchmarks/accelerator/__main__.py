"""Checks the accelerator that JAX finds, at its default precision. It needs JAX and Flax, and no network.

Click models and a transformer are trained with K-FAC, Adam and Muon by turns, on made-up data, and their
steps are timed. The model that compiles the quickest is timed before any other work starts. While the others
compile, the values of all code that depends on the platform are compared with the CPU's.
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
        print(f"At {time.perf_counter() - start:.0f} s: {news}", flush=True)

    times, losses, faults = [], [], list[str]()

    def measure(problem: Problem, runs: dict[str, training.Run]) -> None:
        progress(f"training {problem.name}")
        training.train(problem, runs)
        progress("; ".join(f"{n} {x.milliseconds:.2f} ms, loss {x.losses[-1]:.4f}" for n, x in runs.items()))
        faults.extend(_faults(problem, runs["K-FAC"]))
        ours, adam = runs["K-FAC"].milliseconds, min(runs[x].milliseconds for x in ("Adam", "lazy Adam"))
        ratios = ours / adam, ours / runs["Muon"].milliseconds
        times.append(
            [problem.name, *(f"{x:.2f}" for x in (*(x.milliseconds for x in runs.values()), *ratios))]
        )
        losses.append(
            [problem.name, *(f"{x:.4f}" for x in (*(x.losses[-1] for x in runs.values()), problem.least))]
        )
        runs.clear()  # the card holds one problem at a time

    # A compiler tries its kernels on the card, so no step is timed until its pool has finished.
    remaining = problems(small)
    with ThreadPoolExecutor() as pool:
        first = next(remaining)
        runs = training.prepare(first, pool)
    measure(first, runs)
    with ThreadPoolExecutor() as pool:
        prepared = [(problem, training.prepare(problem, pool)) for problem in remaining]
        progress("checking the values, while the other steps compile")
        table, wrong_values = _values()
        faults += wrong_values
        print(f"\n{table}\n", flush=True)
        progress("waiting for the compiler")
    for problem, runs in prepared:
        measure(problem, runs)
    print()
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
