"""What looking at the curvature costs: a solve beside a product, and `diagnostics` beside a step."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import optax

import kfac_jax_port as kj
from benchmarks import models
from benchmarks.suite import report
from benchmarks.timing import Training, Turn, by_turns

MODELS: dict[str, Callable[[], models.Model]] = {
    "flights": lambda: models.of_task("flights-1024"),
    "one table of 1,000,000 × 16": lambda: models.clicks([(1_000_000, 16)]),
    "transformer, 2 layers": lambda: models.transformer(2),
}


def _timed(call: Callable[[int], Any], calls: int = 10) -> Turn:
    def turn() -> float:
        start = time.perf_counter()
        for index in range(calls):
            jax.block_until_ready(call(index))
        return (time.perf_counter() - start) / calls

    return turn


def _solves(model: models.Model) -> list[str]:
    params = model.init()
    operator = kj.fisher(model.loss_fn, params, model.batch)
    ready, matvec, solve = operator.decomposed(), jax.jit(kj.Fisher.matvec), jax.jit(kj.Fisher.solve)
    runs = {
        "product": _timed(lambda _: operator.matvec(params)),
        "solve": _timed(lambda index: operator.solve(params, 1.0 + index)),
        "jitted product": _timed(lambda _: matvec(ready, params)),
        "jitted solve": _timed(lambda index: solve(ready, params, 1.0 + index)),
        "first": _timed(lambda _: (1 * operator).solve(params, 1.0), calls=1),
    }
    seconds = by_turns(runs)
    pairs = ("solve", "product"), ("jitted solve", "jitted product"), ("first", "product")
    return [f"{1e3 * seconds['product']:.2f}", *(f"{seconds[a] / seconds[b]:.1f}" for a, b in pairs)]


def _reports(model: models.Model) -> list[str]:
    tx = kj.kfac(optax.constant_schedule(1e-3), model.loss_fn, model.batch)
    run = Training(tx, model.loss_fn, model.init(), jax.device_put([model.batch] * 32), sparse=True)
    runs: dict[str, Turn] = {
        "step": run,
        "every step": _timed(lambda _: kj.diagnostics(run.state)),
        "conditions": _timed(lambda _: kj.diagnostics(run.state, every_step=False), calls=2),
    }
    return [f"{1e3 * seconds:.2f}" for seconds in by_turns(runs).values()]


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.curvature", description=__doc__).parse_args()
    solves, reports = [], []
    for name, build in MODELS.items():
        print(f"Timing {name}", flush=True)
        model = build()
        solves.append([name, *_solves(model)])
        reports.append([name, *_reports(model)])
    print(
        "",
        report.table(
            ["model", "product, ms", "solve / product", "both jitted", "first solve / product"], solves
        ),
        report.table(["ms", "a step", "`diagnostics()`", "with condition numbers"], reports),
        f"Run on {report.machine()}.",
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
