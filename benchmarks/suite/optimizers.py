"""The baselines, and the schedule that they follow. All numbers may be traced."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from benchmarks.suite.soap import scale_by_soap
from benchmarks.suite.task import Params, role

LABELS = {
    "adam": "Adam",
    "adagrad": "Adagrad",
    "muon": "Muon",
    "muon+adagrad": "Muon+Adagrad",
    "soap": "SOAP",
    "sgd": "SGD",
    "kfac": "K-FAC",
}
MOMENTUM = {
    "adam": 0.9,
    "muon": 0.95,
    "muon+adagrad": 0.95,
    "soap": 0.95,
    "sgd": 0.9,
}  # the usual ones; the others have none
_WARMUP = 5  # steps, where the length is unknown


def label(form: str) -> str:
    """For a reader: "lazy Adam" for "lazy adam"."""
    return " ".join(LABELS.get(word, word) for word in form.split())


class Setting(NamedTuple):
    """What is tuned. K-FAC has only `rate`, which is the `scale` of its schedule, and 1 untuned."""

    rate: Any
    table_scale: Any = 1.0  # the tables' rate over `rate`
    momentum: Any = 0.0
    beta2: Any = 0.999  # Adam's, also where it serves Muon or SOAP
    decoder_scale: Any = 1.0  # the decoder's rate over `rate`
    weight_decay: Any = 0.0  # times `rate`, for the tables and the decoder too

    @classmethod
    def of(cls, optimizer: str, values: dict[str, Any]) -> "Setting":
        """The fields that `values` has, and the optimizer's usual ones for the rest."""
        usual = {"momentum": MOMENTUM.get(optimizer, 0.0)}
        return cls(**usual | {name: values[name] for name in cls._fields if name in values})


def schedule(rate: ArrayLike, steps: ArrayLike | None) -> optax.Schedule:
    """A linear rise over 5% of the steps, then a linear fall; or for no known length, a rise alone."""
    if steps is None:
        return lambda count: rate * jnp.minimum((count + 1) / _WARMUP, 1)
    warmup = jnp.maximum(1.0, jnp.round(0.05 * steps))
    return lambda count: rate * jnp.minimum((count + 1) / warmup, (steps - count) / (steps - warmup + 1))


def _input_axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> int:
    """How many leading axes of a kernel are inputs, as attention's kernels have three. 0 if it is none."""
    *_, layer, name = ("/" + jax.tree_util.keystr(path, simple=True, separator="/")).split("/")
    return 0 if name != "kernel" else leaf.ndim - 1 if layer == "out" else 1


def _adam(setting: Setting) -> optax.GradientTransformation:
    return optax.scale_by_adam(setting.momentum, setting.beta2)


def _adagrad(_: Setting) -> optax.GradientTransformation:
    # optax's accumulator of 0.1 and eps of 1e-7 dwarf a rare row's squared gradient, and leave plain SGD.
    return optax.scale_by_rss(initial_accumulator_value=0.0, eps=1e-10)


def _beside(setting: Setting) -> optax.GradientTransformation:
    """The Adam of all that Muon or SOAP leaves out shares its momentum, up to Adam's usual one."""
    return _adam(setting._replace(momentum=jnp.minimum(setting.momentum, MOMENTUM["adam"])))


def _muon(setting: Setting) -> optax.GradientTransformation:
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
    def as_matrix(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        inputs = 1 if role(path) == "table" else _input_axes(path, leaf)
        return leaf.reshape(math.prod(leaf.shape[:inputs]), -1) if inputs else leaf.ravel()

    return scale_by_soap(setting.momentum, setting.beta2, as_matrix)


_DIRECTIONS: dict[str, Callable[[Setting], optax.GradientTransformation]] = {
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
    """The optimizer `name`, with a rate of their own for the tables and the decoder."""
    # Muon's authors advise this. SOAP diverges on idle rows, whose two moments a new basis sets at odds.
    by_optimizer: dict[str, Any] = {
        "muon": {"table": _beside, "decoder": _beside},
        "muon+adagrad": {"table": _adagrad, "decoder": _beside},
        "soap": {"table": _beside} if large_tables else {},
    }
    others = by_optimizer.get(name, {})

    def part(role: str, scale: Any) -> optax.GradientTransformation:
        rate = setting.rate * scale
        direction = others.get(role, _DIRECTIONS[name])
        decay = optax.add_decayed_weights(setting.weight_decay / scale) if decays else optax.identity()
        return optax.chain(direction(setting), decay, optax.scale_by_learning_rate(schedule(rate, steps)))

    def roles(params: Params) -> Params:
        return jax.tree.map_with_path(lambda path, _: role(path), params)

    scales = {"table": setting.table_scale, "decoder": setting.decoder_scale, "other": 1.0}
    return optax.partition({role: part(role, scale) for role, scale in scales.items()}, roles)
