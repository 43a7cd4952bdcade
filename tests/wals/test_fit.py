"""`fit`, its steps and the loss, against dense NumPy."""

import functools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.spatial.distance
from hypothesis import given

from kfac_jax_port import wals
from kfac_jax_port.wals import _fit
from tests.support.wals import (
    CHUNK,
    HEIGHT,
    KEY,
    RANK,
    Case,
    assert_close,
    fit_densely,
    seeded,
    seeds,
    weighted_least_squares,
)


@pytest.mark.parametrize("cg_steps", [None, 12])
@seeded
@given(seeds)
def test_half_sweeps_equal_a_dense_weighted_solve(cg_steps, seed):
    case = Case(seed)
    by_row = wals.update_rows(case.factors, case.problem, cg_steps=cg_steps)
    by_col = wals.update_cols(case.factors, case.problem, cg_steps=cg_steps)
    assert_close(by_row.rows, case.best_rows())
    assert_close(by_col.cols, case.best_cols())
    np.testing.assert_array_equal(by_row.cols, case.cols)
    np.testing.assert_array_equal(by_col.rows, case.rows)
    assert not by_row.rows[2].any(), "a row without entries must be exactly zero"


def test_a_lone_device_reads_rows_by_slices_to_the_same_result(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    case = Case(7, rank=2)  # no other test compiles this rank
    step = functools.partial(wals.update_rows, problem=case.problem, cg_steps=1)
    rows = functools.reduce(lambda factors, _: step(factors), range(200), case.factors).rows
    assert_close(rows, case.best_rows())
    # Only the right warm start is already the solution, so that one step leaves it there.
    assert_close(step(case.factors._replace(rows=rows)).rows, rows)


def test_joined_blocks_give_the_same_solution():
    case = Case(8, rank=32)  # the exact solver takes two blocks as one at this rank
    assert_close(wals.update_rows(case.factors, case.problem, cg_steps=None).rows, case.best_rows())


@pytest.mark.parametrize("cg_steps", [None, 12])
def test_singular_systems_still_fit_the_stored_entries(cg_steps):
    case = Case(1, regularization=0, unobserved_weight=0)
    rows = np.asarray(wals.update_rows(case.factors, case.problem, cg_steps=cg_steps).rows)
    assert 1 in case.stored.sum(1)
    predicted, best = (x @ case.cols.T * case.stored for x in (rows, case.best_rows()))
    np.testing.assert_allclose(predicted, best, atol=5e-3)


@seeded
@given(seeds)
def test_row_weights_of_zero_give_plain_als(seed):
    case = Case(seed, row_weights=0.0, unobserved_weight=1.0, regularization=0)
    expected = np.linalg.lstsq(case.cols, case.values.T)[0].T
    assert_close(wals.update_rows(case.factors, case.problem, cg_steps=None).rows, expected)


@seeded
@given(seeds)
def test_a_minibatch_moves_only_its_own_factors(seed):
    case, ids = Case(seed), np.array([100, 4, -1, 7, 2, 0, 7])
    inside = np.isin(np.arange(HEIGHT), ids)
    rows = np.asarray(wals.update_rows(case.factors, case.problem, ids, cg_steps=12).rows)
    cols = np.asarray(wals.update_cols(case.factors, case.problem, ids, cg_steps=12).cols)
    for new, best, old in (rows, case.best_rows(), case.rows), (cols, case.best_cols(), case.cols):
        assert_close(new[inside], best[inside])
        np.testing.assert_array_equal(new[~inside], old[~inside])


@seeded
@given(seeds)
def test_the_loss_equals_the_dense_formula_and_minibatches_add_up_to_it(seed):
    case = Case(seed)
    errors = case.weights * (case.values - case.rows @ case.cols.T) ** 2
    penalty = case.row_ridge @ (case.rows**2).sum(1) + case.col_ridge @ (case.cols**2).sum(1)
    expected = errors.sum(), penalty, case.weights.sum()
    whole = wals.loss(case.factors, case.problem)
    assert_close([*whole, whole.total], [*expected, errors.sum() + penalty])
    batches = np.append(np.random.default_rng(seed).permutation(HEIGHT), -1).reshape(2, -1)
    for name, axis in ("row_ids", 1), ("col_ids", 0):
        parts = [wals.loss(case.factors, case.problem, **{name: ids}) for ids in batches]
        assert_close(parts[0].error, errors.sum(axis)[batches[0]].sum())
        assert_close(np.sum(parts, axis=0), expected)


@pytest.mark.parametrize("cg_steps", [None, 2])
@seeded
@given(seeds)
def test_no_half_sweep_raises_the_loss(cg_steps, seed):
    case = Case(seed)
    factors, totals = case.factors, [wals.loss(case.factors, case.problem).total]
    for update in [wals.update_rows, wals.update_cols] * 6:
        factors = update(factors, case.problem, cg_steps=cg_steps)
        totals.append(wals.loss(factors, case.problem).total)
    assert (np.diff(totals) <= 1e-6 * np.array(totals[1:])).all()
    assert totals[-1] < totals[1] < totals[0]


def test_a_transposed_input_gives_the_transposed_result():
    case = Case(3)
    swapped = {
        "row_weights": case.options["col_weights"],
        "col_weights": case.options["row_weights"],
        "entry_weights": case.options["entry_weights"].T,
    }
    transposed = wals.problem(case.matrix.T, **case.options | swapped)
    factors, mirror = case.factors, wals.Factors(case.cols, case.rows)
    two = {"cg_steps": 2}
    for _ in range(3):
        factors = wals.update_cols(wals.update_rows(factors, case.problem, **two), case.problem, **two)
        mirror = wals.update_rows(wals.update_cols(mirror, transposed, **two), transposed, **two)
    assert_close(mirror.cols, factors.rows)
    assert_close(mirror.rows, factors.cols)


@pytest.mark.usefixtures("on_cpu")
def test_fit_is_the_steps_in_turn_and_reports_each_sweep():
    case, reports = Case(4), []
    expected = wals.init(jax.random.key(5), case.matrix.shape, RANK)
    options = case.options | {"sweeps": 3, "key": jax.random.key(5)}
    reported = wals.fit(case.matrix, RANK, callback=lambda *report: reports.append(report), **options)
    assert [report[0] for report in reports] == [1, 2, 3]
    for _, factors, loss in reports:
        expected = wals.update_cols(wals.update_rows(expected, case.problem), case.problem)
        assert_close(factors.cols, expected.cols)
        assert_close(loss, wals.loss(expected, case.problem))
    resumed = wals.fit(case.matrix, RANK, **options | {"sweeps": 2, "start": reports[0][1]})
    for factors in wals.fit(case.matrix, RANK, **options), resumed:
        np.testing.assert_array_equal(factors.rows, reported.rows)
    with pytest.raises(FloatingPointError, match="not finite"):
        wals.fit(case.matrix * 1e30, RANK, **options)


@pytest.mark.parametrize(("cg_steps", "rank", "dtype"), [("auto", RANK, np.float32), (None, 32, np.float64)])
@pytest.mark.usefixtures("on_cpu")
def test_threads_give_the_factors_of_one_program(monkeypatch, cg_steps, rank, dtype):
    case = Case(4, rank)
    start = wals.Factors(case.rows.astype(dtype), np.pad(case.cols, ((0, 3), (0, 0))).astype(dtype))
    with jax.enable_x64(dtype == np.float64):
        options = case.options | {"sweeps": 2, "cg_steps": cg_steps, "start": start}
        fit = functools.partial(wals.fit, case.matrix.astype(dtype), rank, **options)
        expected = fit()
        monkeypatch.setattr(_fit, "_THREAD_ENTRIES", 1)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
        monkeypatch.setattr(_fit, "_jitted_band", band := mock.Mock(wraps=_fit._jitted_band))
        actual = fit()
        assert band.call_count >= 12
        jax.eval_shape(lambda: wals.update_rows(actual, case.problem))  # a trace must start no thread
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours, theirs, atol=1000 * np.finfo(dtype).eps)


