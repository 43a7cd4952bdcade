"""Timing training steps side by side."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

import kfac_jax_port as kj

Turn = Callable[[], float]  # runs some steps, and gives the seconds of one


def training_step(tx: optax.GradientTransformation, loss_fn: Callable[..., Any], sparse: bool) -> Any:
    """The jitted step `(params, state, batch) -> (params, state)`, with donation."""
    value_and_grad: Any = kj.sparse_value_and_grad if sparse else jax.value_and_grad

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        grads = value_and_grad(loss_fn)(params, batch)[1]
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


class Training:
    """A run that goes on for one pass over `batches` each time that it is called.

    With `offload`, the parameters that are NumPy's stay on the host.
    """

    def __init__(
        self,
        tx: Any,
        loss_fn: Callable[..., Any],
        params: Any,
        batches: Sequence[Any],
        sparse: bool,
        offload: bool = False,
    ) -> None:
        self.params, self.batches, step = params, batches, training_step(tx, loss_fn, sparse)
        if offload:
            self.state, self.step = (
                kj.offload(tx.init)(params),
                kj.offload(step, (0, 1)),
            )
        else:
            self.state = tx.init(params)
            self.step = step.lower(params, self.state, batches[0]).compile()

    def __call__(self) -> float:
        start = time.perf_counter()
        for batch in self.batches:
            self.params, self.state = self.step(self.params, self.state, batch)
        jax.block_until_ready((self.params, self.state))
        return (time.perf_counter() - start) / len(self.batches)


def by_turns(runs: Mapping[Any, Turn], rounds: int = 7) -> dict[Any, float]:
    """Each run's median, after a round that does not count. Turns spread the noise evenly."""
    seconds = np.array([[run() for run in runs.values()] for _ in range(rounds + 1)])
    return dict(zip(runs, np.median(seconds[1:], axis=0), strict=True))
