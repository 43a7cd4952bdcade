"""A Laplace approximation around an overconfident classifier, with its prior from the marginal likelihood.

The data is made up: three classes, whose labels are drawn from a smooth function of eight features.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj

BATCH, STEPS, DRAWS = 100, 300, 200
rng = np.random.default_rng(0)
teacher = rng.normal(size=(8, 3))


def examples(count):
    x = rng.normal(size=(count, 8))
    return {"x": np.float32(x), "y": (np.tanh(x) @ teacher + rng.gumbel(size=(count, 3))).argmax(1)}


batches, test = [examples(BATCH) for _ in range(4)], examples(4000)
model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(3)])
params = model.init(jax.random.key(0), test["x"][:1])


def loss_fn(params, batch):
    logits = model.apply(params, batch["x"])
    return kj.losses.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


# 1. Train for long enough that the model learns some of the noise in its labels.
tx = kj.kfac(kj.schedule(STEPS), loss_fn, batches[0], weight_decay=0.5)


@jax.jit
def step(params, state, batch):
    updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params, batch=batch)
    return optax.apply_updates(params, updates), state


state = tx.init(params)
for index in range(STEPS):
    params, state = step(params, state, batches[index % len(batches)])

# 2. The curvature of the whole training set. The loss is a mean, and the log-likelihood is a sum.
measure = jax.jit(lambda batch: kj.fisher(loss_fn, params, batch, estimator="exact"))
curvature = measure(batches[0])
for batch in batches[1:]:
    curvature = curvature.merge(measure(batch))
curvature = BATCH * len(batches) * curvature


# 3. A Gaussian prior for each layer. The training loss does not depend on it, and is left out.
def log_evidence(log_precisions):
    precisions = jax.tree.map(jnp.exp, log_precisions)
    log_prior = jax.tree.map(
        lambda w, precision: (w.size * jnp.log(precision) - precision * jnp.sum(w**2)) / 2,
        params,
        jax.tree.broadcast(precisions, params),
    )
    return optax.tree.sum(log_prior) - curvature.logdet(precisions) / 2


log_precisions = {"params": {layer: jnp.zeros(()) for layer in params["params"]}}
adam, ascent = optax.adam(0.1), jax.jit(jax.grad(lambda x: -log_evidence(x)))
adam_state = adam.init(log_precisions)
for _ in range(200):
    updates, adam_state = adam.update(ascent(log_precisions), adam_state)
    log_precisions = optax.apply_updates(log_precisions, updates)
prior = jax.tree.map(jnp.exp, log_precisions)
print("prior precisions:", {layer: round(float(value), 2) for layer, value in prior["params"].items()})


# 4. Predict with draws from the posterior. The Fisher matrix describes the linearized model, so use that.
def predict(key):
    draw = curvature.sample(key, prior)
    logits, change = jax.jvp(lambda p: model.apply(p, test["x"]), (params,), (draw,))
    return jax.nn.softmax(logits + change)


def report(name, probabilities):
    """The calibration error is the mean gap between confidence and accuracy, over ten bins of confidence."""
    probabilities = np.asarray(probabilities)
    confidence, right = probabilities.max(1), probabilities.argmax(1) == test["y"]
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - right)
    log_loss = -np.log(probabilities[np.arange(len(right)), test["y"]]).mean()
    print(
        f"{name}: accuracy {right.mean():.3f}, confidence {confidence.mean():.3f}, "
        f"calibration error {abs(gaps).sum() / len(right):.3f}, log loss {log_loss:.3f}"
    )


report("before", jax.nn.softmax(model.apply(params, test["x"])))
report("after", jax.jit(jax.vmap(predict))(jax.random.split(jax.random.key(1), DRAWS)).mean(0))
