"""BPR matrix factorization on Gowalla's check-ins, with untuned K-FAC or with Adam.

    python examples/gowalla.py FOLDER [--optimizer adam]

Wang and others (2019, arXiv:1905.08108) report Recall@20 0.129 for it, at width 64. All places are ranked but
those that the user visited in training. FOLDER holds `train.txt` and `test.txt` of `Data/gowalla` in
github.com/kuandeng/LightGCN, from the check-ins that Cho, Myers and Leskovec (KDD 2011) collected.

The batch is larger than the paper's, and a running average of the parameters is scored. Only Adam gets BPR's
penalty on the batch's rows, since K-FAC's rows forget instead. A fifth of the visits of 3,000 users is held
out of training, to decide when to stop. Adam's rate and penalty were chosen on those too.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import kfac_jax_port as kj

WIDTH, BATCH, TOP, VALIDATION_USERS, PATIENCE = 64, 8192, 20, 3000, 10


def read(path):
    """Returns the (user, place) pairs of a file whose lines are `user place place ...`."""
    try:
        lines = [[*map(int, line.split())] for line in path.read_text("utf-8-sig").splitlines()]
        return np.array([(ids[0], place) for ids in lines for place in ids[1:]], np.int64).reshape(-1, 2)
    except (OSError, ValueError, OverflowError) as error:
        raise SystemExit(f"Cannot read {path}, whose lines must be `user place place ...`: {error}") from None


def as_matrix(pairs, shape):
    return scipy.sparse.csr_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape)


def unvisited(rng, visited, users):
    """Draws for each of `users` a place that the user has not visited."""
    places, todo = np.zeros_like(users), np.arange(len(users))
    while len(todo):
        places[todo] = rng.integers(visited.shape[1], size=len(todo))
        todo = todo[visited[users[todo], places[todo]]]
    return places


def loss_fn(params, batch, penalty=0.0):
    users, visited, other = params["users"][batch[0]], *params["places"][batch[1:]]
    margins = (users * (visited - other)).sum(1)
    loss = kj.losses.sigmoid_binary_cross_entropy(margins, 1.0).mean()  # −log σ(margin)
    return loss + penalty / 2 * (users**2 + visited**2 + other**2).sum(1).mean() if penalty else loss


@jax.jit
def top_places(params, users, is_known):
    return jax.lax.top_k(jnp.where(is_known, -jnp.inf, params["users"][users] @ params["places"].T), TOP)[1]


def recall(params, known, wanted):
    """Returns the users' mean share of `wanted` places that are in their top 20, which leave `known` out."""
    counts = wanted.sum(1)
    users, hits = np.flatnonzero(counts), []
    for chunk in np.array_split(users, len(users) // 128 + 1):
        top = np.asarray(top_places(params, chunk, known[chunk].toarray()))
        hits.append(wanted[chunk[:, None], top].sum(1))
    return np.mean(np.concatenate(hits) / counts[users])


def main(folder, optimizer, epochs, adam_rate, adam_penalty):
    rng = np.random.default_rng(0)
    pairs, test = read(folder / "train.txt"), read(folder / "test.txt")
    renumbered = np.stack([np.unique(ids, return_inverse=True)[1] for ids in np.r_[pairs, test].T], 1)
    (pairs, test), shape = np.split(renumbered, [len(pairs)]), tuple(renumbered.max(0, initial=0) + 1)
    known = as_matrix(pairs, shape)
    sample = rng.permutation(shape[0])[:VALIDATION_USERS]
    is_held_out = np.isin(pairs[:, 0], sample) & (rng.random(len(pairs)) < 0.2)
    if not (len(test) and is_held_out.any()) or known.sum(1).max() > shape[1] - TOP:
        raise SystemExit(f"{folder} needs visits to validate and to test, and {TOP} new places for a user.")
    train = pairs[~is_held_out]
    visited, validation = as_matrix(train, shape), as_matrix(pairs[is_held_out], shape)
    steps = -(-len(train) // BATCH)

    def batches():
        users, places = rng.permutation(train)[: len(train) // steps * steps].T
        return np.split(np.stack([users, places, unvisited(rng, visited, users)]).astype(np.int32), steps, 1)

    params = {
        name: jnp.asarray(0.01 * rng.standard_normal((length, WIDTH), np.float32))
        for name, length in zip(("users", "places"), shape, strict=True)
    }
    if optimizer == "kfac":
        tx = kj.kfac(kj.schedule(), loss_fn, batches()[0], steps_per_epoch=steps)
        value_and_grad = kj.sparse_value_and_grad(loss_fn)
    else:
        tx = optax.adam(adam_rate)  # a batch touches so many rows that kj.lazy is no faster
        value_and_grad = jax.value_and_grad(functools.partial(loss_fn, penalty=adam_penalty))
    tx = optax.chain(tx, kj.track_average())
    state = jax.jit(tx.init)(params)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        _, grads = value_and_grad(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    start, best_score, best_epoch = time.perf_counter(), -1, 0
    for epoch in range(1, epochs + 1):
        for batch in batches():
            params, state = step(params, state, batch)
        average = jax.jit(kj.averaged)(state, params)
        score, seconds = recall(average, visited, validation), time.perf_counter() - start
        print(f"epoch {epoch}, {seconds:.0f} s: validation Recall@20 {score:.4f}", flush=True)
        if score > best_score:
            best, best_score, best_epoch, best_seconds = average, score, epoch, seconds
        elif epoch == best_epoch + PATIENCE:
            break
    score = recall(best, known, as_matrix(test, shape))
    print(f"best epoch {best_epoch}, {best_seconds:.0f} s: test Recall@20 {score:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds train.txt and test.txt")
    parser.add_argument("--optimizer", choices=["kfac", "adam"], default="kfac")
    parser.add_argument("--epochs", type=int, default=200, help="the most that are run")
    parser.add_argument("--adam-rate", type=float, default=0.003)
    parser.add_argument("--adam-penalty", type=float, default=0.001)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    main(**vars(arguments))
