"""Gradients that are row-sparse for tables."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows import RowSparse, unchecked, with_entry_count
from kfac_jax_port._tracing.boundary import too_wide
from kfac_jax_port._tracing.evaluate import evaluate, zeros_for
from kfac_jax_port._tracing.follow import find_uses
from kfac_jax_port._tracing.linear import times
from kfac_jax_port._tracing.program import Program, Value, trace, upstream
from kfac_jax_port._tracing.uses import Linear, Lookup, Opaque, Use
from kfac_jax_port._tracing.views import Folding
from kfac_jax_port._trees import PyTree, Split, crosses_jit, is_array, named, replace


def why_dense(parameter: Value, uses: Sequence[Use]) -> str | None:
    """Why a parameter's gradient is not row-sparse, or None if it is."""
    for use in uses:
        if isinstance(use, Opaque):
            return f"a penalty or another operation reads all of it ({use.reason})"
        if isinstance(use, Linear):
            return f"it is also used as a {use.kind} layer"
        if use.kind == "position":
            return "it is added without a lookup"
        if use.folding != Folding.by_rows(parameter.shape):
            return "it is not looked up along its first axis alone"
    return None if uses else "it is not used"


def sparse_value_and_grad(
    loss_fn: Callable[..., Any], has_aux: bool = False, *, axis_name: Hashable | None = None
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but a table that is only looked up gets a `RowSparse` gradient.

    The work then follows the batch and not the vocabulary. Other parameters get dense gradients, and
    `describe` says why a table does: it is penalized as a whole, tied to a decoder, added without a lookup,
    looked up along another axis than its first, or passed through something that is no layer. Integer
    parameters get zeros.

    Ids mean what they do in `jax.grad`. `table[ids]` wraps −1. For an id past the end it reads the last row,
    but moves and counts none, unless `mode="clip"`. A lookup of no ids gives an empty `RowSparse`.

    JAX cuts an id to its low 32 bits in `jnp.asarray` and at your own `jit`, so 2³² + 1 reads row 1. Hash or
    renumber such ids in NumPy, or set `jax_enable_x64`. Where such a NumPy array reaches this library whole,
    as in the batch of `fisher` or of an update outside `jit`, a loss that reads it is refused.

    On a CPU, JAX 0.10 copies a bfloat16 table at each step. Store float32, and set the layer's `dtype`.

    Args:
        loss_fn: A function with a scalar result, differentiated in its first argument. It is
            traced, as under `jit`, so it cannot branch in Python on an array's values.
        has_aux: Whether it returns `(loss, aux)`.
        axis_name: Inside `shard_map` or `pmap`, the axis that splits the batch. The loss and the
            gradients are then the means over that axis.

    Examples:
        >>> loss_fn = lambda table, ids: table[ids].sum()
        >>> loss, grad = sparse_value_and_grad(loss_fn)(jnp.ones((1000, 2)), jnp.array([7, 9]))
        >>> grad.ids.tolist(), grad.rows.shape
        ([7, 9], (2, 2))
    """

    def call(params: PyTree, rest: Split) -> Any:
        args, kwargs = rest.join()
        return loss_fn(params, *args, **kwargs)

    @functools.wraps(loss_fn)
    @with_default_promotion
    def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        rest = Split.of((args, kwargs), _is_traced)
        program = trace(call, params, rest, has_aux, axis_name)
        check_data_parallel(program)
        loss, aux, grads = _differentiate(program)
        for name, leaf in named(params).items():
            if name not in grads:
                grads[name] = jnp.zeros_like(leaf) if is_array(leaf) else None
        return (loss, aux) if has_aux else loss, replace(params, grads)

    return value_and_grad


def _is_traced(argument: Any) -> bool:
    """Python numbers stay concrete, as in `jax.value_and_grad`. So do integers that tracing would cut."""
    return crosses_jit(argument) and not isinstance(argument, float) and not too_wide(argument)


def check_data_parallel(program: Program) -> None:
    """Inside `shard_map` the batch may differ between devices, given the axis, but no parameter."""
    axes = set(placement.axis_names(program.axis_name))
    shared = set()
    for name, value in program.params.items():
        shared |= (varying := value.aval.manual_axis_type.varying)
        if varying & axes:
            raise ValueError(
                f"Parameter {name!r} is split over the shard_map axis {program.axis_name!r}, which splits "
                "the batch. Replicate it, or shard it under plain `jit` instead of `shard_map`."
            )
    for value in program.body.inputs:
        if missing := value.aval.manual_axis_type.varying - axes - shared:
            raise ValueError(
                f"The batch is split over the shard_map axes {sorted(map(str, missing))}, so each device "
                "sees a part of it. Pass that as `axis_name=`."
            )


@jax.jit
def _in_range(ids: jax.Array, rows: jax.Array, length: int) -> jax.Array:
    """Under `jit`, all tables of one width share a trace."""
    return jnp.where(ids[:, None] < length, rows, 0)


def _differentiate(program: Program) -> tuple[jax.Array, Any, dict[str, Any]]:
    useful, axis_name = upstream([program.loss]), program.axis_name
    tables: dict[str, list[Lookup]] = {
        name: [use for use in uses if isinstance(use, Lookup) and use.output in useful]
        for name, uses in find_uses(program).items()
        if why_dense(program.params[name], uses) is None
    }
    lookups = [use for uses in tables.values() for use in uses]
    dense = {name: value for name, value in program.params.items() if name not in tables}
    probed = list(dict.fromkeys(use.output for use in lookups))
    tapped = [value for use in lookups for value in (*use.operands, *use.gradient_operands)]

    def run(weights: list[Any], probes: list[Any]) -> tuple[jax.Array, tuple[list[Any], list[Any]]]:
        arguments = program.arguments | dict(zip(dense.values(), weights, strict=True))
        moved = dataclasses.replace(program, arguments=arguments, differentiated=frozenset(dense.values()))
        wanted = [*program.body.outputs, *tapped]
        taps = evaluate(moved, wanted, dict(zip(probed, probes, strict=True)), effects=True)
        loss, *aux = (taps[value] for value in program.body.outputs)
        return times(loss, placement.share_of_mean(loss, axis_name)), (aux, [taps[value] for value in tapped])

    weights = [program.arguments[value] for value in dense.values()]
    (loss, (aux, taps)), (dense_grads, cotangents) = jax.value_and_grad(run, (0, 1), has_aux=True)(
        weights, zeros_for(probed)
    )
    grads: dict[str, Any] = dict(zip(dense, placement.sum_across(dense_grads, axis_name), strict=True))

    def rows_of(taps: list[Any], cotangents: list[Any]) -> dict[str, RowSparse]:
        values, at = dict(zip(tapped, taps, strict=True)), dict(zip(probed, cotangents, strict=True))
        result = {}
        for name, uses in tables.items():
            aval = program.params[name].aval
            (length, *row), parts = aval.shape, []
            for use in uses:
                ids, rows = use.entries(values).ids, use.entry_gradients(values, at[use.output])
                rows = _in_range(ids, rows.astype(aval.dtype), length).reshape(len(ids), *row)
                parts.append(placement.concatenate_across((ids, rows), axis_name, like=rows))
            parts = parts or [(jnp.zeros(0, jnp.int32), jnp.zeros((0, *row), aval.dtype))]
            ids, rows = (
                program.spread.join([x[i] for x in parts], fill) for i, fill in enumerate((length, 0))
            )
            result[name] = with_entry_count(unchecked(ids, rows, length), sum(len(x[0]) for x in parts))
        return result

    grads |= placement.auto_sharded(rows_of, taps, cotangents, specs=placement.shares_of)
    return placement.sum_across(loss, axis_name), program.aux.join(aux), grads
