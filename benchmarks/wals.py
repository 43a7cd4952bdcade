"""WALS beside `implicit` on Gowalla: fitting, serving one user, and fitting ten times the entries.

python -m benchmarks.wals --data FOLDER
"""

import argparse
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from benchmarks.data import DataError, load_gowalla
from kfac_jax_port import wals

# `implicit` weighs a visit by ALPHA and every other cell by 1. OPTIONS is that objective over ALPHA − 1.
ALPHA, REGULARIZATION = 50, 60
OPTIONS: dict[str, Any] = {
    "unobserved_weight": 1 / (ALPHA - 1),
    "regularization": REGULARIZATION / (ALPHA - 1),
}
Task = Callable[[int, Any], Any]


def timed(function: Callable[[], Any]) -> tuple[float, float, Any]:
    """Wall seconds, CPU seconds of all threads, and the result."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(function())
    return time.perf_counter() - wall, time.process_time() - cpu, result


def objective(factors: wals.Factors, train: scipy.sparse.csr_matrix) -> float:
    """`implicit`'s objective, by NumPy in float64, so that neither library scores itself."""
    rows, cols = np.asarray(factors.rows, np.float64), np.asarray(factors.cols, np.float64)
    total = np.sum((rows.T @ rows) * (cols.T @ cols)) + REGULARIZATION * (np.sum(rows**2) + np.sum(cols**2))
    for row, visited in zip(rows, np.split(train.indices, train.indptr[1:-1]), strict=True):
        predicted = cols[visited] @ row
        total += np.sum(ALPHA * (1 - predicted) ** 2 - predicted**2)
    return float(total)


def implicit_fit(train: scipy.sparse.csr_matrix, rank: int, sweeps: int) -> Callable[[], wals.Factors] | None:
    try:
        import threadpoolctl
        from implicit.cpu.als import AlternatingLeastSquares
    except ImportError:
        print("implicit is not installed, so it is left out. To compare with it: pip install implicit\n")
        return None

    def fit() -> wals.Factors:
        # Its fastest setting: OpenMP on every core, and one BLAS thread in each.
        with threadpoolctl.threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(
                rank, regularization=REGULARIZATION, alpha=ALPHA, iterations=sweeps, random_state=0
            )
            model.fit(train, show_progress=False)
        return wals.Factors(model.user_factors, model.item_factors)

    return fit


def compare(train: Any, test: Any, rank: int, sweeps: int, repeats: int, exact: bool) -> wals.Factors:
    """Prints the table of fits, and returns the factors of `wals.fit`."""
    fit = functools.partial(wals.fit, train, rank, sweeps=sweeps, **OPTIONS)
    fits: dict[str, Callable[[], wals.Factors]] = {"wals.fit": fit}
    if exact:
        fits["wals.fit, exact solver"] = functools.partial(fit, cg_steps=None)
    if rival := implicit_fit(train, rank, sweeps):
        fits["implicit"] = rival
    runs = [{name: timed(fit) for name, fit in fits.items()} for _ in range(1 + repeats)]  # interleaved
    print("| | first call, s | later calls, s | their CPU s | objective | Recall@20 | NDCG@20 | MAP@20 |")
    print("|---|---|---|---|---|---|---|---|")
    for name in fits:
        wall, cpu, factors = min((run[name] for run in runs[1:]), key=lambda run: run[0])
        metrics = wals.evaluate(factors, train, test, k=min(20, train.shape[1]))
        print(
            f"| {name} | {runs[0][name][0]:.2f} | {wall:.2f} | {cpu:.2f} "
            f"| {objective(factors, train):,.0f} |" + "".join(f" {x:.4f} |" for x in metrics.values()),
            flush=True,
        )
    return runs[0]["wals.fit"][2]


def serving_tasks(factors: wals.Factors, train: Any) -> dict[str, tuple[Task, Task]]:
    """Each task for a user and that user's row of `train`: by this library, and by `implicit`."""
    from implicit.cpu.als import AlternatingLeastSquares

    def rival(**options: Any) -> Any:
        model = AlternatingLeastSquares(factors.cols.shape[1], regularization=REGULARIZATION, **options)
        model.user_factors, model.item_factors = np.array(factors.rows), np.array(factors.cols)
        return model

    def fold_in(_: int, history: Any) -> np.ndarray:
        return np.asarray(wals.project_rows(factors, wals.problem(history)))

    def fold_in_and_recommend(_: int, history: Any) -> Any:
        newcomer = wals.problem(history)
        return wals.recommend(factors._replace(rows=wals.project_rows(factors, newcomer)), newcomer, 0, k=k)

    # Without alpha it copies no matrix, and on one thread it wakes no other. The work is otherwise the same.
    model, lean, k = rival(alpha=ALPHA), rival(num_threads=1), min(10, train.shape[1])
    first = train[[0]]
    np.testing.assert_allclose(fold_in(0, first)[0], model.recalculate_user(0, first), atol=1e-4)
    return {
        "fold in": (fold_in, model.recalculate_user),
        "fold in, against `alpha=1, num_threads=1`": (fold_in, lean.recalculate_user),
        "fold in and recommend": (
            fold_in_and_recommend,
            functools.partial(model.recommend, N=k, recalculate_user=True),
        ),
        "recommend": (
            lambda user, _: wals.recommend(factors, train, user, k=k),
            functools.partial(model.recommend, N=k),
        ),
        "similar places": (
            lambda user, _: wals.similar(factors.cols, user % train.shape[1], k=k),
            lambda user, _: model.similar_items(user % train.shape[1], N=k + 1),  # it counts the place itself
        ),
    }


