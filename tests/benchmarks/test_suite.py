"""The suite's harness, on tiny synthetic tasks."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import kfac_jax_port as kj
from benchmarks.commands import untuned
from benchmarks.errors import InputError, SettingsError
from benchmarks.suite import (
    forms,
    metrics,
    optimizers,
    race,
    report,
    search,
    store,
    summary,
    tuning,
)
from benchmarks.suite.measure import SEEDS, Measurement, Result, measure
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.race import Cost
from benchmarks.suite.runner import Point, Runner
from benchmarks.suite.task import Task, calibration, metric_on, split

quick = settings(derandomize=True, max_examples=40, deadline=None)


def test_auc_counts_ordered_pairs_and_half_of_the_ties():
    # Positives 2 and 3 against negatives 1, 2 and 4 win 1.5 and 2 of the 6 pairs.
    assert metrics.auc(np.array([1, 2, 2, 3, 4]), np.array([0, 0, 1, 1, 0])) == pytest.approx(3.5 / 6)


def test_recall_passes_over_what_the_user_has_seen():
    scores = jnp.array([[4.0, 3, 2, 1], [4, 3, 2, 1]])
    seen = scipy.sparse.csr_matrix([[1, 0, 0, 0], [0, 0, 0, 0]])
    test = metrics.indicator([[2], [3, 1, 2, 3]], 4)
    assert metrics.recall(scores, seen, test, k=2) == pytest.approx((1 + 1 / 3) / 2)


def test_calibration_sums_over_every_example():
    chances = np.random.default_rng(0).uniform(0.01, 0.2, 25_001)
    ratio = calibration(
        lambda shift, x: x["logits"] + shift, {"logits": np.log(chances / (1 - chances)) - 1}, 100
    )
    assert ratio(1.0) == pytest.approx(chances.sum() / 100, rel=1e-5)


def test_the_schedule_rises_for_a_twentieth_then_falls():
    rates = optimizers.schedule(2.0, 40)(jnp.arange(40))
    np.testing.assert_allclose(rates, [1, 2, *(2 * np.arange(38, 0, -1) / 39)], rtol=1e-6)


@quick
@given(st.integers(-6, 6))
def test_descent_follows_a_diagonal_valley_and_tries_every_neighbour(i):
    tried = set()

    def loss(index):
        tried.add(index)
        return 10 * abs(sum(index)) + abs(index[0] - i)

    assert search.descend(loss, (0, 0)) == (i, -i)
    assert {(i + a, b - i) for a in (-1, 0, 1) for b in (-1, 0, 1) if a * b != 1} <= tried


def test_the_grid_search_follows_a_valley_where_rate_and_weight_decay_trade_off():
    def loss(setting):
        return 10 * abs(math.log(setting.rate * setting.weight_decay / 0.03)) + abs(
            math.log(setting.rate / 0.12)
        )

    best = search.best_setting(loss, Setting(0.015, weight_decay=2.0), ["rate", "weight_decay"])
    assert (best.rate, best.weight_decay) == (0.12, 0.25)


def test_descent_lowers_a_rate_that_diverges():
    assert search.descend(lambda index: math.inf if index[0] > -4 else abs(index[0] + 6), (0,)) == (-6,)


def test_descent_gives_up_where_everything_diverges():
    with pytest.raises(RuntimeError, match="check that the task trains"):
        search.descend(lambda index: math.inf, (0,))


def test_the_grid_search_goes_down_to_no_momentum_and_moves_only_the_searched_fields():
    def loss(setting):
        return abs(math.log(setting.rate / 0.12)) + setting.momentum - setting.beta2 + setting.table_scale

    start = Setting(0.01, table_scale=5.0, momentum=0.9, beta2=0.9)
    assert search.best_setting(loss, start, ["rate", "momentum", "beta2"]) == Setting(0.12, 5.0, 0.0, 0.999)


@quick
@given(st.integers(100, 900), st.floats(0.07, 2.5), st.integers(-8, 2))
def test_the_cost_of_a_loss_is_exact_where_it_falls_with_the_logarithm(budget, share, first):
    found = race.cost_by_length(
        lambda n: Point(n, n / 10, -math.log(n)), -math.log(share * budget), budget, first
    )
    if share > 2:
        assert found is None
    else:
        assert (found.steps, found.seconds) == pytest.approx((share * budget, share * budget / 10))


@pytest.mark.parametrize(("best", "lengths"), [(50, (35, 50)), (141, (100, 141))])
def test_a_run_that_overfits_is_matched_at_the_length_where_it_is_best(best, lengths):
    assert search.bracket(lambda steps: abs(math.log(steps / best)), 0.1, 100) == lengths
    assert search.bracket(lambda steps: abs(math.log(steps / best)), -0.1, 100) is None


def test_no_credit_is_given_for_a_run_that_diverged_or_was_not_made():
    assert race.cost_by_length(lambda n: Point(n, n, 0 if n > 60 else math.inf), 1, 100) == Cost(71, 71)
    assert race.cost_by_length(lambda n: Point(n, n, 0), 1, 160) == Cost(10, 10)


@pytest.fixture(scope="module")
def task():
    rng = np.random.default_rng(0)
    ids = rng.integers(10, size=96, dtype=np.int32)
    targets = (np.sin(ids) + 0.1 * rng.normal(size=96)).astype(np.float32)[:, None]
    train, validation = split({"row": np.arange(96), "ids": ids, "targets": targets}, 32)

    def init(key):
        return {"params": {"embedding": 0.1 * jax.random.normal(key, (10, 2)), "kernel": jnp.ones((2, 1))}}

    def loss(params, batch):
        layers = params["params"]
        return kj.losses.l2_loss(
            layers["embedding"][batch["ids"]] @ layers["kernel"], batch["targets"]
        ).mean()

    error = metric_on(loss, validation)
    return Task("tiny", 12, (16,), train, init, loss, error, "error", error, baselines=("adam",))


def test_parts_are_disjoint_and_an_epoch_holds_each_example_once(task):
    parts = split({"row": np.arange(10)}, 2, 3)
    assert [len(part["row"]) for part in parts] == [5, 2, 3]
    assert sorted(np.concatenate([part["row"] for part in parts])) == list(range(10))
    short, long, other = (
        np.ravel([b["row"] for b in task.batches(*run)]) for run in ((4, 0), (9, 0), (4, 1))
    )
    assert sorted(short) == sorted(task.train["row"])
    assert short.tolist() == long[:64].tolist() != other.tolist()


def test_one_compiled_step_serves_any_setting(task):
    runner = Runner(task, "sgd")
    start = task.initial_params(1)
    grads = jax.grad(task.loss)(start, task.batches(1, seed=1)[0])["params"]
    for rate, scale, momentum in ((0.1, 3.0, 0.9), (0.02, 27.0, 0.6)):
        end = runner(rate, 1, seed=1, table_scale=scale, momentum=momentum).params["params"]
        for name, size in (("embedding", rate * scale), ("kernel", rate)):
            # Nesterov's first step is 1 + momentum times the gradient.
            step = (1 + momentum) * size * grads[name]
            np.testing.assert_allclose(end[name], start["params"][name] - step, atol=1e-6)
    assert runner(1e6, 12).loss == math.inf
    assert [point.steps for point in runner(0.1, 12, every=5).curve] == [5, 10, 12]


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_a_baseline_is_stock_optax_with_a_rate_for_the_tables_and_the_decoder(name):
    shapes = {"words": {"embedding": (5, 3)}, "mlp": {"kernel": (3, 4)}, "decoder": {"kernel": (4, 5)}}
    rng, setting = np.random.default_rng(0), Setting(0.1, 3.0, 0.6, 0.99, 9.0, weight_decay=0.5)
    params, *gradients = (
        {k: {n: jnp.float32(rng.normal(size=s)) for n, s in own.items()} for k, own in shapes.items()}
        for _ in range(3)
    )

    def second_update(tx, part=lambda tree: tree):
        state = tx.init(part(params))
        for gradient in gradients:
            updates, state = tx.update(part(gradient), state, part(params))
        return updates

    found = second_update(optimizers.baseline(name, setting, 10, decays=True))
    for layer, scale in (("words", 3), ("mlp", 1), ("decoder", 9)):
        rate = optimizers.schedule(0.1 * scale, 10)
        stock = optax.adamw(rate, 0.6, 0.99, weight_decay=0.5 / scale)
        if (name, layer) == ("muon", "mlp"):
            stock = optax.contrib.muon(rate, beta=0.6, weight_decay=0.5, consistent_rms=0.2)
        wanted = second_update(stock, lambda tree, layer=layer: tree[layer])
        np.testing.assert_allclose(*jax.tree.leaves((found[layer], wanted)), rtol=1e-4, atol=1e-6)


def test_trials_are_kept_until_the_step_or_the_data_changes(task):
    other_data = dataclasses.replace(task, train=task.train | {"ids": task.train["ids"][::-1]})
    same, *others = (
        store.fingerprint(Runner(*own)) for own in ((task, "adam"), (task, "sgd"), (other_data, "adam"))
    )
    assert same == store.fingerprint(Runner(task, "adam"))
    assert same not in others


def test_a_decay_that_the_task_would_ignore_is_refused(task):
    with pytest.raises(ValueError, match="tiny has no weight decay"):
        Runner(task, "adam")(0.1, 3, weight_decay=1.0)


def test_trials_resume_from_disk(tmp_path):
    store.Trials(tmp_path / "trials.json", lambda *_: math.inf).loss(Setting(0.1), 5)
    resumed = store.Trials(tmp_path / "trials.json", lambda *_: 1.0)
    assert resumed.loss(Setting(0.1), 5) == math.inf
    assert resumed.loss(Setting(0.1), 5, seed=1) == resumed.loss(Setting(0.1, momentum=0.5), 5) == 1.0


def measurement(name, kfac_loss, cost_of_muons_loss, rows=10**5):
    def result(seconds, loss, trials=10):
        losses, curve = [loss - 0.01, loss, loss + 0.01], [Point(1, 0.5, 0.9), Point(100, seconds, loss)]
        return Result(Setting(0.1), 2.0, trials, curve, losses, [100] * 3, [seconds] * 3, [0.0] * 3)

    results = {
        "adam": result(8, 0.5, trials=2),
        "lazy adam": result(3, 0.6),
        "muon": result(9, 0.4),
        "kfac": result(6, kfac_loss, trials=1),
    }
    costs = {"adam": [Cost(25, 2)] * 3, "lazy adam": [Cost(20, 1.5)] * 3, "muon": [cost_of_muons_loss] * 3}
    ends = [Point(50, 3, 0.45), Point(100, 6, kfac_loss)]
    return Measurement(name, 100, (8,), "AUC", False, rows, results, costs, ends)


WON, LOST = measurement("won", 0.38, Cost(50, 3)), measurement("lost", 0.42, None)


def test_each_form_is_timed_to_its_own_loss_with_compiling_once_and_every_tuning_run():
    won, close, lost = map(summary.summarize, (WON, measurement("close", 0.405, None), LOST))
    assert [own.verdict for own in (won, close, lost)] == ["lower", "level", "higher"]
    assert won.best == "muon"
    assert won.speedups["adam"] == summary.Speedup([4] * 3, [4] * 3, [10 / 4] * 3, [18 / 4] * 3, misses=0)
    assert won.speedups["muon"] == summary.Speedup([2] * 3, [3] * 3, [11 / 5] * 3, [92 / 5] * 3, misses=0)


def test_the_hardest_peer_has_the_least_of_each_ratio_and_no_lazy_form():
    won = summary.summarize(WON).speedups
    assert won[summary.OUTSIDE] == dataclasses.replace(won["muon"], with_tuning=won["adam"].with_tuning)
    assert won[summary.OURS] == won["lazy adam"]


def test_a_miss_bounds_a_mean_and_no_mean_rests_on_one_task(tmp_path):
    mean = summary.mean_speedups([*map(summary.summarize, (WON, LOST))])["muon"]
    assert (mean.steps, mean.misses) == (pytest.approx([(2 * 0.5) ** 0.5] * 3), 3)
    assert mean.seconds == pytest.approx([(3 * 9 / 12) ** 0.5] * 3)
    text = report.write([WON, LOST, measurement("few", 0.38, Cost(50, 0.75), rows=99_999)], tmp_path)
    rows = [line.replace(" ± 0.00", "").replace(" ", "") for line in text.splitlines()]
    assert "|lost|4.00|2.00|missed|missed|2.00|" in rows
    assert "|meanfrom10⁵rows|4.00|2.00|<1.50|<1.50|2.00|" in rows
    assert "|meanofthetabletasks|4.00|2.00|<3.00|<2.08|2.00|" in rows
    assert "deep" not in text
    assert json.loads((tmp_path / "suite.json").read_text())["tasks"]["won"]["verdict"] == "lower"


@pytest.fixture(scope="module")
def tuned(task, tmp_path_factory):
    """A task with one bias, as compiling is most of the time; its settings' file; and its runners."""

    def loss(params, batch):
        return kj.losses.l2_loss(params["bias"] + jnp.zeros_like(batch["targets"]), batch["targets"]).mean()

    error, folder = metric_on(loss, task.train), tmp_path_factory.mktemp("tuned")
    task = Task(
        "tiny", 12, (16,), task.train, lambda _: {"bias": jnp.ones(1)}, loss, error, "error", error, ("adam",)
    )
    runners, path = {name: Runner(task, name) for name in ("adam", "kfac")}, folder / "settings.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.suite.forms.Runner", lambda _, name, sparse: runners[name])
        with pytest.raises(SettingsError, match="benchmarks suite tiny --tune adam"):
            store.settings(task, ["adam"], path)
        tuning.tune(task, ["adam"], path, folder)
        yield task, path, runners


