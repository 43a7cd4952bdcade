"""The baselines that K-FAC is compared with, their tuned `Setting`, and the schedule that they follow.

`benchmarks.suite.runner` builds them inside a jitted step, so every hyperparameter may be a traced value.
A baseline has three rates: for tables, for the decoder, and for the rest. `task.role` says which is which.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from benchmarks.pytrees import Params, PyTree
from benchmarks.suite.soap import scale_by_soap
from benchmarks.suite.task import role

LABELS = {  # every optimizer's name, and how a report spells it
    "adam": "Adam",
    "adagrad": "Adagrad",
    "muon": "Muon",
    "muon+adagrad": "Muon+Adagrad",
    "soap": "SOAP",
    "sgd": "SGD",
    "kfac": "K-FAC",
}
MOMENTUM = {  # the usual momentum of each optimizer that has one
    "adam": 0.9,
    "muon": 0.95,
    "muon+adagrad": 0.95,
    "soap": 0.95,
    "sgd": 0.9,
}
ADAGRAD_EPS = 1e-10  # inside the root
_WARMUP = 5  # steps, where the length is unknown


class Setting(NamedTuple):
    """The hyperparameters that are tuned. Each is a float, or a traced scalar inside a step.

    Attributes:
        rate: The peak learning rate. For K-FAC, which has no other field, it is the `scale` of `kj.schedule`.
        table_scale: The tables' rate over `rate`.
        momentum: The decay of the gradient's running mean.
        beta2: Adam's decay of the mean square, also where Adam serves Muon or SOAP.
        decoder_scale: The decoder's rate over `rate`.
        weight_decay: Each step shrinks all parameters by this times `rate`, the tables and the decoder too.
    """

    rate: Any
    table_scale: Any = 1.0
    momentum: Any = 0.0
    beta2: Any = 0.999
    decoder_scale: Any = 1.0
    weight_decay: Any = 0.0

    @classmethod
    def of(cls, optimizer: str, values: Mapping[str, Any]) -> "Setting":
        """Returns a setting with the fields in `values`, and the optimizer's usual ones for the rest."""
        usual = {"momentum": MOMENTUM.get(optimizer, 0.0)}
        return cls(**usual | {name: values[name] for name in cls._fields if name in values})


def schedule(rate: ArrayLike, steps: ArrayLike | None) -> optax.Schedule:
    """Returns a linear rise over 5% of `steps` and then a linear fall; if `steps` is None, a rise alone."""
    if steps is None:
        return lambda count: rate * jnp.minimum((count + 1) / _WARMUP, 1)
    warmup = jnp.maximum(1.0, jnp.round(0.05 * steps))
    return lambda count: rate * jnp.minimum((count + 1) / warmup, (steps - count) / (steps - warmup + 1))


def _input_axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> int:
    """Returns how many leading axes of a Flax kernel are inputs, or 0 if the leaf is no kernel.

    Attention's kernels have three axes, of which two are inputs in the layer named `out`.
    """
    *_, layer, name = ("/" + jax.tree_util.keystr(path, simple=True, separator="/")).split("/")
    if name != "kernel":
        return 0
    return leaf.ndim - 1 if layer == "out" else 1


def _adam(setting: Setting) -> optax.GradientTransformation:
    return optax.scale_by_adam(setting.momentum, setting.beta2)


def _adagrad(_: Setting) -> optax.GradientTransformation:
    # optax's accumulator of 0.1 and eps of 1e-7 dwarf a rare row's squared gradient, and leave plain SGD.
    return optax.scale_by_rss(initial_accumulator_value=0.0, eps=ADAGRAD_EPS)


def _companion_adam(setting: Setting) -> optax.GradientTransformation:
    """Returns the Adam for what Muon or SOAP leaves out. It shares their momentum, up to Adam's usual one."""
    return _adam(setting._replace(momentum=jnp.minimum(setting.momentum, MOMENTUM["adam"])))


def _muon(setting: Setting) -> optax.GradientTransformation:
    """Returns optax's Muon on the kernels, with its built-in Adam on all other parameters."""

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if not (inputs := _input_axes(path, leaf)):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, leaf.ndim)))

    # Steps of Adam's size let one rate serve the kernels and the biases. The rate -1 leaves the direction.
    return optax.contrib.muon(
        -1.0,
        beta=setting.momentum,
        adam_b1=jnp.minimum(setting.momentum, MOMENTUM["adam"]),
        adam_b2=setting.beta2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )


def _soap(setting: Setting) -> optax.GradientTransformation:
    """Returns SOAP, which sees each table and kernel as a matrix, and any other parameter as a vector."""

    def as_matrix(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        inputs = 1 if role(path) == "table" else _input_axes(path, leaf)
        return leaf.reshape(math.prod(leaf.shape[:inputs]), -1) if inputs else leaf.ravel()

    return scale_by_soap(setting.momentum, setting.beta2, as_matrix)


_Direction = Callable[[Setting], optax.GradientTransformation]  # an optimizer without its rate and decay
_DIRECTIONS: dict[str, _Direction] = {
    "adam": _adam,
    "adagrad": _adagrad,
    "muon": _muon,
    "muon+adagrad": _muon,
    "soap": _soap,
    "sgd": lambda setting: optax.trace(setting.momentum, nesterov=True),
}


def baseline(
    name: str,
    setting: Setting,
    steps: ArrayLike | None,
    decays: bool = False,
    large_tables: bool = False,
) -> optax.GradientTransformation:
    """Returns the whole optimizer `name`, with separate rates for the tables and the decoder.

    Args:
        name: A key of `LABELS`, other than "kfac".
        setting: Its hyperparameters.
        steps: The run's length, or None if that is unknown.
        decays: Whether `setting.weight_decay` is applied.
        large_tables: Whether a batch leaves most rows of the tables out. SOAP then leaves them to Adam.
    """
    # Muon's authors advise leaving these out. SOAP diverges on rows that no batch looks up, whose two
    # moments a new basis sets at odds.
    exceptions: dict[str, dict[str, _Direction]] = {
        "muon": {"table": _companion_adam, "decoder": _companion_adam},
        "muon+adagrad": {"table": _adagrad, "decoder": _companion_adam},
        "soap": {"table": _companion_adam} if large_tables else {},
    }
    direction_by_role = exceptions.get(name, {})

    def part(role: str, scale: ArrayLike) -> optax.GradientTransformation:
        rate = setting.rate * scale
        direction = direction_by_role.get(role, _DIRECTIONS[name])
        decay = optax.add_decayed_weights(setting.weight_decay / scale) if decays else optax.identity()
        return optax.chain(direction(setting), decay, optax.scale_by_learning_rate(schedule(rate, steps)))

    def roles(params: Params) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: role(path), params)

    scales = {"table": setting.table_scale, "decoder": setting.decoder_scale, "other": 1.0}
    return optax.partition({role: part(role, scale) for role, scale in scales.items()}, roles)
