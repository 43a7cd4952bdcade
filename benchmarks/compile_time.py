"""The time to trace and compile a training step, beside Adam's."""

import argparse
import functools
import time
from collections.abc import Callable

import jax

from benchmarks import models
from benchmarks.suite import report, tasks

MODELS: dict[str, Callable[[], models.Model]] = {
    "6 layers": lambda: models.transformer(6),
    "24 layers": lambda: models.transformer(24),
    "24 tables of 6 widths": lambda: models.many_tables(24, [4, 8, 16, 24, 32, 64]),
    "200 tables of 8 widths": lambda: models.many_tables(200, [4, 8, 12, 16, 24, 32, 48, 64]),
}


def seconds(model: models.Model, name: str) -> tuple[float, float]:
    """To trace and lower the step, and then to compile it, from empty caches."""
    step, args = model.step(name, sparse=name == "K-FAC")
    jax.clear_caches()
    start = time.perf_counter()
    lowered = step.lower(*args)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("depths", type=int, nargs="*", help="of unrolled transformers, to time those alone")
    parser.add_argument("--data", help="the folder of data sets, to time the suite's tasks too")
    options, lines = parser.parse_args(), []
    chosen = {f"{depth} layers": functools.partial(models.transformer, depth) for depth in options.depths}
    suite = {
        name: functools.partial(models.of_task, name, options.data) for name in tasks.SUITE if options.data
    }
    seconds(models.transformer(0), "Adam")  # starts the compiler
    for name, build in (chosen or suite | MODELS).items():
        print(f"Compiling {name}", flush=True)
        model = build()
        adam, kfac = seconds(model, "Adam"), seconds(model, "K-FAC")
        lines.append([name, *(f"{part:.1f}" for part in (*adam, *kfac)), f"{sum(kfac) / sum(adam):.1f}"])
    header = ["model", "Adam: trace s", "compile s", "K-FAC: trace s", "compile s", "K-FAC / Adam"]
    print(f"\n{report.table(header, lines)}\n\nRun on {report.machine()}.")


if __name__ == "__main__":
    main()
