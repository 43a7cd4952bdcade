"""The update of docs/method.md in plain NumPy. It shares no code and no constant with the library.

Each block is a matrix of inputs × outputs. `observe` takes rows `a` and `g`, and `step` the gradient.
Single letters are that page's symbols, and `o` holds the options. `train` runs the stages in order.
"""

import numpy as np

DEFAULTS = {"damping": 1.0, "absolute_damping": 0.0, "normalize": True, "decay": 0.8}
DEFAULTS |= {"update_every": 32, "invert_every": 32, "momentum": 0.6, "weight_decay": 0.0, "table_scale": 1.5}
DEFAULTS |= {"orthogonalize": True, "decay_idle_rows": True, "steps_per_epoch": None}


def is_due(t, every, p=1):
    return t < p or t % min(every, 2 ** int(np.log2(t / p))) == 0


def mean(factor):
    return np.trace(factor) / len(factor)


def rms(array):
    return np.sqrt(np.mean(array**2))


def damped(factor, share):
    return factor + share * mean(factor) * np.eye(len(factor))


def root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values) @ vectors.T


def diagonal(statistic):
    return np.diag(statistic) if np.ndim(statistic) == 2 else np.atleast_1d(statistic)


def orthogonalized(whitened, gram):
    """Each eigenvector of the Gram matrix is lifted as the manual's polynomial lifts its singular value."""
    values, vectors = np.linalg.eigh(gram / np.trace(gram))
    x = start = np.sqrt(np.maximum(values, 1e-30))
    for _ in range(2):
        x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
    lift = vectors * (x / start) @ vectors.T
    return whitened @ lift if len(whitened) >= whitened.shape[1] else lift @ whitened


class Dense:
    """A kernel whose input depends on parameters. The other blocks override what differs from it."""

    has_momentum, momentum_first, reads_data = True, True, False
    sums, seen, at_refresh, m, stale = None, 0, 0, 0, False
    clips, restarts = 0, 0

    def __init__(self, options):
        self.o, self.means = options, {}
        self.alpha, self.gamma = (options.damping * x for x in ((0.1, 1) if options.normalize else (0.3, 3)))

    def running(self, name, value):
        share = max(20 / (self.t + 20), 0.001)
        self.means[name] = (1 - share) * self.means.get(name, 0) + share * value
        return self.means[name]

    def average(self, *fresh):
        self.seen += 1
        self.w = w = (1 - self.o.decay) / (1 - self.o.decay**self.seen)
        self.sums = [(1 - w) * old + w * new for old, new in zip(self.sums or fresh, fresh, strict=True)]

    def refresh(self, *fresh):
        pairs = [(diagonal(old), diagonal(new)) for old, new in zip(self.sums or fresh, fresh, strict=True)]
        fallen = any(new.sum() < old.sum() / 100 for old, new in pairs)
        if self.o.normalize and (
            fallen or (self.stale and any((new > 10 * old).any() for old, new in pairs))
        ):
            self.seen, self.restarts = 0, self.restarts + 1
        self.average(*fresh)

    def observe(self, a, g):
        self.refresh(a.T @ a, len(a), g.T @ g, abs(a - a.mean(0)).sum(0) * self.reads_data)

    def factors(self):
        return self.sums[0] / self.sums[1], self.sums[2]

    def feature_scales(self):
        squares, deviations = np.diag(self.sums[0]) / self.sums[1], self.sums[3] / self.sums[1]
        return np.minimum(np.maximum(10 * squares, deviations**2 <= 0.05 * squares), squares.mean())

    def invert(self):
        self.A, G = self.factors()
        self.D = np.diag(self.feature_scales()) if self.o.normalize else mean(self.A) * np.eye(len(self.A))
        self.s = np.sqrt(self.o.absolute_damping / (mean(self.A) * mean(G)))
        self.A_inverse = np.linalg.inv(self.A + (self.alpha + self.s) * self.D)
        self.G_inverse = np.linalg.inv(damped(G / mean(G) if self.o.normalize else G, self.gamma + self.s))

    def norm(self, gradient):
        return np.sqrt(np.diag(self.A_inverse) @ (gradient**2).sum(1))

    def judge(self, gradient):
        """Returns whether the factors from before this step's refresh are stale for `gradient`."""
        self.n, typical = self.norm(gradient), np.sqrt(self.means["norm"])
        self.stale = self.n > 10 * max(typical, self.at_refresh) or self.at_refresh > 30 * max(
            self.n, typical
        )
        return self.stale

    def clipped(self, gradient, refreshed):
        n = self.n if self.t else self.norm(gradient)
        limited = min(n, 30 * np.sqrt(self.means["norm"])) if self.t else n
        self.running("norm", limited**2)
        self.at_refresh, self.clips = n if refreshed else self.at_refresh, self.clips + (limited < n)
        self.gradient = gradient * limited / n
        return self.gradient

    def nesterov(self, value, beta):
        self.m = beta * self.m + (1 - beta) * value
        return beta * self.m + (1 - beta) * value

    def ratio(self, size):
        size *= np.sqrt(1 + self.h * self.momentum_first)
        return min(size / np.sqrt(self.running("size", size**2)), 10)

    def sized(self, U, A, trace, least=1):
        """`U` has the gradient's units over the input's squared; `trace` is that of the undamped `A`."""
        size = np.sqrt(np.trace(U.T @ A @ U) / U.shape[1])
        return U / size * self.ratio(size) * (1 if self.reads_data else min(np.sqrt(trace / least), 1))

    def textbook(self, gradient, *_):
        return self.A_inverse @ gradient @ self.G_inverse

    def step(self, M, *_):
        left, right, U = root(self.A_inverse), root(self.G_inverse), self.textbook(M)
        if self.o.orthogonalize:
            # The mean is whitened on one side as it is taken, and on the other as it is used.
            tall, unit = len(M) >= M.shape[1], mean(self.A)
            gram = self.running("gram", M.T @ self.A_inverse @ M if tall else M @ self.G_inverse @ M.T / unit)
            side = right if tall else left
            U = left @ orthogonalized(left @ M @ right, side @ gram @ side) @ right
        unseen = len(M) / (len(M) + self.sums[1] / self.w)
        return self.sized(U, self.A + unseen * self.D, np.trace(self.A))

    def scale(self):
        return 1

    def weight_decay(self, W):
        return self.o.weight_decay

    def input_size(self):
        return 1 if self.reads_data else np.sqrt(mean(self.A))

    def under_schedule(self):
        return 2 * np.clip(self.input_size(), 0.1, 1)


