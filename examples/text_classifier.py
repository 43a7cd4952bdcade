"""A text classifier on bags of hashed words and bigrams. It makes up its own sentences."""

import itertools
import random
import zlib

import flax.linen as nn
import jax
import numpy as np

import kfac_jax_port as kj

TOPICS = {
    "weather": "rain snow sunny forecast cold wind umbrella storm",
    "music": "play song album volume playlist band skip radio",
    "travel": "flight hotel book airport ticket luggage train visa",
    "money": "balance transfer card pay bill account loan cash",
}
FILLERS = "please can you the my what is today a for me about now"
BUCKETS, BATCH, CAPACITY = 1_000_000, 64, 2048  # the vocabulary's size costs nothing


def encode(sentences):
    """Flat ids and offsets. The ids are filled up with −1, so every batch has one shape."""
    bags = [[*words, *map(" ".join, itertools.pairwise(words))] for words in map(str.split, sentences)]
    ids = [zlib.crc32(term.encode()) % BUCKETS for bag in bags for term in bag]
    offsets = np.cumsum([0] + [len(bag) for bag in bags[:-1]])
    return {"ids": np.pad(ids, (0, CAPACITY - len(ids)), constant_values=-1), "offsets": offsets}


def make_batch(rng):
    labels = rng.choices(range(len(TOPICS)), k=BATCH)
    sentences = []
    for label in labels:
        words = rng.choices(FILLERS.split(), k=rng.randint(1, 8)) + rng.choices(
            list(TOPICS.values())[label].split(), k=2
        )
        sentences.append(" ".join(rng.sample(words, len(words))))
    return encode(sentences) | {"labels": np.array(labels)}


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, batch):
        bags = kj.linen.EmbedBag(BUCKETS, 16, combiner="mean")(batch["ids"], offsets=batch["offsets"])
        return nn.Dense(len(TOPICS))(bags)


def loss_fn(params, batch):
    return kj.losses.softmax_cross_entropy_with_integer_labels(
        model.apply(params, batch), batch["labels"]
    ).mean()


def step(state, batch):
    loss, grads = kj.sparse_value_and_grad(loss_fn)(state.params, batch)
    return state.apply_gradients(grads=grads, batch=batch), loss


rng, model = random.Random(0), Classifier()
held_out = make_batch(rng)
params = model.init(jax.random.key(0), held_out)
print(kj.describe(loss_fn, params, held_out))
tx = kj.kfac(kj.schedule(60), loss_fn, held_out)
state = kj.linen.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
step = jax.jit(step, donate_argnums=0)
for index in range(1, 61):
    state, loss = step(state, make_batch(rng))
    if index % 20 == 0:
        print(f"step {index}: loss {loss:.4f}")

print(
    f"held-out accuracy: {(model.apply(state.params, held_out).argmax(1) == held_out['labels']).mean():.2f}"
)
question = "is my flight today"
print(f"{question!r} is about {list(TOPICS)[int(model.apply(state.params, encode([question]))[0].argmax())]}")