def serve(factors: wals.Factors, train: Any, repeats: int) -> None:
    """Median times of single calls. The two libraries take turns, each with the same 50 users."""
    import threadpoolctl

    users = np.random.default_rng(0).integers(train.shape[0], size=(4 * repeats, 50))
    turns = [[(int(user), train[[user]]) for user in turn] for turn in users]
    lengths = np.diff(train.indptr)[users]
    print(
        f"\n{users.size} histories of {lengths.min()} to {lengths.max()} visits, "
        f"{np.median(lengths):.0f} at the median"
    )
    print("\n| for one user | `wals`, µs | `implicit`, µs | ratio |\n|---|---|---|---|")
    with threadpoolctl.threadpool_limits(1, "blas"):
        for name, pair in serving_tasks(factors, train).items():
            seconds: tuple[list[float], list[float]] = [], []
            for turn in turns:
                for task, own in zip(pair, seconds, strict=True):
                    for user, history in turn:
                        start = time.perf_counter()
                        result = task(user, history)
                        np.asarray(result[0])  # waits for it
                        own.append(time.perf_counter() - start)
            ours, theirs = 1e6 * np.median(seconds, axis=1)
            print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |", flush=True)


def tenfold(train: scipy.sparse.csr_matrix) -> list[scipy.sparse.csr_array]:
    """Ten times the visits: in the same shape, and with ten copies of every user and place."""
    rng, (height, width) = np.random.default_rng(0), train.shape
    copies = scipy.sparse.vstack([train] * 10, "coo")
    shifted = (copies.col + rng.integers(width, size=10)[copies.row // height]) % width
    spread = copies.col + width * rng.integers(10, size=copies.nnz)
    return [
        scipy.sparse.csr_array((copies.data, (copies.row % height, shifted)), (height, width)),
        scipy.sparse.csr_array((copies.data, (copies.row, spread)), (10 * height, 10 * width)),
    ]


def sweep(factors: wals.Factors, problem: wals.Problem) -> wals.Factors:
    return wals.update_cols(wals.update_rows(factors, problem), problem)


def scale(train: scipy.sparse.csr_matrix, rank: int, repeats: int) -> None:
    print("\n| shape | entries | s a sweep | CPU s a sweep | problem and factors, MB | working memory, MB |")
    print("|---|---|---|---|---|---|")
    for matrix in train, *tenfold(train):
        factors, problem = wals.init(jax.random.key(0), matrix.shape, rank), wals.problem(matrix, **OPTIONS)
        compiled = jax.jit(sweep, donate_argnums=0).lower(factors, problem).compile()
        seconds = []
        for _ in range(1 + repeats):
            *elapsed, factors = timed(functools.partial(compiled, factors, problem))
            seconds.append(elapsed)
        (wall, cpu), memory = min(seconds), compiled.memory_analysis()
        assert memory is not None
        print(
            f"| {matrix.shape[0]:,} × {matrix.shape[1]:,} | {matrix.nnz:,} | {wall:.3f} | {cpu:.3f} "
            f"| {memory.argument_size_in_bytes / 1e6:.0f} | {memory.temp_size_in_bytes / 1e6:.1f} |"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds gowalla/train.txt and test.txt")
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--sweeps", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=3, help="calls after the first; the fastest counts")
    parser.add_argument("--exact", action="store_true", help="also time the exact solver")
    args = parser.parse_args(argv)
    for name in "rank", "sweeps", "repeats":
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1; got {getattr(args, name)}")
    try:
        train, test = load_gowalla(args.data)
    except DataError as error:
        sys.exit(str(error))
    print(
        f"Gowalla, {train.shape[0]:,} × {train.shape[1]:,}, rank {args.rank}, {args.sweeps} sweeps; "
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n"
    )
    factors = compare(train, test, args.rank, args.sweeps, args.repeats, args.exact)
    if importlib.util.find_spec("implicit"):
        serve(factors, train, args.repeats)
    scale(train, args.rank, args.repeats)


if __name__ == "__main__":
    main()