class FirstLayer(Dense):
    """A kernel whose input is data."""

    reads_data = True


class LoneScale(Dense):
    """An elementwise scale that belongs to no kernel, as a matrix of one row."""

    def invert(self):
        G, self.A_inverse = self.sums[2], np.eye(1)
        scales = self.feature_scales() / mean(self.factors()[0]) if self.o.normalize else np.ones(len(G))
        inverse = np.linalg.inv(G + np.diag(self.gamma * scales * mean(G) + self.o.absolute_damping))
        self.G_inverse = inverse * (mean(G) if self.o.normalize else 1)

    def multipliers(self):
        return np.maximum(np.diag(self.factors()[0]), 0.1 * self.feature_scales())

    def norm(self, gradient):
        return np.sqrt(np.sum(gradient**2 / self.multipliers()))

    def step(self, M, *_):
        unit = mean(self.factors()[0])
        U = M @ self.G_inverse / unit
        size = np.sqrt(np.mean(U**2 * self.multipliers()))
        return U / size * self.ratio(size) * min(np.sqrt(unit), 1)

    def input_size(self):
        return np.sqrt(mean(self.factors()[0]))

    def scale(self):
        return 0.2 if self.o.normalize else 1


class TiedTable(Dense):
    """A table that is also the decoder, and is oriented as that. Index 1 is the decoder, 2 the lookup."""

    momentum_first = False

    def observe(self, a1, g1, a2, g2):
        self.refresh(a1.T @ a1, len(a1), np.diag((g1**2).sum(0)), a2.T @ a2, len(a2), g2.T @ g2)

    def factors(self):
        (A1, G1), A2, G2 = super().factors(), self.sums[3] / self.sums[4], self.sums[5]
        A = A1 * np.trace(G1) + G2 * np.trace(A2)
        return A / np.trace(A), G1 * np.trace(A1) + A2 * np.trace(G2)

    def feature_scales(self):
        return np.full(len(self.A), mean(self.A))

    def step(self, gradient, *_):
        A1 = self.sums[0] / self.sums[1]
        return self.sized(self.textbook(gradient) / np.trace(A1), A1, np.trace(A1))

    def input_size(self):
        return np.sqrt(mean(self.sums[0] / self.sums[1]))

    def scale(self):
        return self.o.table_scale * (2 if self.o.normalize else 1)


