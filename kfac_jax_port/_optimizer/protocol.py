"""optax's calling conventions around K-FAC's step: trees in and out, partitions, and extra arguments.

`transformation` checks what the user passes, turns the trees into dicts by path, and calls `update.update`.
In this file `all_params` is the tree that the loss takes, and `trained` holds by path the leaves that this
optimizer trains.

Two wrappers change what an update is given. Inside `accumulate`, the state's type says whether to add a
microbatch or to step; see `microbatches.py`. Inside `lazy`, a table's gradient and parameter hold only the
rows of `touched_ids`. Those may include *idle* rows, which the batch did not look up: a table's *sweep* takes
some of them in turn on each step, to give them their weight decay.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import optax

from kfac_jax_port._checks import check_same_shapes, with_default_promotion
from kfac_jax_port._optimizer import arguments, microbatches
from kfac_jax_port._optimizer.arguments import Descent
from kfac_jax_port._optimizer.evidence import evidence_of_batch
from kfac_jax_port._optimizer.microbatches import AccumulatingState, AddMicrobatch
from kfac_jax_port._optimizer.planner import Planner
from kfac_jax_port._optimizer.state import ScaleByKfacState, check_blocks, check_state, initial_state
from kfac_jax_port._optimizer.update import update
from kfac_jax_port._placement import on_device, replicate_unplaced
from kfac_jax_port._rows import (
    OUTSIDE_LAZY,
    LazyCall,
    are_stand_ins,
    as_merged,
    fusing_exchanges,
    is_row_sparse,
)
from kfac_jax_port._rules import Options
from kfac_jax_port._tracing import check_unread, too_wide_leaves
from kfac_jax_port._trees import (
    Leaves,
    PyTree,
    Split,
    is_array,
    is_placeholder,
    is_trainable,
    named,
    nodes_of,
    replace,
    shapes_of,
)

_NO_BATCH = object()  # None is a valid batch
# The arguments that may be callable without being schedules.
_NO_SCHEDULES = ("loss_fn", "example_batch", "example_params", "mask", "blocks")

_State = ScaleByKfacState | AccumulatingState | AddMicrobatch  # the last two occur inside `accumulate`
_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def transformation(
    planner: Planner, options: Options, descent: Descent, mask: PyTree = None, table_scales: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer's `init` and `update`.

    Args:
        planner: Traces the user's loss.
        options: The arguments of the preconditioner.
        descent: The rate, momentum and weight decay.
        mask: The user's choice of the parameters that decay.
        table_scales: The user's `table_scale` if that is a tree. A single number is in `descent`.
    """
    arguments.check_options(options)
    hyperparameters = arguments.as_array(options, descent)

    @with_default_promotion
    def init_fn(params: PyTree) -> ScaleByKfacState:
        if is_placeholder(params) or are_stand_ins(params):
            # This is no real `init`: optax or `lazy` wants to learn which fields mirror the parameters. Only
            # `velocity` does, so the other fields get a dummy 0.
            return ScaleByKfacState._make([0] * len(ScaleByKfacState._fields))._replace(velocity=params)
        if planner.example_params is None and _is_partial(params):
            raise ValueError(
                "The optimizer was given only some of the parameters, as under `optax.partition` or "
                "`optax.masked`, but `loss_fn` needs all. Pass `example_params=params` when you build it, "
                "and `all_params=params` to `update`."
            )
        leaves = named(params)
        all_params = params if planner.example_params is None else planner.example_params
        # A bad mask or `table_scale` is refused here, and not at the first step.
        trained_names = [name for name, leaf in leaves.items() if is_trainable(leaf)]
        arguments.decaying_names(mask, params, all_params, trained_names)
        stacking = planner.for_example(all_params, leaves)
        if table_scales is not None:
            arguments.table_scale_by_group(table_scales, stacking, all_params)
        state = initial_state(stacking, params, options.normalize, descent)
        return replicate_unplaced(jax.tree.map(on_device, state), like=leaves)

    # Without this `jit`, an eager update would compile its loops again on every call.
    @jax.jit(inline=True, static_argnames=("too_wide", "decaying"))
    @fusing_exchanges
    def step(
        trees: Split,
        state: _State,
        hyperparameters: jax.Array,
        too_wide: tuple[int, ...],
        decaying: frozenset[str],
    ) -> tuple[Leaves, _State]:
        """Traces the loss on this batch, and returns the updates by path and the next state.

        Args:
            trees: The gradients by path, `trained`, `all_params` and the batch.
            state: K-FAC's state, which `accumulate` may have wrapped.
            hyperparameters: The rate, damping and so on in one array, so that other values compile nothing.
            too_wide: The indices of the batch's leaves whose integers JAX cuts to 32 bits. The loss must not
                read those leaves.
            decaying: The paths of the parameters that take weight decay.
        """
        grads, trained, all_params, batch = trees.join()
        stacking = planner.for_step(all_params, trained, batch)
        check_unread(stacking.plan.program, batch, too_wide)
        planner.check_replicas_agree(stacking.plan.program, grads)
        check_blocks(_unwrapped(state), stacking, options.normalize, descent)

        step_options, step_descent = arguments.from_array(hyperparameters, options, descent, stacking.dtype)
        step_descent = dataclasses.replace(step_descent, decaying=decaying)
        if table_scales is not None:
            by_group = arguments.table_scale_by_group(table_scales, stacking, all_params)
            step_descent = dataclasses.replace(step_descent, table_scale=by_group)

        if isinstance(state, AddMicrobatch):  # take no step, and only add this microbatch to the totals
            totals = microbatches.added(stacking, grads, state, step_options, step_descent)
            return {}, state._replace(totals=totals)
        if isinstance(state, AccumulatingState):  # step on the totals of all microbatches
            evidence, totals = microbatches.as_one_batch(stacking, grads, state)
            updates, inner = update(
                stacking, grads, evidence, trained, state.state, step_options, step_descent
            )
            return updates, AccumulatingState(inner, totals)
        evidence = evidence_of_batch(stacking, state.steps, step_options)
        return update(stacking, grads, evidence, trained, state, step_options, step_descent)

    @with_default_promotion
    def update_fn(
        updates: PyTree,
        state: _State,
        params: PyTree = None,
        *,
        batch: PyTree = _NO_BATCH,
        all_params: PyTree = None,
        touched_ids: PyTree = None,
        lazy_call: LazyCall = OUTSIDE_LAZY,
        **_: object,
    ) -> tuple[PyTree, _State]:
        all_params = params if all_params is None else all_params
        _check_arguments(params, batch, all_params, planner.example_params)
        grads, leaves, all_leaves = named(updates, is_row_sparse), named(params), named(all_params)

        # `lazy` passes only some rows of these tables. The step needs the whole tables, from `all_params`.
        lazy_ids = {name: ids for name, ids in named(touched_ids).items() if name in grads}
        leaves |= {name: all_leaves[name] for name in lazy_ids}
        trained = {name: leaf for name, leaf in leaves.items() if is_trainable(leaf)}
        check_state(_unwrapped(state), shapes_of(trained))
        params_with_whole_tables = replace(params, leaves) if lazy_ids else params
        decaying = arguments.decaying_names(mask, params_with_whole_tables, all_params, trained)
        decaying = frozenset() if descent.weight_decay is None else decaying

        # In a dry run, `lazy` only asks which tables have a sweep, so that it can gather their idle rows too.
        lazy_call.declare_swept(lazy_ids.keys() & _unwrapped(state).sweeps.keys() & decaying)
        if lazy_call.is_dry_run:
            return updates, state
        for name, ids in lazy_ids.items():  # drop those idle rows; the step's weight decay adds them again
            grads[name] = lazy_call.batch_rows(name, ids, grads[name], leaves[name])

        # Leave out the gradients of untrained leaves. One that has no parameter stays, for the check to name.
        trained_grads = {name: grads[name] for name in grads if name in trained or name not in leaves}
        check_same_shapes(shapes_of(trained), shapes_of(trained_grads), "the gradients", "that of `params`")
        batch = planner.with_traced_integers(all_params, trained, batch)
        trees = Split.of((trained_grads, trained, all_params, batch))
        results, state = step(trees, state, hyperparameters, too_wide_leaves(batch), decaying)
        if isinstance(state, AddMicrobatch):
            # `accumulate` keeps only the state, but the rest of the chain needs some updates to run on.
            return updates, state

        for name in grads.keys() - results.keys():  # integers, and other leaves that are not trained
            results[name] = jnp.zeros_like(leaves[name]) if is_array(leaves[name]) else None
        for name in (name for name in trained_grads if is_row_sparse(results[name])):
            # These hints save later stages work. `is_swept` says that no idle rows remain to be added, which
            # is also true of a table without a sweep.
            is_whole = len(grads[name].rows) >= grads[name].num_rows
            results[name] = as_merged(results[name], is_whole, is_swept=True)
        results |= {name: _rows_for_lazy(name, results[name]) for name in lazy_ids}
        return replace(updates, results, is_row_sparse), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def _unwrapped(state: _State) -> ScaleByKfacState:
    return state.state if isinstance(state, AccumulatingState | AddMicrobatch) else state


