"""Filters, neighbours and metrics, against dense NumPy and against `implicit`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.spatial.distance
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

from kfac_jax_port import wals
from tests.support.wals import (
    HEIGHT,
    Case,
    assert_close,
    by_rows,
    seeded,
    seeds,
)

USERS, ITEMS, K = 30, 21, 6
item_lists = st.none() | st.lists(st.integers(-1, ITEMS - 1), max_size=30)


def model(seed):
    """Small whole numbers, so that scores are exact and often tie. User 0 saw nothing, and user 1 all."""
    rng = np.random.default_rng(seed)
    rows, cols = (rng.integers(-3, 4, (n, 3)).astype(np.float32) for n in (USERS, ITEMS))
    rows[~rows.any(1), 0] = 1
    seen = rng.random((USERS, ITEMS)) < 0.3
    seen[0], seen[1] = False, True
    return wals.Factors(rows, cols), seen


def best_of(scores, k=K):
    ids = np.argsort(-scores, kind="stable")[..., :k]
    scores = np.take_along_axis(scores, ids, -1)
    return np.where(scores > -np.inf, ids, -1), scores


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_array_equal(a, b)


@seeded
@given(seeds)
def test_recommendations_are_the_best_unseen_columns(seed):
    case, ids = Case(seed), np.array([4, *range(HEIGHT), -1])
    scores = np.where(case.stored, -np.inf, case.rows @ case.cols.T)[ids]
    scores[-1] = -np.inf
    best_scores = -np.sort(-scores)[:, :4]
    actual, actual_scores = wals.recommend(case.factors, case.problem, ids, k=4)
    np.testing.assert_array_equal(actual, np.where(best_scores > -np.inf, np.argsort(-scores)[:, :4], -1))
    assert_close(actual_scores, best_scores)


@given(seeds, item_lists, item_lists)
def test_filters_as_ids_as_masks_and_traced_leave_the_best_unseen_candidates(seed, allowed, banned):
    factors, seen = model(seed)
    lists = {name: ids for name, ids in {"allowed": allowed, "banned": banned}.items() if ids is not None}
    masks = {name: np.isin(np.arange(ITEMS), ids) for name, ids in lists.items()}
    hidden = seen | ~masks.get("allowed", np.True_) | masks.get("banned", False)
    expected = best_of(np.where(hidden, -np.inf, factors.rows @ factors.cols.T))
    matrix = scipy.sparse.csr_array(seen)
    for filters in lists, masks, {name: set(ids) for name, ids in lists.items()}:
        assert_same(wals.recommend(factors, matrix, k=K, **filters), expected)
    # Traced ids that are out of range name no column.
    padded = {name: np.array([-2, ITEMS, *ids] + [-1] * (30 - len(ids))) for name, ids in lists.items()}
    assert_same(jitted_recommend(factors, wals.problem(matrix), k=K, **padded), expected)


jitted_recommend = jax.jit(wals.recommend, static_argnames="k")


def test_allowing_nothing_recommends_nothing_and_banning_nothing_changes_nothing():
    factors, seen = model(0)
    seen = scipy.sparse.csr_array(seen)
    ids, scores = wals.recommend(factors, seen, k=K, allowed=[])
    assert (ids == -1).all() and (scores == -np.inf).all()
    assert_same(wals.recommend(factors, seen, k=K, banned=[]), wals.recommend(factors, seen, k=K))


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, "problem"])
def test_one_id_gives_that_row_of_the_result(form):
    factors, seen = model(1)
    expected = best_of(np.where(seen | (np.arange(ITEMS) == 4), -np.inf, factors.rows @ factors.cols.T))
    seen = wals.problem(scipy.sparse.csr_array(seen)) if form == "problem" else form(seen)
    for user in 0, 1, np.int64(7), np.uint8(9), jnp.asarray(USERS - 1):
        assert_same(wals.recommend(factors, seen, user, k=K, banned=4), [x[user] for x in expected])


@pytest.mark.parametrize("spoiled", [None, np.inf, np.nan])
def test_a_wide_table_with_ties_ranks_alike_for_one_id_for_many_and_under_jit(spoiled):
    rng = np.random.default_rng(0)
    rows, cols = (rng.integers(-2, 3, (n, 4)).astype(np.float32) for n in (8, 4501))
    rows[:, 0], cols[-1, 0] = 1, 9  # the last column, which fills no group, is often the best
    seen = rng.random((8, 4501)) < np.array([0, 0.01, 0.1, 0.5, 0.99, 0.9995, 1, 0.1])[:, None]
    rows[7], cols[70, 0] = 0, spoiled or 0
    with np.errstate(invalid="ignore"):
        scores = np.where(seen | ~rows.any(1, keepdims=True), -np.inf, rows @ cols.T)
    best, top = best_of(np.where(np.isnan(scores), np.inf, scores))
    if spoiled is np.nan:  # it comes first, and names no column
        best, top = np.where(top == np.inf, -1, best), np.where(top == np.inf, np.nan, top)
    factors, matrix = jax.device_put(wals.Factors(rows, cols)), scipy.sparse.csr_array(seen)
    ids = np.append(np.arange(500) % 4 * 2, range(8))  # two batches, with repeats
    with jax.transfer_guard("disallow"):
        many = wals.recommend(factors, matrix, ids, k=K)
        singles = [wals.recommend(factors, matrix, user, k=K) for user in range(8)]
    assert_same(many, (best[ids], top[ids]))
    assert_same(map(np.stack, zip(*singles, strict=True)), (best, top))
    assert_same(jitted_recommend(factors, wals.problem(matrix), k=K), (best, top))


@pytest.mark.parametrize("ids", [2, [1, 2]])
def test_a_fault_in_a_requested_row_is_refused(ids):
    factors, _ = model(0)
    seen = scipy.sparse.csr_array(([1.0, 1.0], ([0, 2], [3, 4])), (USERS, ITEMS))
    with pytest.raises(ValueError, match=r"seen holds nan at \(2, 4\)"):
        wals.recommend(factors, seen * np.where(np.arange(ITEMS) == 4, np.nan, 1), ids)
    for seen.indices[1] in ITEMS, -1:
        with pytest.raises(ValueError, match="index"):
            wals.recommend(factors, seen, ids)


def test_neighbours_never_use_the_norms_of_another_table():
    def assert_exact(ranking, table):
        cosines = 1 - scipy.spatial.distance.cdist(table[:1], table[1:], "cosine")[0]
        np.testing.assert_allclose(ranking[1], best_of(cosines)[1], atol=1e-6)

    rng = np.random.default_rng(0)
    mutable = np.ones((ITEMS, 3), np.float32)
    for _ in range(10):
        mutable[:] = rng.normal(size=mutable.shape)
        for make in np.asarray, jnp.array:  # each JAX array is freed, and the next one may get its address
            assert_exact(wals.similar(make(mutable), 0, k=K), mutable)
    table = jnp.array(mutable)
    assert_exact(jax.jit(lambda row: wals.similar(table, row, k=K))(0), mutable)
    assert_exact(wals.similar(table, 0, k=K), mutable)
    shifted = jax.jit(lambda x: x + 1, donate_argnums=0)(table)
    assert table.is_deleted()
    assert_exact(wals.similar(shifted, 0, k=K), mutable + 1)


def test_traced_ids_map_with_vmap_and_unknown_ones_get_no_result():
    factors, seen = model(2)
    problem, ids = wals.problem(scipy.sparse.csr_array(seen)), np.array([3, -1, -2, USERS, 5])
    for rank in (
        lambda ids: wals.recommend(factors, problem, ids, k=K),
        lambda ids: wals.recommend(factors, scipy.sparse.csr_array(seen), ids, k=K),
        lambda ids: wals.similar(factors.rows, ids, k=K),
    ):
        expected = rank([3, -1, -1, -1, 5])
        assert (expected[0][1] == -1).all() and (expected[0][0] >= 0).all()
        actual, scores = jax.jit(jax.vmap(rank))(ids)
        np.testing.assert_array_equal(actual, expected[0])
        np.testing.assert_allclose(scores, expected[1], rtol=1e-6)  # a batch sums in another order


@given(seeds)
def test_neighbours_are_the_other_rows_of_highest_cosine_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    table = (rng.normal(size=(600, 4)) * 10.0 ** rng.integers(-28, 28, (600, 1))).astype(np.float32)
    table[[3, 599]] = 0
    ids = np.append(rng.permutation(600), [7, -1])  # more than one batch of 512
    cosines = np.nan_to_num(1 - scipy.spatial.distance.cdist(table, table, "cosine"), nan=-np.inf)
    np.fill_diagonal(cosines, -np.inf)
    cosines = np.where(ids[:, None] >= 0, cosines[ids], -np.inf)
    actual, scores = map(np.asarray, wals.similar(table, ids, k=K))
    np.testing.assert_allclose(scores, best_of(cosines)[1], atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(cosines, actual, 1), scores, atol=1e-6)
    np.testing.assert_array_equal(actual == -1, scores == -np.inf)
    np.testing.assert_allclose(wals.similar(table, ids[0], k=K)[1], scores[0], atol=1e-6)


@given(seeds, item_lists, item_lists)
def test_neighbours_of_ids_and_of_vectors_obey_the_filters(seed, allowed, banned):
    rng = np.random.default_rng(seed)
    table, queries = (rng.normal(size=(n, 3)).astype(np.float32) for n in (ITEMS, 4))
    queries[3], ids = 0, np.array([2, 5])
    left = ~np.isin(np.arange(ITEMS), banned or []) & (allowed is None or np.isin(np.arange(ITEMS), allowed))
    cosines = 1 - scipy.spatial.distance.cdist(np.vstack([queries, table[ids]]), table, "cosine")
    cosines[[4, 5], ids] = -np.inf
    best, scores = best_of(np.where(left & ~np.isnan(cosines), cosines, -np.inf))
    filters = {"allowed": allowed, "banned": banned, "k": K}
    for actual, part in [
        (wals.similar(table, query=queries, **filters), np.s_[:4]),
        (wals.similar(table, query=queries[1].tolist(), **filters), 1),
        (jitted_similar(table, query=queries, allowed=left, k=K), np.s_[:4]),
        (wals.similar(table, ids, **filters), np.s_[4:]),
        (wals.similar(table, ids[1], **filters), 5),
    ]:
        np.testing.assert_array_equal(actual[0], best[part])
        np.testing.assert_allclose(actual[1], scores[part], atol=1e-6)
    assert np.isnan(wals.similar(table, query=[1, np.nan, 0], k=K)[1]).all()


jitted_similar = jax.jit(wals.similar, static_argnames="k")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_twin_is_a_neighbour_but_neither_the_row_itself_nor_a_zero(dtype):
    table = jnp.array([[1, 0], [2, 0], [0, 0], [1, 0], [-3, 0], [0, 1]], dtype)
    ids, scores = wals.similar(table, np.int64(3), k=6)
    assert ids.tolist() == [0, 1, 5, 4, -1, -1]
    assert scores.tolist() == [1, 1, 0, -1, -np.inf, -np.inf]
    assert wals.similar(table, 2, k=6)[0].tolist() == [-1] * 6
    assert wals.similar(table, [], k=6)[0].shape == (0, 6)
    for bad in np.nan, np.inf:
        ids, scores = wals.similar(table.at[5, 0].set(bad), 3, k=6)
        assert (ids == -1).all() and np.isnan(scores).all()


@pytest.mark.usefixtures("on_cpu")
def test_neighbours_of_many_rows_need_the_memory_of_a_few():
    arguments = jax.ShapeDtypeStruct((20_000, 4), "float32"), jax.ShapeDtypeStruct((20_000,), "int32")
    memory = jax.jit(wals.similar).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 40e6  # all cosines would take 1,600 MB


def test_the_metrics_of_a_case_worked_by_hand():
    factors = wals.Factors(np.ones((4, 1)), np.arange(6.0, 0, -1)[:, None])  # all prefer the lower id
    seen = [[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 0, 1]]
    held_out = [[0, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0]]
    seen, held_out = scipy.sparse.csr_array(seen), scipy.sparse.csr_array(held_out)
    # User 0 gets 1, 2, 3: two hits of four. User 1 does not count. User 2's entry is seen, and so missed.
    # User 3 gets 4, -1, -1: one hit of two, where the -1 must not be taken for user 2's last column.
    second = 1 / np.log2(3)
    assert wals.evaluate(factors, seen, held_out, k=3) == pytest.approx(
        {
            "recall": (2 / 4 + 0 + 1 / 2) / 3,
            "ndcg": ((1 + 1 / 2) / (1 + second + 1 / 2) + 0 + 1 / (1 + second)) / 3,
            "map": ((1 + 2 / 3) / 3 + 0 + 1 / 2) / 3,
        }
    )
    filtered = wals.evaluate(factors, wals.problem(seen), held_out, k=3, allowed=[1, 3, 4, 5], banned=[4])
    assert filtered["recall"] == pytest.approx((3 / 4 + 0 + 0) / 3)


@pytest.fixture(scope="module")
def beside_implicit():
    """Both libraries' models with the same factors, and a split that holds out 0 to 14 entries of a user."""
    rng = np.random.default_rng(0)
    factors = wals.Factors(*(rng.normal(size=(n, 5)).astype(np.float32) for n in (120, 50)))
    liking = np.argsort(np.argsort(-factors.rows @ factors.cols.T + 2 * rng.normal(size=(120, 50))))
    train = rng.random(liking.shape) < 0.2
    test = ~train & (liking < np.arange(120)[:, None] % 15)
    als = pytest.importorskip("implicit.cpu.als")
    with pytest.importorskip("threadpoolctl").threadpool_limits(1, "blas"):
        rival = als.AlternatingLeastSquares(5, regularization=3, alpha=10, num_threads=1)
    rival.user_factors, rival.item_factors = factors[:2]
    return factors, rival, *(scipy.sparse.csr_matrix(x, dtype=np.float32) for x in (train, test))


