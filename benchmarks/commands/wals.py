"""Times WALS beside the library `implicit` on Gowalla: fitting, serving users, and ten times the entries.

The data is a matrix of users × places, with a one for each visit. Without `implicit`, WALS is timed alone.
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
import scipy.sparse
from scipy.sparse import csr_matrix

from benchmarks import arguments, reports
from benchmarks.data import load_gowalla
from kfac_jax_port import wals

# `implicit` weighs a visit by α and every other cell by 1. `_OBJECTIVE` is that objective over α − 1.
_ALPHA, _REGULARIZATION = 50, 60
_OBJECTIVE: dict[str, Any] = {
    "unobserved_weight": 1 / (_ALPHA - 1),
    "regularization": _REGULARIZATION / (_ALPHA - 1),
}
_BATCH, _FEW_PLACES = 100, 1000
Request = Callable[
    [Any, csr_matrix], Any
]  # serves one id or a vector of them, given their rows of the matrix
Result = TypeVar("Result")


class _Timed(NamedTuple, Generic[Result]):
    """One finished call."""

    seconds: float  # by the clock
    cpu_seconds: float  # of all threads
    result: Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive = arguments.at_least(1)
    arguments.add_data(parser)
    parser.add_argument("--rank", type=positive, default=64)
    parser.add_argument("--sweeps", type=positive, default=15)
    parser.add_argument(
        "--repeats", type=positive, default=3, help="calls after the first; the fastest counts"
    )
    parser.add_argument("--exact", action="store_true", help="also time the exact solver")


def _timed(function: Callable[[], Result]) -> _Timed[Result]:
    """Calls `function`, and waits for its result."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(function())
    return _Timed(time.perf_counter() - start, time.process_time() - cpu_start, result)


def _objective(factors: wals.Factors, train: csr_matrix) -> float:
    """Returns `implicit`'s objective, by NumPy in float64, so that neither library scores itself."""
    rows, cols = np.asarray(factors.rows, np.float64), np.asarray(factors.cols, np.float64)
    total = np.sum((rows.T @ rows) * (cols.T @ cols)) + _REGULARIZATION * (np.sum(rows**2) + np.sum(cols**2))
    for row, visited in zip(rows, np.split(train.indices, train.indptr[1:-1]), strict=True):
        predicted = cols[visited] @ row
        total += np.sum(_ALPHA * (1 - predicted) ** 2 - predicted**2)
    return float(total)


def _implicit_fit(train: csr_matrix, rank: int, sweeps: int) -> wals.Factors:
    """Fits with `implicit` at its fastest setting: OpenMP on every core, and one BLAS thread in each."""
    import threadpoolctl
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpoolctl.threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            rank, regularization=_REGULARIZATION, alpha=_ALPHA, iterations=sweeps, random_state=0
        )
        model.fit(train, show_progress=False)
    return wals.Factors(model.user_factors, model.item_factors)


def _fit_table(
    fits: dict[str, Callable[[], wals.Factors]], train: csr_matrix, test: csr_matrix, repeats: int
) -> tuple[str, wals.Factors]:
    """Runs the `fits` by turns. Returns a table of their times and quality, and the factors of "wals.fit"."""
    first, *later = ({name: _timed(fit) for name, fit in fits.items()} for _ in range(1 + repeats))
    rows = []
    for name in fits:
        fastest = min((calls[name] for calls in later), key=lambda call: call.seconds)
        seconds = first[name].seconds, fastest.seconds, fastest.cpu_seconds
        metrics = wals.evaluate(fastest.result, train, test, k=min(20, train.shape[1]))
        quality = f"{_objective(fastest.result, train):,.0f}", *(f"{x:.4f}" for x in metrics.values())
        rows.append([name, *(f"{x:.2f}" for x in seconds), *quality])
    header = [
        "",
        "first call, s",
        "later calls, s",
        "their CPU s",
        "objective",
        "Recall@20",
        "NDCG@20",
        "MAP@20",
    ]
    return reports.table(header, rows), first["wals.fit"].result


