"""Fit WALS, fold in a new user and recommend; then train a two-tower model from its factors with K-FAC."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import scipy.special

import kfac_jax_port as kj

USERS, ITEMS, RANK, BATCH, STEPS = 500, 300, 8, 1024, 100
rng = np.random.default_rng(0)

# Each user clicks 105 times, by hidden tastes. Five clicks are held out, and so is the whole last user.
tastes = 0.7 * rng.normal(size=(USERS + 1, 6)) @ rng.normal(size=(6, ITEMS))
clicked = np.array([rng.choice(ITEMS, 105, p=chances) for chances in scipy.special.softmax(tastes, axis=1)])
train, held_out = np.split(clicked, [100], axis=1)


def as_matrix(items):
    """Ones where a user clicked, however often."""
    users = np.arange(len(items)).repeat(items.shape[1])
    return scipy.sparse.csr_array((np.ones(items.size), (users, items.ravel())), (len(items), ITEMS)).sign()


seen = as_matrix(train[:USERS])
factors = kj.wals.fit(seen, RANK)
unseen = as_matrix(held_out[:USERS]) > seen  # a second click on an item cannot be recommended
print(f"Recall@20 of the held-out clicks: {kj.wals.evaluate(factors, seen, unseen, k=20)['recall']:.2f}")
print(f"Items like item 0: {kj.wals.similar(factors.cols, 0, k=5)[0].tolist()}")

newcomer = kj.wals.problem(as_matrix(train[USERS:]))
folded_in = factors._replace(rows=kj.wals.project_rows(factors, newcomer))
best = kj.wals.recommend(folded_in, newcomer, 0, k=5)[0].tolist()
true_ranks = np.argsort(np.argsort(-tastes[USERS])) + 1
print(f"New items for the new user: {best}, whose true ranks among {ITEMS} are {true_ranks[best].tolist()}")


class Tower(nn.Module):
    """A table and a residual layer that starts at zero, so that at first the model ranks as WALS does."""

    size: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(self.size, RANK, name="table")(ids)
        return x + nn.Dense(RANK, kernel_init=nn.initializers.zeros)(nn.gelu(x))


class TwoTowers(nn.Module):
    @nn.compact
    def __call__(self, users):
        return Tower(USERS, name="user")(users), Tower(ITEMS, name="item")(jnp.arange(ITEMS))


def loss_fn(params, batch):
    users, items = model.apply({"params": params}, batch["users"])
    return kj.losses.softmax_cross_entropy_with_integer_labels(users @ items.T, batch["items"]).mean()


def sample():
    users = rng.integers(USERS, size=BATCH)
    return {"users": users, "items": train[users, rng.integers(train.shape[1], size=BATCH)]}


model = TwoTowers()
params = jax.jit(model.init)(jax.random.key(0), np.arange(1))["params"]
# WALS scores lie between about 0 and 1, and logits need a wider range.
params["user"]["table"]["embedding"] = 2 * factors.rows
params["item"]["table"]["embedding"] = 2 * factors.cols

tx = kj.kfac(kj.schedule(STEPS), loss_fn, sample())
state = jax.jit(tx.init)(params)


@jax.jit
def step(params, state, batch):
    updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params, batch=batch)
    return optax.apply_updates(params, updates), state


evaluate = jax.jit(loss_fn)
test = {"users": np.arange(USERS).repeat(held_out.shape[1]), "items": held_out[:USERS].ravel()}
print(f"Held-out loss: {np.log(ITEMS):.3f} by chance, {evaluate(params, test):.3f} from the WALS factors")
for _ in range(STEPS):
    params, state = step(params, state, sample())
print(f"After {STEPS} K-FAC steps: {evaluate(params, test):.3f}")