def test_a_stored_zero_is_an_observed_zero():
    case = Case(5)
    problem = wals.problem(case.matrix, unobserved_weight=0, regularization=1, chunk_size=CHUNK)
    observed, missing = (
        weighted_least_squares(case.values, mask * 1.0, np.ones(HEIGHT), case.cols)
        for mask in (case.stored, case.values != 0)
    )
    assert np.abs(observed - missing).max() > 0.1
    assert_close(wals.update_rows(case.factors, problem, cg_steps=None).rows, observed)


def test_factors_keep_their_dtype_and_float64_is_that_precise():
    case = Case(6, unobserved_weight=0.1)
    half = jax.tree.map(lambda table: table.astype(jnp.bfloat16), case.factors)
    rows = wals.update_rows(half, case.problem, cg_steps=None).rows
    assert rows.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(rows, np.float32), case.best_rows(), atol=0.02)
    with jax.enable_x64():
        double = jax.tree.map(np.float64, case.factors)
        problem = wals.problem(case.matrix.astype(np.float64), **case.options)
        np.testing.assert_allclose(
            wals.update_rows(double, problem, cg_steps=6).rows, case.best_rows(), atol=1e-10
        )


MATRIX = scipy.sparse.random_array(
    (37, 50), density=0.2, dtype=np.float32, random_state=0
).tocsr()  # 4 divides neither


def sweep(factors, problem):
    """With both solvers, and both ways to choose rows."""
    factors = wals.update_rows(factors, problem)
    return wals.update_cols(factors, problem, np.arange(problem.shape[1]), cg_steps=None)


def whole_job(factors, problem):
    factors = sweep(factors, problem)
    return factors, wals.loss(factors, problem), wals.recommend(factors, problem, k=45)


