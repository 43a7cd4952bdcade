"""The time of a step against the size of the vocabulary, at width 64 and batch 4,096."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.suite import report
from benchmarks.timing import Training, by_turns

WIDTH, BATCH, STEPS = 64, 4096, 96  # the steps of a turn hold whole periods of K-FAC's refreshes

IDLE, AVERAGED = "K-FAC with weight decay", "K-FAC with the average"
ON_HOST = "offloaded K-FAC", "offloaded K-FAC with weight decay and the average", "offloaded lazy(adam)"


def loss_fn(params: Any, batch: Any) -> jax.Array:
    logits = params["table"][batch["ids"]] @ params["head"]
    return kj.losses.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean()


def training(name: str, rows: int) -> Training:
    rng = np.random.default_rng(0)
    steps = STEPS if name != "Adam" else int(np.clip(1e6 / rows, 1, STEPS))
    batches = jax.device_put(
        [{"ids": rng.integers(0, rows, BATCH), "labels": rng.random(BATCH) < 0.5} for _ in range(steps)]
    )
    table = jnp.tile(0.1 * jax.random.normal(jax.random.key(0), (10_000, WIDTH)), (rows // 10_000, 1))
    tx = {
        "K-FAC": kj.kfac(0.003, loss_fn, batches[0]),
        IDLE: kj.kfac(0.003, loss_fn, batches[0], weight_decay=1.0),
        AVERAGED: optax.chain(kj.kfac(0.003, loss_fn, batches[0]), kj.track_average()),
        ON_HOST[0]: kj.kfac(0.003, loss_fn, batches[0]),
        ON_HOST[1]: optax.chain(kj.kfac(0.003, loss_fn, batches[0], weight_decay=1.0), kj.track_average()),
        ON_HOST[2]: kj.lazy(optax.adam(1e-3)),
        "Adam": optax.adam(1e-3),
        "lazy(adam)": kj.lazy(optax.adam(1e-3)),
        "lazy(sgd)": kj.lazy(optax.sgd(0.1)),
    }[name]
    params = {"table": np.array(table) if name in ON_HOST else table, "head": jnp.full(WIDTH, 0.1, "float32")}
    return Training(tx, loss_fn, params, batches, sparse=name != "Adam", offload=name in ON_HOST)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("--largest", type=int, default=7, help="the power of ten; 7 needs 14 GB of memory")
    parser.add_argument(
        "--offloaded", action="store_true", help="time tables in host memory, from 100,000 rows"
    )
    options, lines = parser.parse_args(), []
    sizes = [10**power for power in range(4 + options.offloaded, options.largest + 1)]
    names = ON_HOST if options.offloaded else ("K-FAC", IDLE, AVERAGED, "lazy(sgd)", "lazy(adam)", "Adam")
    for name in names:  # in turn, to fit in memory
        print(f"Timing {name}", flush=True)
        runs = {rows: training(name, rows) for rows in sizes}
        seconds = by_turns(runs, rounds=3 if name == "Adam" else 9)
        state = sum(leaf.nbytes for leaf in jax.tree.leaves(runs[sizes[-1]].state))
        del runs
        growth = seconds[sizes[-1]] / seconds[sizes[0]]
        lines.append(
            [name, *(f"{1e3 * seconds[rows]:.2f}" for rows in sizes), f"{growth:.2f}", f"{state / 1e6:,.1f}"]
        )
    header = ["ms a step", *(f"{rows:,} rows" for rows in sizes), "last / first", "state at the last, MB"]
    print(f"\n{report.table(header, lines)}\n\nRun on {report.machine()}.")


if __name__ == "__main__":
    main()