def test_a_replay_runs_the_tuned_settings_on_other_seeds_and_resumes(tuned, tmp_path, monkeypatch):
    task, path, runners = tuned
    stored = store.settings(task, ["adam"], path)
    measured = measure(task, stored, tmp_path)
    assert tuning.TUNING_SEED not in SEEDS
    for name, runner in runners.items():
        setting = Setting.of(name, stored[name])._asdict()
        chosen, *reported = (runner(steps=12, seed=s, **setting).loss for s in (tuning.TUNING_SEED, *SEEDS))
        assert name == "kfac" or chosen == pytest.approx(stored[name]["loss"], abs=1e-5)
        assert measured.results[name].losses == reported
    monkeypatch.setattr(Runner, "__call__", lambda *_, **__: pytest.fail("it trained again"))
    assert measure(task, stored, tmp_path) == measured
    with pytest.raises(pytest.fail.Exception, match="trained again"):
        measure(task, stored | {"adam": stored["adam"] | {"rate": 0.002}}, tmp_path)
    with pytest.raises(SettingsError, match="at 13 steps"):
        store.settings(dataclasses.replace(task, steps=13), ("adam",), path)


def test_a_peer_takes_the_setting_of_its_lazy_form(task, tmp_path):
    records = {form: {"steps": 12, "rate": form} for form in ("adam", "lazy adam", "lazy adagrad")}
    store.write(path := tmp_path / "settings.json", {"tiny": records})
    found = store.settings(task, ["adam", "pytorch adam", "keras adagrad"], path)
    assert [record["rate"] for record in found.values()][:3] == ["adam", "lazy adam", "lazy adagrad"]


