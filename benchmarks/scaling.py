"""How much longer ten times the data takes, for WALS and for a table model's step, beside controls."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import scipy.sparse

import kfac_jax_port as kj
from benchmarks import models
from benchmarks.suite import report
from benchmarks.timing import Training, Turn, by_turns
from benchmarks.wals import OPTIONS, sweep, tenfold
from kfac_jax_port import wals

RANK, SWEEPS, CHUNK = 64, 2, 4096
TABLES, STEPS = [(100_000, 32)], 96  # the steps of a turn hold whole periods of refreshes
FEW = 8  # steps in a control's turn, as they all take equally long


def turn(function: Callable[..., Any], *args: Any) -> Turn:
    def run() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return time.perf_counter() - start

    return run


def visits(entries: int) -> scipy.sparse.csr_matrix:
    """About this many ones, with 25 to a row and 20 to a column on average, and log-normal popularity."""
    rng, shape = np.random.default_rng(0), (entries // 25, entries // 20)
    shares = (rng.lognormal(size=size) for size in shape)
    rows, cols = (np.int32(rng.choice(len(share), entries, p=share / share.sum())) for share in shares)
    return scipy.sparse.csr_matrix((np.ones(entries, np.float32), (rows, cols)), shape).sign()


@jax.jit
def gather(table: jax.Array, chunks: jax.Array) -> jax.Array:
    """Reads each entry's column factor, as half a sweep must, and solves nothing."""
    return jax.lax.map(lambda ids: (table[ids] @ table[0]).sum(), chunks)


def wals_stages(matrix: Any) -> dict[str, Turn]:
    problem, coo = wals.problem(matrix, **OPTIONS), matrix.tocoo()
    factors = wals.init(jax.random.key(0), matrix.shape, RANK)
    chunks = jax.device_put(np.resize(matrix.indices, (-(-matrix.nnz // CHUNK), CHUNK)))
    return {
        "`wals.problem`": turn(functools.partial(wals.problem, matrix, **OPTIONS)),
        "a sweep": turn(jax.jit(sweep), factors, problem),
        f"`wals.fit`, {SWEEPS} sweeps": turn(
            functools.partial(wals.fit, matrix, RANK, sweeps=SWEEPS, **OPTIONS)
        ),
        "control: SciPy sorts by column": turn(coo.tocsc),
        "control: a bare gather": turn(gather, factors.cols, chunks),
    }


def wals_table(entries: int, rounds: int) -> str:
    small = visits(entries)
    same_shape, larger = tenfold(small)
    # As large as `larger`, but each copy reads only its own factors, which fit the cache as `small`'s do.
    apart = scipy.sparse.block_diag([small] * 10, "csr")
    matrices = {"": small, "same shape": same_shape, "10× the sides": larger, "10 separate copies": apart}
    stages = [wals_stages(matrix) for matrix in matrices.values()]
    lines = [
        ["entries", f"{small.nnz:,}", *(f"{x.nnz / small.nnz:.1f}×" for x in (same_shape, larger, apart))]
    ]
    for name in stages[0]:
        first, *others = by_turns(dict(enumerate(own[name] for own in stages)), rounds).values()
        lines.append([name, f"{1e3 * first:.1f} ms", *(f"{seconds / first:.1f}×" for seconds in others)])
    return report.table(
        [f"WALS, rank {RANK}", "{:,} × {:,}".format(*small.shape), *list(matrices)[1:]], lines
    )


def steps(size: int) -> dict[str, Turn]:
    loss_fn, init, batch = models.clicks(TABLES, size)
    rng = np.random.default_rng(0)  # each field is shuffled by itself, which leaves nothing to memorize
    batches = jax.device_put([jax.tree.map(rng.permutation, batch) for _ in range(STEPS)])
    init, gradient = jax.jit(init), jax.jit(kj.sparse_value_and_grad(loss_fn))
    params = init()
    gradients = turn(lambda: [gradient(params, own)[0] for own in batches[:FEW]])
    return {
        "K-FAC, row-sparse": Training(kj.kfac(0.003, loss_fn, batch), loss_fn, init(), batches, sparse=True),
        "control: Adam, dense": Training(optax.adam(1e-3), loss_fn, init(), batches[:FEW], sparse=False),
        "control: the row-sparse gradient": lambda: gradients() / FEW,
    }


def step_table(size: int, rounds: int) -> str:
    small, large, lines = steps(size), steps(10 * size), []
    for name in small:
        first, second = by_turns({1: small[name], 10: large[name]}, rounds).values()
        lines.append([name, f"{1e3 * first:.2f} ms", f"{1e3 * second:.2f} ms", f"{second / first:.1f}×"])
    return report.table(["a step", f"batch {size:,}", f"batch {10 * size:,}", "ratio"], lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--entries", type=int, default=150_000, help="of the smaller matrix")
    parser.add_argument("--batch", type=int, default=512, help="the smaller batch's size")
    parser.add_argument("--rounds", type=int, default=3, help="after one that compiles; the median counts")
    args = parser.parse_args()
    for name, least in ("entries", 1000), ("batch", 1), ("rounds", 1):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}; got {getattr(args, name)}")
    print(wals_table(args.entries, args.rounds), end="\n\n", flush=True)
    print(f"{step_table(args.batch, args.rounds)}\n\nRun on {report.machine()}.")


if __name__ == "__main__":
    main()