def _check_arguments(params: PyTree, batch: PyTree, all_params: PyTree, example_params: PyTree) -> None:
    if params is None:
        raise ValueError(
            "K-FAC needs `params` to run the model. Call `update(grads, state, params, batch=batch)`."
        )
    if batch is _NO_BATCH:
        raise ValueError(
            "K-FAC needs the batch to measure curvature, and `batch=` was not given. Call "
            "`update(grads, state, params, batch=batch)`; in Flax linen, use `kj.linen.TrainState`. "
            "optax drops it where `MultiSteps` is inside another transformation: use `kj.accumulate`, or "
            "wrap that as `optax.GradientTransformationExtraArgs(multi.init, multi.update)`. For `lookahead` "
            "and the like, bind it inside the step with `functools.partial(tx.update, batch=batch)`."
        )
    if _is_partial(all_params) or named(all_params).keys() < named(example_params).keys():
        raise ValueError(
            "`params` holds only some of the parameters, as under `optax.partition` or `optax.masked`, "
            "but `loss_fn` needs all. Call `update(grads, state, params, batch=batch, all_params=params)`."
        )


def _rows_for_lazy(name: str, update: PyTree) -> jax.Array:
    """Returns the bare rows of a table's update, as `lazy` expects them, or refuses a dense update.

    They are in the order of `touched_ids`. Those ids are distinct, so merging the gradient has moved no row.
    """
    if not is_row_sparse(update):
        raise ValueError(
            f"The block of {name!r} moves rows that the batch did not touch, which `lazy` cannot apply. "
            "Use a dense gradient, or the table's default block."
        )
    return update.rows