@pytest.mark.parametrize("k", [1, 5, 20])
def test_the_metrics_are_those_of_implicit(beside_implicit, k):
    factors, rival, train, test = beside_implicit
    ranking_metrics_at_k = pytest.importorskip("implicit.evaluation").ranking_metrics_at_k
    ours = wals.evaluate(factors, train, test, k=k)
    theirs = ranking_metrics_at_k(rival, train, test, k, show_progress=False)
    assert 0.05 < ours["map"] < 0.95
    assert (ours["ndcg"], ours["map"]) == pytest.approx((theirs["ndcg"], theirs["map"]), rel=1e-12)
    # Its "precision" is Σ hits / Σ min(n, k). Among users of one n, that gives their hits.
    sizes, recalls = np.diff(test.indptr), []
    for n in np.unique(sizes[sizes > 0]):
        part = scipy.sparse.csr_matrix(test.toarray() * (sizes == n)[:, None])
        precision = ranking_metrics_at_k(rival, train, part, k, show_progress=False)["precision"]
        recalls += [precision * min(n, k) / n] * (sizes == n).sum()
    assert ours["recall"] == pytest.approx(np.mean(recalls), rel=1e-12)


def test_filters_neighbours_and_new_users_are_those_of_implicit(beside_implicit):
    factors, rival, train, _ = beside_implicit
    history, some = train[[9]], list(range(0, 50, 2))
    newcomer = wals.problem(history, unobserved_weight=1, row_weights=9, regularization=3)
    folded_in = factors._replace(rows=wals.project_rows(factors, newcomer))
    for ours, theirs in [  # with `items`, implicit overwrites the history that it is given
        (wals.recommend(factors, train, 9, allowed=some), rival.recommend(9, history.copy(), items=some)),
        (wals.recommend(factors, train, 9, banned=some), rival.recommend(9, history, filter_items=some)),
        (wals.recommend(folded_in, newcomer, 0), rival.recommend(0, history, recalculate_user=True)),
        (wals.similar(factors.cols, 9), [x[1:] for x in rival.similar_items(9, N=11)]),
    ]:
        np.testing.assert_array_equal(ours[0], theirs[0])
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)


