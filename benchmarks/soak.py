"""A long run on Zipf ids whose popular set drifts. It fails on a NaN, a leak, a slowdown or a wrong count."""

import argparse
import resource
import sys
from typing import Any

import jax
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks.suite import report
from benchmarks.timing import Training
from kfac_jax_port._rules import row_state

ROWS, WIDTH, BATCH, PARTS = 20_000, 16, 256, 10


def loss_fn(params: Any, batch: Any) -> jax.Array:
    logits = jax.numpy.tanh(params["table"][batch["ids"]]) @ params["kernel"]
    return kj.losses.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def draw(rng: np.random.Generator, step: int) -> dict[str, np.ndarray]:
    ids = ((rng.zipf(1.2, BATCH) + step // 20) % ROWS).astype("int32")
    return {
        "ids": ids,
        "labels": np.where(rng.random(BATCH) < 0.8, ids % 4, rng.integers(0, 4, BATCH)).astype("int32"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    length, rng = parser.parse_args().steps // PARTS, np.random.default_rng(0)
    params = jax.device_put(
        {"table": rng.normal(0, 0.1, (ROWS, WIDTH)), "kernel": rng.normal(0, 0.25, (WIDTH, 4))}
    )
    example = draw(rng, 0)
    tx = kj.kfac(0.01, loss_fn, example, weight_decay=0.01)
    run, counts, history = Training(tx, loss_fn, params, [example], sparse=True), np.zeros(ROWS), []
    for part in range(PARTS):
        run.batches = [draw(rng, part * length + index) for index in range(length)]
        seconds = run()
        for batch in run.batches:
            counts += np.bincount(batch["ids"], minlength=ROWS)
        # The state's layout is private; this benchmark reads it to check it.
        kept = row_state.Row.of(run.state.stacks["table"].rows["table"]).count
        error = np.max(abs(np.asarray(kept) - counts) / (counts + 1e-12))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e6 if sys.platform == "darwin" else 1e3
        )
        history.append(
            (float(loss_fn(run.params, draw(rng, (part + 1) * length))), 1e3 * seconds, megabytes, error)
        )
        print(
            f"step {(part + 1) * length:,}: loss {history[-1][0]:.3f}, {1e3 * seconds:.3f} ms, "
            f"peak {megabytes:.0f} MB, error of counts {error:.1e}",
            flush=True,
        )
    _, times, peaks, errors = np.array(history).T
    health = kj.diagnostics(run.state)
    slowdown, growth = np.median(times[-3:]) / np.median(times[:3]), peaks[-1] / peaks[2]
    checks = {
        "all finite": bool(np.isfinite(optax.tree.norm(run.params)))
        and health["skipped_steps"] + health["refused_inversions"] == 0,
        f"late step time over early: {slowdown:.2f}": slowdown < 1.25,
        f"late peak memory over early: {growth:.3f}": growth < 1.05,
        f"largest relative error of a count: {errors.max():.1e}": errors.max() < 1e-3,
    }
    lines = [[name, "pass" if ok else "FAIL"] for name, ok in checks.items()]
    print(f"\n{report.table(['check', 'result'], lines)}")
    print(f"\nRun on {report.machine()}.")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
