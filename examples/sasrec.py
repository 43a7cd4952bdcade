"""SASRec on Amazon's video games, with K-FAC or with Adam.

    python examples/sasrec.py Video.txt                                 # untuned K-FAC, which falls short
    python examples/sasrec.py Video.txt --table-scale 0.2 --epochs 30   # rows forget less
    python examples/sasrec.py Video.txt --optimizer adam

Kang and McAuley (2018, arXiv:1808.09781) report HR@10 0.741 and NDCG@10 0.536. A user's last game is the
test, and the one before it the validation. Each is ranked among 100 games that the user has not reviewed.
The data is `data/Video.txt` of github.com/kang205/SASRec, from Julian McAuley's Amazon reviews.

The model and the loss follow the authors' program. Here short histories share a row, so a batch has 128 users
only on average. A running average of the parameters is scored. Adam's rate, chosen on validation, is 0.004.
"""

import argparse
import functools
import itertools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import kfac_jax_port as kj

WIDTH, LENGTH, BLOCKS, BATCH_USERS, NEGATIVES, VALIDATION_USERS = 50, 50, 2, 128, 100, 10_000


def read(path):
    """Returns each user's games in order of time, and a sparse matrix of who has reviewed which."""
    try:
        users, games = np.loadtxt(path, np.int64, ndmin=2, unpack=True, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} as lines of two integers, `user game`: {error}") from None
    users, games = (np.unique(ids, return_inverse=True)[1] for ids in (users, games))
    games += 1  # 0 is padding
    counts = np.bincount(users)
    if counts.max() < 4 or counts.max() >= games.max():
        raise SystemExit(f"{path} needs a user with four reviews, and more games than any user has reviews.")
    histories = np.split(games[np.argsort(users, kind="stable")], counts.cumsum()[:-1])
    return histories, scipy.sparse.csr_array((np.ones(len(games), bool), (users, games)))


def unreviewed(rng, reviewed, users):
    """Draws for each of `users` a game that the user has not reviewed."""
    games, todo = np.zeros(users.size, np.int32), np.arange(users.size)
    while todo.size:
        games[todo] = rng.integers(1, reviewed.shape[1], todo.size)
        todo = todo[reviewed[users.flat[todo], games[todo]]]
    return games.reshape(users.shape)


def pack(histories):
    """Lays `{user: history}` end to end in rows of LENGTH, with the game that follows each as its target."""
    cells = []
    for user, history in sorted(histories.items(), key=lambda pair: len(pair[1])):
        steps = list(itertools.pairwise(history[-LENGTH - 1 :].tolist()))
        if len(steps) > (free := -len(cells) % LENGTH):
            cells += [(0, 0, 0, 0)] * free
        cells += [(user, position, *step) for position, step in enumerate(steps, LENGTH - len(steps))]
    cells += [(0, 0, 0, 0)] * (-len(cells) % LENGTH)
    columns = np.array(cells, np.int32).T.reshape(4, -1, LENGTH)
    return dict(zip(("user", "position", "game", "target"), columns, strict=True))


