"""Keeping the values of the options out of the compiled step, so that JAX's cache serves every setting.

The state cannot hold them: a restored checkpoint would then overrule the rate that the program asks for.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._optimizer.descent import Descent
from kfac_jax_port._optimizer.rates import Schedule
from kfac_jax_port._rules.context import Options

_NAMES = (
    ("damping", "absolute_damping", "decay"),
    ("learning_rate", "momentum", "weight_decay", "table_scale", "steps_per_epoch"),
)
_LENGTH = 260  # JAX makes an argument of a constant of over 1,024 bytes


def _values(options: Options, descent: Descent) -> list[list[Any]]:
    """A `Schedule` is a pytree, so its numbers are leaves of this. Any other schedule is one leaf."""
    return [
        [getattr(own, name) for name in names] for own, names in zip((options, descent), _NAMES, strict=True)
    ]


def _flatten(options: Options, descent: Descent) -> tuple[list[Any], Any]:
    return jax.tree.flatten(_values(options, descent), lambda x: callable(x) and not isinstance(x, Schedule))


def as_array(options: Options, descent: Descent) -> np.ndarray:
    """The options that are plain numbers."""
    return np.resize([float(x) if _is_number(x) else 0.0 for x in _flatten(options, descent)[0]], _LENGTH)


def from_array(array: jax.Array, options: Options, descent: Descent, dtype: Any) -> tuple[Options, Descent]:
    """With all of those options as scalars of `dtype`, which are read from `array` where it has them."""

    def scalar(value: Any, number: jax.Array) -> Any:
        return value if callable(value) else number if _is_number(value) else jnp.asarray(value, dtype)

    leaves, structure = _flatten(options, descent)
    values = structure.unflatten(map(scalar, leaves, jnp.unstack(array[: len(leaves)].astype(dtype))))
    first, second = (dict(zip(*pair, strict=True)) for pair in zip(_NAMES, values, strict=True))
    return dataclasses.replace(options, **first), dataclasses.replace(descent, **second)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray)
