"""The primitive by which a loss tells the optimizer its distribution."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

Distribution = Literal["normal", "bernoulli", "categorical"]

# A primitive, because a name or a custom derivative would lose the class axis under `vmap`.
mark_p = Primitive("kfac_loss")


def mark(loss: jax.Array, prediction: jax.Array, scale: jax.Array, distribution: Distribution) -> jax.Array:
    """Returns `loss`, marked as `scale` times a negative log-likelihood with parameter `prediction`.

    `scale` has the shape of `loss`. So has `prediction`, plus a last axis of classes if categorical.
    """
    return mark_p.bind(loss, prediction, scale, distribution=distribution)


def elementwise(
    loss: ArrayLike, prediction: ArrayLike, scale: float, distribution: Distribution
) -> jax.Array:
    """`mark` for a loss with a term for each prediction."""
    loss = jnp.asarray(loss)
    if jnp.iscomplexobj(loss):  # no likelihood
        return loss
    if jnp.shape(prediction) != loss.shape:
        prediction = prediction + jnp.zeros_like(loss)
    return mark(loss, jnp.asarray(prediction), jnp.full_like(loss, scale), distribution)


def categorical(
    loss: jax.Array, logits: ArrayLike, axis: Any, scale: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """`mark` for classes along `axis`, which may be several or None for all. `mask` leaves some out."""
    logits = jnp.asarray(logits) if mask is None else jnp.where(mask, logits, -jnp.inf)
    axes = tuple(range(logits.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    classes = math.prod(logits.shape[index] for index in axes)
    logits = jnp.moveaxis(logits, axes, range(-len(axes), 0))
    logits = logits.reshape(*logits.shape[: logits.ndim - len(axes)], classes)
    if logits.shape[:-1] != loss.shape:
        logits = jnp.broadcast_to(logits, (*loss.shape, classes))
    return mark(loss, logits, scale, "categorical")


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return mark_p.bind(*primals, **params), tangents[0]


def _batch(args: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    moved = [batching.bdim_at_front(arg, axis, size) for arg, axis in zip(args, axes, strict=True)]
    return mark_p.bind(*moved, **params), 0


mark_p.def_impl(lambda loss, *_, **__: loss)
mark_p.def_abstract_eval(lambda loss, *_, **__: loss)
mlir.register_lowering(mark_p, lambda _, loss, *__, **___: [loss])
ad.primitive_jvps[mark_p] = _jvp
batching.primitive_batchers[mark_p] = _batch
