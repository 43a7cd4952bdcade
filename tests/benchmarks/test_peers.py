"""Other libraries' optimizers train the same models as optax's do, on made-up data."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks import data
from benchmarks.suite import forms, optimizers, tasks
from benchmarks.suite.tasks import globo, hashed, jester, reviews


@pytest.fixture
def load(monkeypatch):
    """Returns a function that builds a large task on 600 random examples."""
    pytest.importorskip("pandas")
    rng = np.random.default_rng(0)

    def ids(most):
        return rng.integers(most, size=600, dtype=np.int32)

    clicks = {field: ids(5000 if field == "user" else 9) for field in ("article", *globo.CONTEXT)}
    monkeypatch.setattr(data, "load_globo", lambda _: clicks)
    monkeypatch.setattr(data, "load_imdb", lambda _: ["".join(rng.choice([*"abc "], 800))])
    monkeypatch.setattr(data, "load_jester", lambda _: (ids(5000), ids(9), np.float32(ids(20))))
    monkeypatch.setattr(reviews, "_word_pairs", lambda _: np.stack([ids(50), ids(50)], 1))
    monkeypatch.setattr(reviews, "_MOST_ROWS", 5003)
    monkeypatch.setattr(hashed, "_ROWS", 5000)
    for module in (globo, hashed, jester, reviews):
        monkeypatch.setattr(module, "split", lambda x, *_: [jax.tree.map(lambda y: y[:512], x)] * 3)

    def build(name):
        task = tasks.load(name)
        return dataclasses.replace(task, batch_shape=(2, 64) if task.batch_shape[1:] else (128,))

    return build


@pytest.mark.parametrize("name", tasks.LARGE)
def test_a_pytorch_model_has_the_flax_models_loss(name, load):
    torch = pytest.importorskip("torch")
    from benchmarks.suite.peers.pytorch_models import LOSSES

    task, rng = load(name), np.random.default_rng(1)
    shapes, (batch,) = jax.eval_shape(task.init, jax.random.key(0)), task.batches(1, 0)
    params = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)
    tensors = jax.tree.map(lambda x: torch.tensor(np.asarray(x)), (params["params"], batch))
    assert float(LOSSES[name](*tensors)) == pytest.approx(float(jax.jit(task.loss)(params, batch)), rel=1e-5)


@pytest.mark.parametrize("form", ["keras adagrad", "pytorch adagrad", "pytorch adam"])
def test_a_peer_takes_the_steps_of_the_form_that_it_is_tuned_as(form, load, monkeypatch):
    monkeypatch.setattr(optimizers, "ADAGRAD_EPS", 1e-16)  # the libraries add it in different places
    pytest.importorskip("keras" if "keras" in form else "torch")
    task, setting = load("jester"), {"rate": 0.01, "table_scale": 3.0, "steps": 6}
    peer, start = forms.trainer(task, form), task.initial_params(1)
    peer(seed=2, **setting)  # whose state the next run must not inherit
    found = peer(seed=1, every=4, **setting).params
    wanted = forms.runner(task, forms.tuned_as(form))(seed=1, **setting).params
    for first, ours, theirs in zip(*map(jax.tree.leaves, (start, wanted, found)), strict=True):
        assert np.linalg.norm(theirs - ours) < 0.05 * np.linalg.norm(ours - first)


def test_no_field_of_a_hashed_example_shares_its_ids_or_gives_the_label_away(load, monkeypatch):
    monkeypatch.setattr(hashed, "_ROWS", 2**31)
    examples = hashed._examples(None)
    assert len(np.unique(examples["ids"])) == sum(len(np.unique(field)) for field in examples["ids"].T)
    real, made_up = (examples["ids"][examples["clicked"] == label, 1] for label in (1, 0))
    assert set(real) == set(made_up)