def test_a_missing_peer_is_named_with_its_extra(task, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "torch")
    forms.check_installed(dataclasses.replace(task, baselines=("adam", "keras adagrad")))
    with pytest.raises(InputError, match=r'PyTorch SparseAdam: run `pip install -e ".\[peers\]"` for torch'):
        forms.check_installed(dataclasses.replace(task, baselines=("pytorch adam",)))


def test_each_seeds_calibration_is_measured_and_reported_beside_the_loss(tuned, tmp_path):
    task, path, runners = tuned
    task = dataclasses.replace(task, races=False, calibration=lambda params: float(params["bias"][0]))
    stored = store.settings(task, ["adam"], path)
    measured = measure(task, stored, tmp_path)
    biases = [runners["kfac"](stored["kfac"]["rate"], 12, seed).params["bias"][0] for seed in SEEDS]
    assert measured.results["kfac"].calibrations == biases
    assert f"({np.mean(biases):.3f})" in report.write([measured], tmp_path)


def test_a_task_that_is_no_race_has_a_verdict_and_is_in_no_mean(tuned, tmp_path):
    task, path, _ = tuned
    measured = measure(dataclasses.replace(task, races=False), store.settings(task, ["adam"], path), tmp_path)
    assert (measured.costs, [end.steps for end in measured.ends]) == ({}, [12])
    plain = dataclasses.replace(LOST, task="plain", costs={})
    assert summary.summarize(plain) == summary.Summary("muon", {}, "higher")
    races, rest = report.write([WON, LOST, plain], tmp_path).split("## At the same")
    assert report.write([WON, LOST], tmp_path).startswith(races)
    assert "plain" in rest


