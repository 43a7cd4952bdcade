"""The options that define the objective, and the record of them that factors carry."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Record = dict[str, Any]
# Every array of a record has two axes and a height that devices divide, so one sharding suits all leaves.
_COPIES = 192


class Objective(NamedTuple):
    """The weights are scalars or vectors. In what a problem states, None leaves an option to the factors."""

    unobserved_weight: Any = None
    regularization: Any = None
    frequency_exponent: Any = None
    row_weights: Any = None
    col_weights: Any = None

    @property
    def transposed(self) -> "Objective":
        return self._replace(row_weights=self.col_weights, col_weights=self.row_weights)

    def over(self, other: "Objective") -> "Objective":
        """These options, and `other`'s where they are None."""
        return Objective(*(b if a is None else a for a, b in zip(self, other, strict=True)))


DEFAULTS = Objective(0.05, 2.0, 0.0, 1.0, 1.0)


def blank_record(heights: tuple[int, int], dtype: Any) -> Record:
    """For factors that are not fitted yet. It has the shapes of any later record, so loops can carry it.

    A row of `options` is a unit and then an `Objective`, with each vector's mean. The unit is 1 once the
    record is written. All is read relative to it, so scaling or averaging whole trees changes no option.
    """
    shapes = {"options": (_COPIES, 6), "row_weights": (heights[0], 1), "col_weights": (heights[1], 1)}
    return {name: np.zeros(shape, jnp.promote_types(dtype, "float32")) for name, shape in shapes.items()}


def read(record: Record | None, sizes: tuple[int | None, int | None], unfitted: Objective) -> Objective:
    """The recorded objective for a matrix of these sizes, or `unfitted` if the record is blank.

    New rows and columns get the mean weight. A size of None says that all are new.
    """
    if record is None:
        return DEFAULTS
    record = {name: x.astype(jnp.promote_types(x.dtype, "float32")) for name, x in record.items()}
    blank = record["options"][0, 0] == 0
    unit = record["options"][0, 0] + blank
    found = list(jnp.where(blank, jnp.asarray(unfitted), record["options"][0, 1:] / unit))
    for index, name, size in (3, "row_weights", sizes[0]), (4, "col_weights", sizes[1]):
        if size is not None:
            weights = _filled(record[name][:size, 0] / unit, size, found[index], jnp)
            found[index] = jnp.where(blank, found[index], weights)
    return Objective(*found)


def read_on_host(record: Record | None, ids: tuple[Any, Any]) -> Objective | None:
    """`read` in a few calls of NumPy, with the weights of these ids alone. None if the record is blank."""
    if record is None:
        return DEFAULTS
    unit, *options = np.asarray(record["options"])[0].tolist()
    if not unit:
        return None
    found = [option / unit for option in options]
    for index, name, wanted in (3, "row_weights", ids[0]), (4, "col_weights", ids[1]):
        if wanted is not None:
            weights = np.asarray(record[name]).take(wanted, mode="clip").astype(np.float64) / unit
            found[index] = np.where(wanted < len(record[name]), weights, found[index])
    return Objective(*found)


def written(record: Record, objective: Objective) -> Record:
    """A record of the same shapes that holds `objective`."""
    means = [_mean(jnp.asarray(option)) for option in objective]
    new = {"options": jnp.stack([jnp.ones(()), *means])}
    for name, mean in ("row_weights", means[3]), ("col_weights", means[4]):
        weights, height = jnp.atleast_1d(getattr(objective, name)), len(record[name])
        new[name] = _filled(weights[:height], height, mean, jnp)[:, None]
    return {name: jnp.broadcast_to(new[name], old.shape).astype(old.dtype) for name, old in record.items()}


def grown_record(record: Record, heights: tuple[int, int]) -> Record:
    """New rows and columns get the mean weight."""
    arrays = {name: np.asarray(array) for name, array in record.items()}
    for name, height, mean in zip(
        ("row_weights", "col_weights"), heights, arrays["options"][0, 4:], strict=True
    ):
        arrays[name] = _filled(arrays[name][:height, 0], height, mean, np)[:, None]
    return arrays


def _mean(weights: jax.Array) -> jax.Array:
    """Exact if all are equal."""
    return weights.min() + (weights - weights.min()).mean()


def _filled(weights: Any, size: int, value: Any, xp: Any) -> Any:
    return xp.concatenate([weights, xp.full(size - len(weights), value, weights.dtype)])