class SASRec(nn.Module):
    games: int

    def dropout(self, x):
        """Drops half of `x` in training. With one random bit for each, it is far cheaper than nn.Dropout."""
        if not self.has_rng("dropout"):
            return x
        bits = jax.random.bits(self.make_rng("dropout"), (x.size // 32 + 1, 1))
        keep = (bits >> jnp.arange(32, dtype=bits.dtype) & 1).ravel()[: x.size].reshape(x.shape)
        return x * jax.lax.optimization_barrier(2.0 * keep)  # else XLA unpacks the bits again for each use

    @nn.compact
    def __call__(self, rows):
        """Returns a vector for each cell of `rows`, whose product with a game's embedding is its score."""
        init = nn.initializers.glorot_uniform()
        x = nn.Embed(self.games, WIDTH, embedding_init=init, name="games")(rows["game"]) * WIDTH**0.5
        x = self.dropout(x + nn.Embed(LENGTH, WIDTH, embedding_init=init, name="positions")(rows["position"]))
        # A cell sees its user's games up to its own. Padding comes last in a row, so no game sees that.
        visible = (rows["user"][..., None] == rows["user"][..., None, :]) & np.tri(LENGTH, dtype=bool)
        for _ in range(BLOCKS):
            normed = nn.LayerNorm()(x)
            query, key, value = (nn.Dense(WIDTH)(source) for source in (normed, x, x))
            weights = nn.softmax(jnp.where(visible, query @ key.mT / WIDTH**0.5, -1e9))
            x = nn.LayerNorm()(normed + self.dropout(weights) @ value)
            hidden = self.dropout(nn.relu(nn.Dense(WIDTH)(x)))
            x += self.dropout(nn.Dense(WIDTH)(hidden))
        return nn.LayerNorm()(x)


def loss_fn(params, batch):
    table = params["games"]["embedding"]
    vectors = SASRec(len(table)).apply({"params": params}, batch, rngs={"dropout": batch["key"]})
    logits = (vectors * table[jnp.stack([batch["target"], batch["negative"]])]).sum(-1)
    losses = kj.losses.sigmoid_binary_cross_entropy(logits, jnp.array([1.0, 0.0])[:, None, None])
    is_real = batch["target"] > 0
    return (losses * is_real).sum() / is_real.sum()


def scorer(rng, reviewed, histories):
    """Returns a function from the parameters to HR@10 and NDCG@10 on the last game of each history."""
    rows = pack(histories)
    last = rows["position"] == LENGTH - 1
    negatives = unreviewed(rng, reviewed, rows["user"][last, None].repeat(NEGATIVES, 1))

    @jax.jit
    def score(params, rows, candidates):
        table = params["games"]["embedding"]
        encode = functools.partial(SASRec(len(table)).apply, {"params": params})
        vectors = jax.lax.map(encode, rows, batch_size=32)
        scores = jax.lax.map(lambda x: table[x[0]] @ x[1], (candidates, vectors[last]))
        ranks = NEGATIVES - (scores[:, 1:] < scores[:, :1]).sum(1)
        return jnp.stack([ranks < 10, (ranks < 10) / jnp.log2(ranks + 2)]).mean(1)

    return lambda params: score(params, rows, np.c_[rows["target"][last], negatives]).tolist()


def main(path, optimizer, epochs, table_scale, adam_rate):
    rng = np.random.default_rng(0)
    histories, reviewed = read(path)
    held_out = {user: history for user, history in enumerate(histories) if len(history) > 2}
    sample = rng.permutation(list(held_out))[:VALIDATION_USERS]
    validate = scorer(rng, reviewed, {user: histories[user][:-1] for user in sample})
    test = scorer(rng, reviewed, held_out)
    rows = pack({user: games[:-2] if user in held_out else games for user, games in enumerate(histories)})
    size = -(-BATCH_USERS * len(rows["user"]) // len(histories))  # the rows of a batch
    steps = -(-len(rows["user"]) // size)

    def batches():
        order = np.resize(rng.permutation(len(rows["user"])), (steps, size))
        epoch = {name: column[order] for name, column in rows.items()}
        epoch["negative"] = unreviewed(rng, reviewed, epoch["user"])
        epoch["key"] = rng.integers(2**32, size=(steps, 2), dtype=np.uint32)
        return [{name: column[index] for name, column in epoch.items()} for index in range(steps)]

    example = batches()[0]
    params = jax.jit(SASRec(reviewed.shape[1]).init)(jax.random.key(0), example)["params"]
    if optimizer == "kfac":
        rate, value_and_grad = kj.schedule(epochs * steps), kj.sparse_value_and_grad
        tx = kj.kfac(rate, loss_fn, example, steps_per_epoch=steps, table_scale=table_scale)
    else:
        tx, value_and_grad = optax.adam(adam_rate, b2=0.98), jax.value_and_grad  # kj.lazy is no faster here
    tx = optax.chain(tx, kj.track_average())
    state = jax.jit(tx.init)(params)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        _, grads = value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    start, best_ndcg = time.perf_counter(), -1
    for epoch in range(1, epochs + 1):
        for batch in batches():
            params, state = step(params, state, batch)
        average = jax.jit(kj.averaged)(state, params)
        (hits, ndcg), seconds = validate(average), time.perf_counter() - start
        print(f"epoch {epoch}, {seconds:.0f} s: validation HR@10 {hits:.4f}, NDCG@10 {ndcg:.4f}", flush=True)
        if ndcg > best_ndcg:
            best, best_ndcg, best_epoch, best_seconds = average, ndcg, epoch, seconds
    hits, ndcg = test(best)
    print(f"best epoch {best_epoch}, {best_seconds:.0f} s: test HR@10 {hits:.4f}, NDCG@10 {ndcg:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="a file whose lines are `user game`, in each user's order of time")
    parser.add_argument("--optimizer", choices=["kfac", "adam"], default="kfac")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--table-scale", type=float, default=1.5, help="K-FAC's, whose default is 1.5")
    parser.add_argument("--adam-rate", type=float, default=0.004)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    main(**vars(arguments))