def test_a_baseline_of_many_epochs_may_choose_a_shorter_run(tuned, tmp_path, monkeypatch):
    def loss(_, setting, steps):
        return abs(math.log(setting.rate / 0.06)) + abs(math.log(steps / 20))

    monkeypatch.setattr(tuning.Tuner, "loss", loss)
    found = tuning.Tuner(tuned[2]["adam"], tmp_path).tune_with_length(80)
    assert (found["rate"], found["length"], found["steps"]) == (0.06, 20, 80)


def test_the_untuned_run_stands_beside_the_best_baseline_on_fresh_seeds(tuned, tmp_path):
    task, path, runners = tuned
    setting = Setting.of("adam", store.read(path)["tiny"]["adam"])._asdict()
    theirs = np.mean([runners["adam"](steps=12, seed=seed, **setting).loss for seed in SEEDS])
    ours = np.mean([runners["kfac"](1.0, 12, seed).loss for seed in SEEDS])
    cells = untuned.row(task, tmp_path, path, variants=True)
    assert cells[:6] == [
        "tiny",
        "12 × 16",
        "Adam",
        f"{theirs:#.4g}",
        f"{ours:#.4g}",
        f"{ours / theirs - 1:+.1%}",
    ]
    assert all(cell.endswith("%") for cell in cells[6:9])


