"""The update of docs/method.md in plain NumPy. It shares no code and no constant with the library.

Each block is a matrix of inputs × outputs. `observe` takes rows `a` and `g`, and `step` the gradient.
"""

import numpy as np

DEFAULTS = {"damping": 1.0, "absolute_damping": 0.0, "normalize": True, "decay": 0.8}
DEFAULTS |= {"update_every": 32, "invert_every": 32, "momentum": 0.6, "weight_decay": 0.0, "table_scale": 3.0}


def is_due(t, every):
    return t == 0 or t % min(every, 2 ** int(np.log2(t))) == 0


def mean(factor):
    return np.trace(factor) / len(factor)


def rms(array):
    return np.sqrt(np.mean(array**2))


def damped(factor, share):
    return factor + share * mean(factor) * np.eye(len(factor))


class Dense:
    has_momentum, sums, seen = True, None, 0

    def __init__(self, options):
        self.o = options

    def average(self, *fresh):
        self.seen += 1
        w = (1 - self.o.decay) / (1 - self.o.decay**self.seen)
        self.sums = [(1 - w) * old + w * new for old, new in zip(self.sums or fresh, fresh, strict=True)]

    def observe(self, a, g):
        self.average(a.T @ a, len(a), g.T @ g)

    def factors(self):
        return self.sums[0] / self.sums[1], self.sums[2]

    def invert(self):
        self.A, G = self.factors()
        self.s = np.sqrt(self.o.absolute_damping / (mean(self.A) * mean(G)))
        self.A_inverse = np.linalg.inv(damped(self.A, 0.3 * self.o.damping + self.s))
        self.G_inverse = np.linalg.inv(damped(G, 3 * self.o.damping + self.s))

    def sized(self, U, A):
        return U / np.sqrt(np.trace(U.T @ A @ U) / U.shape[1]) if self.o.normalize else U

    def step(self, gradient, *_):
        return self.sized(self.A_inverse @ gradient @ self.G_inverse, self.A)

    def scale(self):
        return 1


class LoneScale(Dense):
    def invert(self):
        G, self.A, self.A_inverse = self.sums[2], np.eye(1), np.eye(1)
        self.G_inverse = np.linalg.inv(damped(G, 3 * self.o.damping + self.o.absolute_damping / mean(G)))


class TiedTable(Dense):
    def observe(self, a1, g1, a2, g2):
        self.average(a1.T @ a1, len(a1), np.diag((g1**2).sum(0)), a2.T @ a2, len(a2), g2.T @ g2)

    def factors(self):
        (A1, G1), A2, G2 = super().factors(), self.sums[3] / self.sums[4], self.sums[5]
        A = A1 * np.trace(G1) + G2 * np.trace(A2)
        return A / np.trace(A), G1 * np.trace(A1) + A2 * np.trace(G2)

    def step(self, gradient, *_):
        return self.sized(self.A_inverse @ gradient @ self.G_inverse, self.sums[0] / self.sums[1])

    def scale(self):
        return self.o.table_scale * (2 if self.o.normalize else 1)


class Table(Dense):
    has_momentum, c, capped = False, 0, 0

    def invert(self):
        super().invert()
        self.absolute = self.s * mean(self.A) * self.sums[1]

    def step(self, gradient, t, _, n):
        self.c = 0.99 * self.c + n
        average = self.c / sum(0.99**k for k in range(t + 1))
        count = (np.maximum(average, n) if self.o.damping else average) + 3 * self.o.damping + self.absolute
        U = (self.sums[1] / count)[:, None] * gradient @ self.G_inverse
        if not self.o.normalize:
            return U
        U /= np.sqrt(np.maximum(1, self.c / np.maximum(np.maximum(average, n), 1e-300)))[:, None]
        lengths = np.linalg.norm(U, axis=1)
        cap = 2 * np.sqrt(np.average(lengths**2, weights=n))
        self.capped += np.sum(lengths > cap)
        U *= (cap / np.maximum(lengths, cap))[:, None]
        return U / np.sqrt(np.average(np.mean(U**2, axis=1), weights=n))

    def scale(self):
        return self.o.table_scale


class Fallback(Dense):
    def observe(self):
        pass

    invert = observe

    def step(self, gradient, _, W, __):
        self.average(gradient**2)
        r = np.sqrt(self.sums[0]) if self.o.normalize else self.sums[0]
        U = gradient / (r + 0.1 * self.o.damping * r.mean() + self.o.absolute_damping)
        return U / rms(U) * np.clip(rms(W), len(W) ** -0.5, 1) if self.o.normalize else U


def train(blocks, weights, model, batches, rate, o):
    """Yields the weights after each step. `model` gives, by block, gradients, rows and a table's lookups."""
    m = dict.fromkeys(blocks, 0)
    for t, batch in enumerate(batches):
        gradients, rows, lookups = model(weights, batch)
        for name, block in blocks.items():
            if is_due(t, o.update_every):
                block.observe(*rows[name])
            if is_due(t, o.invert_every):
                block.invert()
            W, n = weights[name], lookups.get(name)
            D = U = block.step(gradients[name], t, W, n)
            if block.has_momentum:
                m[name] = o.momentum * m[name] + (1 - o.momentum) * U
                D = o.momentum * m[name] + (1 - o.momentum) * U
            decaying = W if n is None else W * (n > 0)[:, None]
            weights = weights | {name: W - rate(t) * (block.scale() * D + o.weight_decay * decaying)}
        yield weights