def test_a_user_without_entries_is_recommended_nothing_and_one_with_only_zeros_stays_at_zero():
    clicks = scipy.sparse.csr_array(([1.0, 1, 1, 0], [0, 1, 1, 2], [0, 2, 3, 3, 4, 4]), (5, 5))
    factors = wals.fit(clicks, 3, start=wals.Factors(np.zeros((5, 3)), np.zeros((5, 3))))
    assert not factors.rows[2:].any()
    assert wals.recommend(factors, clicks, k=1)[0][1:, 0].tolist() == [0, -1, -1, -1]
    assert wals.recommend(factors, clicks, 2, k=2)[1].tolist() == [-np.inf] * 2


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_factors_grow_and_rank_as_on_one_device(axis_type):
    sharding, key, shape = by_rows(axis_type), jax.random.key(0), (USERS, ITEMS)  # 4 divides neither
    whole, sharded = wals.init(key, shape, 3), wals.init(key, shape, 3, sharding=sharding)
    seen = scipy.sparse.csr_array(model(0)[1])
    for rank in (
        lambda factors: wals.similar(factors.cols, [0, 20], k=ITEMS),
        lambda factors: wals.recommend(factors, seen, 5, k=ITEMS, banned=[2]),
    ):
        for actual, expected in zip(rank(sharded), rank(whole), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)
    text = jax.jit(wals.similar).lower(sharded.cols, 0).compile().as_text()
    assert "f32[6,3]" in text and not re.search(r"f32\[24,3\]", text), "a device holds the whole table"
    for new_key in None, jax.random.key(1):
        grown = wals.grow(sharded, (37, ITEMS + 1), key=new_key)  # the padding has room for the column
        assert grown.rows.sharding.is_equivalent_to(sharding, 2) and grown.cols.shape == (24, 3)
        expected = np.pad(wals.grow(whole, (37, ITEMS), key=new_key).rows, ((0, 3), (0, 0)))
        expected[USERS:32] = 0
        np.testing.assert_array_equal(grown.rows, expected)
