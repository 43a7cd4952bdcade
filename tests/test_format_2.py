"""The stored copies of `kfac_format_2` open whole, and their runs go on as they did."""

import functools
import pickle

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import kfac_jax_port as kj
from kfac_jax_port import _rules
from kfac_jax_port._optimizer.state import entries
from tests import stored_2
from tests.stored import AFTER, DATA, advance, small, with_gain

WENT_ON_TO = serialization.msgpack_restore((DATA / "kfac_format_2_went_on_to.msgpack").read_bytes())
PACKED = (DATA / "kfac_format_2.msgpack").read_bytes()
every_run = functools.cache(stored_2.every_run)


def starts():
    return {name: every_run(name)[1] for name in stored_2.OPTIONS}


def from_orbax(*like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(DATA.absolute() / "kfac_format_2_orbax", *like)


def whole_tree():
    net, optimizer, _ = stored_2.nnx_run()
    tree = {"net": stored_2.without_keys(net), "optimizer": nnx.state(optimizer)}
    return tree | {"runs": starts(), "fisher": stored_2.curvature()}


LOADERS = {
    "flax": lambda: serialization.from_bytes(starts(), PACKED),
    "flax and migrate": lambda: kj.migrate(serialization.msgpack_restore(PACKED), starts()),
    "orbax": lambda: from_orbax(whole_tree())["runs"],
    "orbax and migrate": lambda: kj.migrate(from_orbax()["runs"], starts()),
    "pickle": lambda: kj.migrate(pickle.loads((DATA / "kfac_format_2.pickle").read_bytes()), starts()),
}


@pytest.mark.parametrize("library", LOADERS)
def test_every_kind_of_block_goes_on_as_it_did(library):
    runs = LOADERS[library]()
    chex.assert_trees_all_equal(serialization.to_state_dict(runs), serialization.msgpack_restore(PACKED))
    for name, run in runs.items():
        params = advance(every_run(name)[0], jax.device_get(run), with_gain(AFTER))["params"]
        chex.assert_trees_all_close(serialization.to_state_dict(params), WENT_ON_TO[name], atol=5e-5)


def test_the_stored_runs_hold_every_rule_a_skipped_step_and_a_sweep_under_way():
    states = [run["state"][1] for run in LOADERS["flax"]().values()]
    titles = {entry.rule for state in states for entry in entries(state.starts).values()}
    assert titles == {rule.title for rule in _rules.RULES}
    assert all(state.skipped_steps == 1 and state.step_sizes.all() for state in states)
    assert states[0].sweeps["users"].cursor > 0 > states[0].sweeps["users"].last_lap


def test_an_nnx_optimizer_goes_on_as_it_did():
    old, (net, optimizer, train) = from_orbax(), stored_2.nnx_run()
    nnx.update(net, kj.migrate(old["net"], stored_2.without_keys(net)))
    nnx.update(optimizer, kj.migrate(old["optimizer"], nnx.state(optimizer)))
    train(AFTER)
    found = serialization.to_state_dict(jax.tree.leaves(nnx.state(net, nnx.Param)))
    chex.assert_trees_all_close(found, WENT_ON_TO["nnx"], atol=5e-5)


def test_a_stored_operator_solves_as_a_fresh_one():
    fresh, packed = stored_2.curvature(), (DATA / "kfac_format_2_fisher.msgpack").read_bytes()
    for stored in (
        kj.migrate(from_orbax()["fisher"], fresh),
        serialization.from_bytes(fresh.decomposed(), packed),
    ):
        chex.assert_trees_all_close(stored.solve(small(), 0.1), fresh.solve(small(), 0.1), atol=1e-4)