class Table(Dense):
    """A table that is only looked up. `b` holds each row's lookups in the batch."""

    has_momentum = momentum_first = False
    c, lookups, v, moved, log_s, loss, pulls = 0, 0, 1, 0, 0, None, None

    def __init__(self, options):
        super().__init__(options)
        self.alpha, self.gamma = options.damping * 3, options.damping * (5 if options.normalize else 3)

    def observe(self, a, g, weights, losses):
        self.length = a.shape[1]
        typical = max(np.average(losses**0.25, weights=weights) ** 4 * weights.sum(), weights @ losses / 4)
        self.loss = typical if self.loss is None else min((self.loss + typical) / 2, 1.25 * self.loss)
        self.refresh(np.full((1, 1), len(a)), len(a), g.T @ g)

    def invert(self):
        rows, G = self.sums[1:]
        s = np.sqrt(self.o.absolute_damping * self.length / mean(G))
        self.G_inverse = np.linalg.inv(damped(G / mean(G) if self.o.normalize else G, self.gamma + s))
        self.damped = 1 + self.gamma + s
        self.absolute = s / self.length * rows

    def norm(self, gradient):
        return np.linalg.norm(gradient)

    def count(self, b):
        self.c = self.c + b
        self.usual = self.c / (self.t + 1)
        return (np.maximum(self.usual, b) if self.o.damping else self.usual) + self.alpha + self.absolute

    def textbook(self, gradient, _, b):
        return (self.sums[1] / self.count(b))[:, None] * gradient @ self.G_inverse

    def step(self, gradient, W, b):
        H, held, d, pace = gradient @ self.G_inverse, b > 0, W.shape[1], self.rate * self.o.table_scale
        each = (H**2).mean(1) / np.maximum(b, 1)
        e = self.running("e", np.average(each[held], weights=1 / b[held]))
        self.lookups = self.lookups + b
        share = np.maximum(b / (self.lookups + 9), 0.001)
        self.v = self.v + held * share * (np.minimum(each / e, 900 * np.maximum(self.v, 1)) - self.v)
        size = np.sqrt(np.maximum(e * np.maximum(self.v, 1), each / 900))

        epochs = max((self.t + 1) / (self.o.steps_per_epoch or np.inf), 1)
        repeated = min(epochs - 1, 1)
        memorizing = repeated / (1 + self.lookups / epochs / 1000)
        R = pace * np.sqrt(self.t + 16)
        slope = b.sum() * d * np.sqrt(e) * self.damped
        crowding = 1 + b / np.sqrt(np.maximum(self.v, 1)) / 30
        length = 1 / (
            np.sqrt(self.lookups + 3) / (R * (1 + 7 * memorizing))
            + slope * crowding / (self.loss * (1 + 2 * repeated))
        )
        U = (np.exp(self.log_s) * length / size)[:, None] * H
        part = np.minimum(b * epochs / np.maximum(self.lookups, 1), 1)
        forgotten = 1 - np.exp(-min(16 * R, 4) * memorizing * part)[:, None]

        a = -(U * self.moved).sum(1) / pace
        if a.any():
            square, share = a @ a + 0.1 * a.sum() ** 2, max(20 / (self.t + 20), 0.001)
            self.pulls = square if self.pulls is None else (1 - share) * self.pulls + share * square
            z = (1 - repeated) * a.sum() / np.sqrt(self.pulls)
            self.log_s = np.clip(self.log_s + 0.07 * z / np.sqrt(self.t + 4), 0, 1.5)
        self.moved = (1 - forgotten) * self.moved - U
        return (U + forgotten * W) / pace

    def under_schedule(self):
        return 1

    def scale(self):
        return self.o.table_scale


class Fallback(Dense):
    """A parameter in no known layer, which is divided by the root of its mean squared gradient."""

    def observe(self):
        pass

    invert = observe

    def input_size(self):
        return 1

    def norm(self, gradient):
        return np.linalg.norm(gradient)

    def judge(self, gradient):
        super().judge(gradient)
        return False

    def divided(self, gradient, by):
        return gradient / (by + 0.1 * self.o.damping * by.mean() + self.o.absolute_damping)

    def textbook(self, gradient, *_):
        self.average(gradient**2)
        return self.divided(gradient, self.sums[0])

    def step(self, M, W, _):
        U = self.divided(M, np.sqrt(self.running("squares", self.gradient**2)))
        return U / rms(U) * self.ratio(rms(U)) * self.size(W)

    def size(self, W):
        return np.clip(rms(W), len(W) ** -0.5, 1) if self.o.normalize else 1

    def weight_decay(self, W):
        return max(self.o.weight_decay * self.size(W), min(self.o.weight_decay, 0.1))


def grown(momentum, t):
    h = momentum / (1 - momentum) * np.sqrt(1 + t / 16)
    return min(max(momentum, 0.95), h / (1 + h))


def train(blocks, weights, model, batches, rate, o, is_schedule=False):
    """Yields the weights after each step. `model` gives, by block, gradients, rows and a table's lookups."""
    for t, batch in enumerate(batches):
        gradients, rows, lookups = model(weights, batch)
        stale = t > 0 and o.normalize and sum(x.judge(gradients[name]) for name, x in blocks.items())
        beta = grown(o.momentum, t)
        for name, block in blocks.items():
            block.t, block.h, block.rate = t, beta / (1 - beta), rate(t)
            if refreshed := stale or is_due(t, o.update_every):
                block.observe(*rows[name])
            if stale or is_due(t, o.invert_every):
                block.invert()
            W, b, first = weights[name], lookups.get(name), o.normalize and block.momentum_first
            if o.normalize:
                M = block.clipped(gradients[name], refreshed)
                D = block.step(block.nesterov(M, beta) if first else M, W, b)
            else:
                D = block.textbook(gradients[name], W, b)
            if block.has_momentum and not first:
                D = block.nesterov(D, o.momentum)
            decaying = W if b is None or o.decay_idle_rows else W * (b > 0)[:, None]
            step = block.scale() * (block.under_schedule() if is_schedule else 1) * D
            step = step + block.weight_decay(W) * decaying
            weights = weights | {name: W - rate(t) * step}
        yield weights