def _is_partial(params: PyTree) -> bool:
    """Returns whether optax has masked some of the parameters out."""
    return bool(nodes_of(params, optax.MaskedNode))


def injectable(factory: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Returns `factory` in a form that keeps `optax.inject_hyperparams` from taking `loss_fn` for a schedule.

    optax calls every callable argument with the step's number. But it first binds the arguments through the
    factory's signature. So the result has a signature whose `bind` hides such callables in a `_NoSchedule`,
    and it takes them out again when it is called.
    """

    def unwrapped(value: object) -> Any:
        return value.function if isinstance(value, _NoSchedule) else value

    @functools.wraps(factory)
    def build(*args: object, **kwargs: object) -> _Result:
        return factory(*map(unwrapped, args), **{name: unwrapped(value) for name, value in kwargs.items()})

    build.__signature__ = _WrappingSignature.from_callable(factory)  # type: ignore[attr-defined]
    return build


@dataclasses.dataclass(frozen=True)
class _NoSchedule:
    function: object


class _WrappingSignature(inspect.Signature):
    def bind(self, /, *args: object, **kwargs: object) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.apply_defaults()  # the keywords of a `functools.partial` arrive as defaults
        for name in _NO_SCHEDULES:
            if callable(bound.arguments.get(name)):
                bound.arguments[name] = _NoSchedule(bound.arguments[name])
        return bound
