"""Getting `batch=` through optax's wrappers."""

from typing import Any

import optax


def with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    """optax's `with_extra_args_support` goes by the type, and so drops those meant for a `MultiSteps`."""
    if isinstance(getattr(tx.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)