def _requests(factors: wals.Factors, train: csr_matrix) -> dict[str, tuple[Request, Request]]:
    """Returns each kind of request, as WALS serves it and as `implicit` does, from the same factors."""
    from implicit.cpu.als import AlternatingLeastSquares

    k = min(10, train.shape[1])

    def implicit_model(**options: int) -> AlternatingLeastSquares:
        model = AlternatingLeastSquares(factors.cols.shape[1], regularization=_REGULARIZATION, **options)
        model.user_factors, model.item_factors = np.array(factors.rows), np.array(factors.cols)
        return model

    def fold_in(_: int, history: csr_matrix) -> np.ndarray:
        return np.asarray(wals.project_rows(factors, wals.problem(history)))

    def fold_in_and_recommend(_: int, history: csr_matrix) -> object:
        newcomer = wals.problem(history)
        return wals.recommend(factors._replace(rows=wals.project_rows(factors, newcomer)), newcomer, 0, k=k)

    model = implicit_model(alpha=_ALPHA)
    # Without alpha it copies no matrix, and on one thread it wakes no other. The work is otherwise the same.
    lean_model = implicit_model(num_threads=1)
    np.testing.assert_allclose(fold_in(0, train[[0]])[0], model.recalculate_user(0, train[[0]]), atol=1e-4)
    return {
        "fold in": (fold_in, model.recalculate_user),
        "fold in, against `alpha=1, num_threads=1`": (fold_in, lean_model.recalculate_user),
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


def _request_seconds(request: Request, user: Any, history: csr_matrix) -> float:
    start = time.perf_counter()
    np.asarray(request(user, history)[0])  # waits for the result
    return time.perf_counter() - start


def _median_cells(requests: tuple[Request, Request], train: csr_matrix, users: np.ndarray) -> list[str]:
    """Returns both libraries' median times and their ratio. They take turns, on each row of `users`."""
    seconds: tuple[list[float], list[float]] = [], []
    for turn in users:
        histories = [(user, train[user]) for user in turn]
        for request, times in zip(requests, seconds, strict=True):
            times += [_request_seconds(request, user, history) for user, history in histories]
    wals_us, implicit_us = 1e6 * np.median(seconds, axis=1)
    return [f"{wals_us:,.0f}", f"{implicit_us:,.0f}", f"{wals_us / implicit_us:.1f}"]


def _serving_table(factors: wals.Factors, train: csr_matrix, repeats: int) -> str:
    """Returns a table of the median times of requests: for one user, for a batch, and among few places."""
    import threadpoolctl

    rng = np.random.default_rng(0)
    users = rng.integers(train.shape[0], size=(4 * repeats, 50))
    batches = rng.integers(train.shape[0], size=(repeats, 10, _BATCH))
    few = train[:, :_FEW_PLACES]
    with threadpoolctl.threadpool_limits(1, "blas"):  # else `implicit` warns
        usual = _requests(factors, train)
        among_few = _requests(factors._replace(cols=factors.cols[:_FEW_PLACES]), few)
    cases = {name: (requests, train, users) for name, requests in usual.items()}
    for name in "recommend", "similar places":
        cases[f"{name}, {_BATCH} at once"] = usual[name], train, batches
        cases[f"{name}, among {few.shape[1]:,} places"] = among_few[name], few, users
    rows = [[name] for name in cases]
    for threads in 1, None:  # `implicit` advises one, but ranks faster with all
        with threadpoolctl.threadpool_limits(threads, "blas"):
            for row, case in zip(rows, cases.values(), strict=True):
                # When `implicit` folds in, its OpenMP threads and those of BLAS get in each other's way.
                row += _median_cells(*case) if threads or not row[0].startswith("fold in") else [""] * 3
    lengths = np.diff(train.indptr)[users]
    header = ["`wals`, µs", "`implicit`, µs", "ratio"]
    return (
        f"{users.size} histories of {lengths.min()} to {lengths.max()} visits, "
        f"{np.median(lengths):.0f} at the median; with one BLAS thread, and then with all\n\n"
    ) + reports.table(["request", *header, *header], rows)


def _tenfold(train: csr_matrix) -> list[scipy.sparse.csr_array]:
    """Returns ten times the visits, twice: in the same shape, and with ten copies of each user and place."""
    rng = np.random.default_rng(0)
    height, width = train.shape
    copies = scipy.sparse.vstack([train] * 10, "coo")
    shifted = (copies.col + rng.integers(width, size=10)[copies.row // height]) % width
    spread = copies.col + width * rng.integers(10, size=copies.nnz)
    return [
        scipy.sparse.csr_array((copies.data, (copies.row % height, shifted)), (height, width)),
        scipy.sparse.csr_array((copies.data, (copies.row, spread)), (10 * height, 10 * width)),
    ]


def _sweep(factors: wals.Factors, problem: wals.Problem) -> wals.Factors:
    return wals.update_cols(wals.update_rows(factors, problem), problem)


def _growth_table(train: csr_matrix, rank: int, repeats: int) -> str:
    """Returns a table of one sweep's time and memory, on `train` and on ten times its entries."""
    rows = []
    for matrix in train, *_tenfold(train):
        factors = wals.init(jax.random.key(0), matrix.shape, rank)
        problem = wals.problem(matrix, **_OBJECTIVE)
        sweep = jax.jit(_sweep, donate_argnums=0).lower(factors, problem).compile()
        timings = []
        for _ in range(1 + repeats):
            seconds, cpu_seconds, factors = _timed(functools.partial(sweep, factors, problem))
            timings.append((seconds, cpu_seconds))
        memory = sweep.memory_analysis()
        assert memory is not None
        sizes = f"{matrix.shape[0]:,} × {matrix.shape[1]:,}", f"{matrix.nnz:,}"
        megabytes = f"{memory.argument_size_in_bytes / 1e6:.0f}", f"{memory.temp_size_in_bytes / 1e6:.1f}"
        rows.append([*sizes, *(f"{x:.3f}" for x in min(timings)), *megabytes])
    header = [
        "shape",
        "entries",
        "s a sweep",
        "CPU s a sweep",
        "problem and factors, MB",
        "working memory, MB",
    ]
    return reports.table(header, rows)


def run(options: argparse.Namespace) -> None:
    """Prints the tables of fitting, serving and growth, each as it comes."""
    train, test = load_gowalla(options.data)
    reports.log(
        f"Gowalla, {train.shape[0]:,} × {train.shape[1]:,}, rank {options.rank}, {options.sweeps} sweeps; "
        f"on {reports.machine()}\n"
    )
    fit = functools.partial(wals.fit, train, options.rank, sweeps=options.sweeps, **_OBJECTIVE)
    fits: dict[str, Callable[[], wals.Factors]] = {"wals.fit": fit}
    if options.exact:
        fits["wals.fit, exact solver"] = functools.partial(fit, cg_steps=None)
    if importlib.util.find_spec("implicit"):
        importlib.import_module("implicit")  # here, so that its first fit's time leaves the import out
        fits["implicit"] = functools.partial(_implicit_fit, train, options.rank, options.sweeps)
    else:
        print("implicit is not installed, so it is left out. To compare with it: pip install implicit\n")
    table, factors = _fit_table(fits, train, test, options.repeats)
    reports.log(f"{table}\n")
    if "implicit" in fits:
        reports.log(f"{_serving_table(factors, train, options.repeats)}\n")
    print(_growth_table(train, options.rank, options.repeats))
