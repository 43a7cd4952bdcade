"""Keeping the values of the options out of the compiled step, so that JAX's cache serves every setting.

The state cannot hold them: a restored checkpoint would then overrule the rate that the program asks for.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._optimizer.descent import Descent
from kfac_jax_port._rules.context import Options

_NAMES = (
    ("damping", "absolute_damping", "decay"),
    ("learning_rate", "momentum", "weight_decay", "table_scale"),
)
_LENGTH = 260  # JAX makes an argument of a constant of over 1,024 bytes


def as_array(options: Options, descent: Descent) -> np.ndarray:
    """The options that are plain numbers."""
    values = [
        getattr(own, name) for own, names in zip((options, descent), _NAMES, strict=True) for name in names
    ]
    return np.resize([float(x) if _is_number(x) else 0.0 for x in values], _LENGTH)


def from_array(array: jax.Array, options: Options, descent: Descent, dtype: Any) -> tuple[Options, Descent]:
    """With all of those options as scalars of `dtype`, which are read from `array` where it has them."""
    numbers = iter(jnp.unstack(array[: sum(map(len, _NAMES))].astype(dtype)))

    def scalar(value: Any, number: jax.Array) -> Any:
        if value is None or callable(value):
            return value
        return number if _is_number(value) else jnp.asarray(value, dtype)

    def filled(own: Any, names: tuple[str, ...]) -> Any:
        return dataclasses.replace(own, **{name: scalar(getattr(own, name), next(numbers)) for name in names})

    return filled(options, _NAMES[0]), filled(descent, _NAMES[1])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray)
