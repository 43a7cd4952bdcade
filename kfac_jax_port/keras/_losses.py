"""Marking Keras's usual losses with their distributions, as `losses` marks optax's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from kfac_jax_port._tracing import marks


@contextlib.contextmanager
def marked() -> Iterator[None]:
    """Marks Keras's usual losses while it lasts, including those that a `compute_loss` calls."""
    wrapper: Any = keras.losses.MeanSquaredError.__base__  # of every loss that is made from a function
    plain = wrapper.call

    def call(loss: Any, y_true: Any, y_pred: Any) -> Any:
        twin: Any = object.__new__(type(loss))  # `copy` would save and load it, which a user's may not bear
        vars(twin).update(vars(loss))
        twin.fn = next((ours for theirs, ours in _marked() if loss.fn is theirs), loss.fn)
        return plain(twin, y_true, y_pred)

    wrapper.call = call
    try:
        yield
    finally:
        wrapper.call = plain


def _marked() -> list[tuple[Any, Any]]:
    return [
        (keras.losses.mean_squared_error, _squared),
        (keras.losses.binary_crossentropy, _binary),
        (keras.losses.categorical_crossentropy, _categorical),
        (keras.losses.sparse_categorical_crossentropy, _sparse),
    ]


# Keras's mean over an example's outputs is a weighting, so it must follow the mark.
def _squared(y_true: Any, y_pred: Any) -> jax.Array:
    return marks.elementwise((y_true - y_pred) ** 2, y_pred, 2, "normal").mean(-1)


def _binary(y_true: Any, y_pred: Any, from_logits: bool = False, axis: int = -1, **options: Any) -> jax.Array:
    logits = y_pred if from_logits else jax.scipy.special.logit(_clipped(y_pred))
    loss = keras.losses.binary_crossentropy(y_true[..., None], logits[..., None], True, **options)
    return marks.elementwise(loss, logits, 1, "bernoulli").mean(axis)


def _categorical(
    y_true: Any, y_pred: Any, from_logits: bool = False, label_smoothing: float = 0.0, axis: int = -1
) -> jax.Array:
    logits = y_pred if from_logits else jnp.log(_clipped(y_pred))
    loss = keras.losses.categorical_crossentropy(y_true, logits, True, label_smoothing, axis)
    total = (1 - label_smoothing) * y_true.sum(axis) + label_smoothing  # which the curvature grows with
    return marks.categorical(loss, logits, axis, total)


def _sparse(y_true: Any, y_pred: Any, from_logits: bool = False, axis: int = -1, **options: Any) -> jax.Array:
    logits = y_pred if from_logits else jnp.log(_clipped(y_pred))
    loss = keras.losses.sparse_categorical_crossentropy(y_true, logits, True, axis=axis, **options)
    result = marks.categorical(loss, logits, axis, jnp.ones_like(loss))
    set_keras_mask(result, get_keras_mask(loss))  # of `ignore_class`
    return result


def _clipped(chances: jax.Array) -> jax.Array:
    """Keeps probabilities as far from 0 and 1 as Keras's losses do."""
    return jnp.clip(chances, keras.config.epsilon(), 1 - keras.config.epsilon())
