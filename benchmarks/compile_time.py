"""The time to a training step's first result, by stage and beside Adam's: at first, and from JAX's cache."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

import kfac_jax_port as kj
from benchmarks import hlo, models
from benchmarks.suite import report, tasks
from benchmarks.timing import training_step

_WIDTHS = [4, 8, 16, 24, 32, 64]
MODELS: dict[str, Callable[[], models.Model]] = {
    "2 layers": functools.partial(models.transformer, 2),
    "20 layers": functools.partial(models.transformer, 20),
    "24 tables": functools.partial(models.many_tables, 24, _WIDTHS),
    "240 tables": functools.partial(models.many_tables, 240, _WIDTHS),
}


class Stages(NamedTuple):
    init: float
    trace: float  # and lower
    compile: float
    kernels: int


def stages(build: Callable[[], models.Model], name: str, scale: float = 1.0) -> Stages:
    """From empty caches in memory. K-FAC has row-sparse gradients, and Adam dense."""
    loss_fn, init, batch = build()
    params = jax.jit(init)()
    tx = kj.kfac(kj.schedule(1000, scale), loss_fn, batch) if name == "K-FAC" else optax.adam(1e-3)
    jax.clear_caches()
    times = [time.perf_counter()]
    state = jax.block_until_ready(tx.init(params))
    times.append(time.perf_counter())
    lowered = training_step(tx, loss_fn, sparse=name == "K-FAC").lower(params, state, batch)
    times.append(time.perf_counter())
    compiled = lowered.compile()
    times.append(time.perf_counter())
    return Stages._make(
        [*(times[i + 1] - times[i] for i in range(3)), hlo.distinct_kernels(compiled.as_text())]
    )


def second_run(build: Callable[[], models.Model], name: str) -> float:
    """In a process of its own, after one that filled the cache. K-FAC's has another scale."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ["JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS"] = "1"
        for scale in (1.0, 0.5):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(stages, build, name, scale).result()
    return sum(found[:3])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"tasks of the suite, or of {list(MODELS)}; by default all")
    parser.add_argument("--data", help="the folder of data sets, which the suite's tasks need")
    parser.add_argument("--cached", action="store_true", help="time a second run too")
    options, lines = parser.parse_args(), []
    stages(functools.partial(models.transformer, 0), "Adam")  # starts the compiler
    for name in options.names or [*(tasks.SUITE if options.data else ()), *MODELS]:
        print(f"Compiling {name}", flush=True)
        build = MODELS.get(name) or functools.partial(models.of_task, name, options.data or "data")
        adam, kfac = stages(build, "Adam"), stages(build, "K-FAC")
        lines.append([name, *(f"{a:.1f} / {k:.1f}" for a, k in zip(adam[:3], kfac[:3], strict=True))])
        lines[-1] += [f"{adam.kernels} / {kfac.kernels}", f"{sum(kfac[1:3]) / sum(adam[1:3]):.1f}"]
        if options.cached:
            lines[-1].append(" / ".join(f"{second_run(build, own):.1f}" for own in ("Adam", "K-FAC")))
    header = ["Adam / K-FAC", "`init`, s", "trace, s", "compile, s", "kernels", "trace and compile, times"]
    print(
        f"\n{report.table(header + ['second run, s'] * options.cached, lines)}\n\nRun on {report.machine()}."
    )


if __name__ == "__main__":
    main()