def test_the_main_job_shows_what_each_optimizer_needs_for_adams_loss(tuned, monkeypatch):
    pytest.importorskip("matplotlib")
    tqdm = pytest.importorskip("tqdm").tqdm
    from benchmarks.commands import flights

    task, _, runners = tuned
    monkeypatch.setattr(forms, "runner", lambda *_: runners["adam"])
    # Far from the optimum Adam moves by its summed rates, so 4 times the rate needs a quarter of the steps.
    rates = {"adam": 0.001, "adagrad": 0.0001, "muon": 0.0001, "kfac": 0.004}
    settings = {name: {"rate": rate, "steps": 160} for name, rate in rates.items()}
    with tqdm(total=1) as bar:
        task = dataclasses.replace(task, steps=160, calibration=task.validation_loss)
        table, curves = flights.compare(task, settings, bar)
    steps = {cells[1]: cells[5] for cells in map(str.split, table.splitlines()[-4:])}
    assert (steps["Adam"], steps["Muon"]) == ("160", "missed")
    assert 36 <= int(steps["K-FAC"]) <= 42
    assert curves[3].points[-1].loss <= curves[0].points[-1].loss
    assert table.split()[-2] == f"{curves[3].points[-1].loss:.3f}"  # of the run that is shown


def test_the_plots_draw_the_measured_curves(tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    from benchmarks.suite import plots

    saved, save = {}, figure.Figure.savefig
    monkeypatch.setattr(
        figure.Figure, "savefig", lambda self, path: (saved.update({path.stem: self}), save(self, path))
    )
    plots.write([WON, LOST], tmp_path)

    def lines(name):
        return {line.get_label(): line.get_xydata() for line in saved[name].axes[0].lines}

    np.testing.assert_allclose(lines("suite-steps")["K-FAC, runs' ends"], [[50, 0.45], [100, 0.38]])
    np.testing.assert_allclose(lines("suite-seconds")["lazy Adam"], [[0.5, 0.9], [3, 0.6]])
    assert list(lines("suite-peers")) == ["Adam", "Muon", "K-FAC"]
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == sorted(saved)


def test_without_a_length_the_rate_is_constant_and_the_average_is_scored(task):
    task = dataclasses.replace(task, open_ended=True)
    params = average = task.initial_params(0)
    for t, batch in enumerate(task.batches(9, 0), 1):
        grads = jax.grad(task.loss)(params, batch)
        params = jax.tree.map(lambda w, g, t=t: w - 0.1 * min(t / 5, 1) * g, params, grads)
        average = jax.tree.map(lambda x, w, t=t: x + 9 / (t + 8) * (w - x), average, params)
    run = Runner(task, "sgd")(0.1, 9, momentum=0.0)
    assert run.loss == pytest.approx(float(task.validation_loss(average)), rel=1e-5)


def test_a_stream_keeps_its_order_and_each_batch_is_scored_before_it_is_learned(task):
    task = dataclasses.replace(task, is_stream=True)
    batches, params, scores = task.batches(4, seed=1), task.initial_params(1), []
    assert np.ravel([batch["row"] for batch in batches]).tolist() == task.train["row"].tolist()
    for batch, rate in zip(batches, optimizers.schedule(0.3, 4)(np.arange(4)), strict=True):
        score, grads = jax.value_and_grad(task.loss)(params, batch)
        params = optax.tree.add_scale(params, -rate, grads)
        scores.append(score)
    assert Runner(task, "sgd")(0.3, 4, seed=1, momentum=0.0).loss == pytest.approx(np.mean(scores), rel=1e-5)


def test_early_stopping_keeps_the_last_real_gain_and_waits_two_more_checks(task):
    losses, seen = [5.0, 4.0, 4.5, 3.0, 2.999, 3.5, 1.0], []

    def validate(params):
        seen.append(np.array(params["params"]["kernel"]))
        return losses[len(seen) - 1]

    run = Runner(dataclasses.replace(task, checks_every=2, validation_loss=validate), "sgd")(0.01, 20)
    assert (run.steps, run.loss, [point.steps for point in run.curve]) == (8, 3.0, [2, 4, 6, 8, 10, 12])
    np.testing.assert_array_equal(run.params["params"]["kernel"], seen[3])


def test_one_run_is_timed_to_where_it_first_reaches_a_loss():
    curve = [Point(10, 1, 5.0), Point(40, 4, 3.0), Point(50, 5, 6.0), Point(60, 6, 2.5)]
    assert race.cost_along_curve(curve, 4.0) == Cost(20, 2)
    assert race.cost_along_curve(curve, 5.5) == Cost(10, 1)
    assert race.cost_along_curve(curve, 2.0) is None


def test_a_baseline_that_stops_early_is_raced_to_the_point_that_it_keeps():
    muon = dataclasses.replace(WON.results["muon"], steps=[25] * 3, seconds=[1.5] * 3)
    won, lost = (
        summary.summarize(dataclasses.replace(m, results=m.results | {"muon": muon})) for m in (WON, LOST)
    )
    assert (won.speedups["muon"].steps, won.speedups["muon"].seconds) == ([25 / 50] * 3, [1.5 / 3] * 3)
    assert (lost.speedups["muon"].seconds, lost.speedups["muon"].misses) == ([1.5 / (50 * 0.06)] * 3, 3)
