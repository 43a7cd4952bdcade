"""The command that checks an accelerator, at its small sizes."""

import types

import jax
import pytest

import kfac_jax_port as kj
from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import problems, values
from kfac_jax_port._rows import merging


def test_it_passes_and_names_the_device(capsys):
    with jax.default_matmul_precision(None):
        command.main(["--small"])
    output = capsys.readouterr().out
    assert jax.devices()[0].device_kind in output and output.endswith("Passed.\n")
    assert output.count("| clicks") == output.count("| transformer") == 2


def test_a_wrong_branch_fails_it(monkeypatch):
    def norm():
        return kj.global_norm(kj.RowSparse([5, 5], jax.numpy.ones(2), 999))

    monkeypatch.setattr(values, "CHECKS", {"merging": (norm, 1e-4)})
    monkeypatch.setattr(merging, "_first_by_sorting", lambda ids: jax.numpy.arange(len(ids)))
    assert command._values()[1] == ["merging differs by 3e-01"]
    jax.clear_caches()


@pytest.mark.parametrize("loss", [0.9, float("nan")])
def test_a_run_that_does_not_learn_fails_it(loss):
    state = kj.kfac(0.1, lambda w, x: kj.losses.l2_loss(x * w).mean(), jax.numpy.ones(2)).init(1.0)
    problem = problems.Problem("clicks", None, None, [], guess=1.0, least=0.5)
    (fault,) = command._faults(problem, types.SimpleNamespace(state=state, losses=[loss]))
    assert "clicks ends at" in fault
