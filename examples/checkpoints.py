"""Trains with Orbax checkpoints, and resumes from the last whole one when it is started again."""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import kfac_jax_port as kj

STEPS = 30


def loss_fn(params, ids):
    logits = params["table"][ids] @ params["kernel"]
    return kj.losses.softmax_cross_entropy_with_integer_labels(logits, ids % 3).mean()


def train(folder, steps=STEPS):
    first, second = jax.random.split(jax.random.key(0))
    params = {"table": 0.1 * jax.random.normal(first, (100, 8)), "kernel": jax.random.normal(second, (8, 3))}
    tx = kj.kfac(kj.schedule(STEPS), loss_fn, np.zeros(64, "int32"))
    run = {"params": params, "state": tx.init(params)}

    @jax.jit
    def step(run, ids):
        loss, grads = kj.sparse_value_and_grad(loss_fn)(run["params"], ids)
        updates, state = tx.update(grads, run["state"], run["params"], batch=ids)
        return {"params": optax.apply_updates(run["params"], updates), "state": state}, loss

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(Path(folder).absolute(), options=options) as manager:
        start = manager.latest_step() or 0
        if start:
            run = manager.restore(start, args=ocp.args.StandardRestore(run))
            print(f"resuming after step {start}")
        for index in range(start + 1, steps + 1):
            run, loss = step(run, np.random.default_rng(index).integers(0, 100, 64, "int32"))
            if index % 10 == 0:
                manager.save(index, args=ocp.args.StandardSave(run))
                print(f"step {index}: loss {loss:.4f}")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="results/checkpoints")
    train(parser.parse_args().folder)