def test_a_table_of_a_larger_matrix_gives_nan_under_jit():
    factors = wals.init(KEY, (37, 52), 3)
    assert np.isnan(jax.jit(wals.loss)(factors, wals.problem(MATRIX)).error)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_sweep_lowers_in_full_float32_without_the_host(platform):
    arguments = wals.init(KEY, MATRIX.shape, 3), wals.problem(MATRIX, chunk_size=8)
    with jax.default_matmul_precision("bfloat16"):  # as on a TPU
        text = jax.export.export(jax.jit(whole_job), platforms=[platform])(*arguments).mlir_module()
    assert "f64" not in text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("cg_steps", [None, 2])
@pytest.mark.usefixtures("on_cpu")
def test_working_memory_is_a_chunks_even_for_very_long_rows(cg_steps):
    matrix = scipy.sparse.random_array((40, 20_000), density=0.5, dtype=np.float32, random_state=0)
    step = jax.jit(lambda *args: wals.update_rows(*args, cg_steps=cg_steps))
    compiled = step.lower(wals.init(KEY, matrix.shape, 16), wals.problem(matrix, chunk_size=512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 320_000  # half of one row's vectors


def test_a_cpu_as_the_default_device_of_a_gpu_machine_gets_the_chunks_of_a_cpu(monkeypatch):
    matrix = scipy.sparse.csr_array(np.ones((100, 100), np.float32))

    def layout(**options):
        return jax.tree.structure(wals.problem(matrix, **options))

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert layout() == layout(chunk_size=2**18) != layout(chunk_size=2**12)
    with jax.default_device("cpu"):
        assert layout() == layout(chunk_size=2**12)


def heavy_tailed(seed, exponent):
    rng = np.random.default_rng(seed)
    stored = rng.random((400, 300)) < 0.05
    return scipy.sparse.csr_array(stored), stored * np.minimum(rng.zipf(exponent, stored.shape), 1e6)


def dense_objective(factors, values, weights, ridge):
    rows, cols = np.float64(factors.rows), np.float64(factors.cols)
    return (weights * (values - rows @ cols.T) ** 2).sum() + ridge * ((rows**2).sum() + (cols**2).sum())


def test_the_default_solver_keeps_up_with_the_exact_one_under_heavy_tailed_weights():
    matrix, gains = heavy_tailed(0, 1.3)
    fit = functools.partial(wals.fit, matrix, 8, entry_weights=scipy.sparse.csr_array(gains))
    default, exact, two_steps = (
        dense_objective(factors, gains > 0, 0.05 + gains, 2)
        for factors in (fit(), fit_densely(gains > 0, 0.05 + gains, 2, 8), fit(cg_steps=2))
    )
    assert default < 1.05 * exact < two_steps


def test_ordinary_data_keeps_a_regularization_of_2_and_takes_two_steps():
    matrix, _ = heavy_tailed(0, 2)
    factors = wals.fit(matrix, 8)
    assert factors.objective["regularization"] == 2
    np.testing.assert_allclose(factors.cols, wals.fit(matrix, 8, cg_steps=2).cols, atol=1e-5)


def test_confidences_below_one_give_implicits_objective():
    bm25_weight = pytest.importorskip("implicit.nearest_neighbours").bm25_weight
    rng = np.random.default_rng(0)
    counts = (rng.random((40, 30)) < np.linspace(0.05, 0.6, 30)) * rng.integers(1, 4, (40, 30))
    confidence = bm25_weight(scipy.sparse.csr_matrix(counts), K1=100, B=0.8).tocsr()
    confidence.data[0] = 0
    ones, gains = confidence.copy(), confidence.copy()
    ones.data[:], gains.data = 1, confidence.data - 1
    assert 0.1 < (gains.data < 0).mean() < 0.9
    options = {"unobserved_weight": 1, "regularization": 0.3, "entry_weights": gains}
    factors, weights = wals.fit(ones, 4, **options), 1 + gains.toarray()
    exact = fit_densely(ones.toarray(), weights, 0.3, 4)
    total = dense_objective(factors, ones.toarray(), weights, 0.3)
    assert total < 1.01 * dense_objective(exact, ones.toarray(), weights, 0.3)
    problem = wals.problem(ones, entry_weights=gains)
    assert wals.loss(factors, problem).total == pytest.approx(total, rel=1e-5)
    expected = weighted_least_squares(ones.toarray(), weights, np.full(40, 0.3), np.float64(factors.cols))
    for project in wals.project_rows, jax.jit(wals.project_rows):
        assert_close(project(factors, problem), expected)

    too_low = wals.problem(ones, entry_weights=2 * gains)
    for step in wals.project_rows, wals.update_cols, wals.loss:
        with pytest.raises(ValueError, match="total weight -1: unobserved_weight 1"):
            step(factors, too_low)
    assert np.isnan(jax.jit(wals.project_rows)(factors, too_low)).all()
