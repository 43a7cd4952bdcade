"""`kfac` and `scale_by_kfac`."""

from collections.abc import Callable, Hashable
from typing import Any

import optax

from kfac_jax_port._checks import check_flag, check_range
from kfac_jax_port._optimizer import table_scales
from kfac_jax_port._optimizer.descent import Descent
from kfac_jax_port._optimizer.injection import injectable
from kfac_jax_port._optimizer.planner import Planner
from kfac_jax_port._optimizer.protocol import transformation
from kfac_jax_port._rules.context import Options
from kfac_jax_port._trees import PyTree


@injectable
def scale_by_kfac(
    loss_fn: Callable[..., Any],
    example_batch: PyTree,
    *,
    orthogonalize: bool = True,
    damping: float = 1.0,
    absolute_damping: float = 0.0,
    normalize: bool = True,
    estimator: str = "auto",
    decay: float = 0.8,
    update_every: int = 32,
    invert_every: int = 32,
    blocks: Any = None,
    has_aux: bool = False,
    example_params: PyTree = None,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The core of `kfac`, without momentum, weight decay, `table_scale` or the rate. It keeps the sign.

    A layer `y = aW` gets the step `A⁻¹ ∇W G⁻¹`, where `A` is the second moment of its input and `G`
    that of the gradient at its output (Martens and Grosse, 2015, arXiv:1503.05671). The step is then
    orthogonalized and sized. Call it as `update(grads, state, params, batch=batch)`. A batch that gives NaN
    or inf yields a zero update and leaves the state as it was.
    `damping=0, absolute_damping=λ, normalize=False` is textbook K-FAC.

    Args:
        loss_fn: `loss_fn(params, batch)`, a scalar.
        example_batch: A batch, or its shapes. Later batches may have other sizes.
        orthogonalize: Whether a layer's singular values are evened out, as in Muon. Without that a step
            costs less for wide layers, and learns less in a long run.
        damping: Multiplies the damping that is relative to each factor's mean eigenvalue.
        absolute_damping: The textbook λ, split between the two factors by the trace-norm π rule.
        normalize: Whether each block's step is scaled to change its layer's output by 1, in RMS over the
            steps. If false, nothing is clipped, orthogonalized or sized.
        estimator: `"sampled"`, `"exact"`, `"empirical"`, or `"auto"`: sampled where the loss comes
            from `losses`, and else empirical.
        decay: Of the factors' running average, at each refresh.
        update_every: Steps between refreshes of the factors. The interval starts at 1 and doubles up to this.
        invert_every: Steps between inversions, reached in the same way.
        blocks: Kinds of block by parameter: one label, a tree of labels, which may be partial or keyed
            by whole paths, or a function from the parameters to such a tree. A label is `"auto"`,
            `"kronecker"`, `"kronecker:INPUT,OUTPUT"` with each side `full`, `diagonal` or `auto`,
            `"diagonal"`, `"full"`, `"squared_gradient"` or `"none"`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        example_params: All parameters, or their shapes, where `optax.partition` or `optax.masked` shows
            this transformation only some. `update` then needs `all_params=params`.
        seed: Seeds the sampled estimator.
        axis_name: Inside `shard_map` or `pmap`, the axis that splits the batch; `()` if none does.

    Examples:
        >>> loss_fn = lambda w, x: losses.l2_loss(x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[1.0, 0.0], [0.0, 100.0]])
        >>> tx = scale_by_kfac(loss_fn, x, damping=0, normalize=False)
        >>> newton, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, batch=x)
        >>> [round(float(value), 3) for value in newton]
        [1.0, 1.0]
    """
    options = Options(
        damping, absolute_damping, decay, update_every, invert_every, seed, normalize, orthogonalize
    )
    planner = Planner(loss_fn, example_batch, estimator, blocks, has_aux, example_params, axis_name)
    return transformation(planner, options, Descent())


@injectable
def kfac(
    learning_rate: optax.ScalarOrSchedule,
    loss_fn: Callable[..., Any],
    example_batch: PyTree,
    *,
    momentum: float = 0.6,
    weight_decay: float = 0.0,
    mask: Any = None,
    decay_idle_rows: bool = True,
    table_scale: float | PyTree = table_scales.USUAL,
    orthogonalize: bool = True,
    damping: float = 1.0,
    absolute_damping: float = 0.0,
    normalize: bool = True,
    estimator: str = "auto",
    decay: float = 0.8,
    update_every: int = 32,
    invert_every: int = 32,
    blocks: Any = None,
    has_aux: bool = False,
    example_params: PyTree = None,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The K-FAC optimizer, with momentum, weight decay and a learning rate.

    A layer's step is `A^-½ polar(A^-½ M G^-½) G^-½`: the momentum `M`, orthogonalized as in Muon, in the
    space that K-FAC's factors whiten. It is scaled to change the layer's output by the rate, in RMS over
    the steps. Whatever shapes or sizes it is a running mean, so a run settles at the loss's minimum.

    Call it as `update(grads, state, params, batch=batch)`. Gradients may be dense or `RowSparse`.
    The arguments from `orthogonalize` on are those of `scale_by_kfac`.

    Args:
        learning_rate: The RMS change of each layer's output in a step, or a schedule of it. One step may
            be ten times that, or far less. Start with 0.03 for a short run from scratch and 0.003 for
            fine-tuning; the manual has a table. Decay it to zero, or keep half and use `track_average`.
        loss_fn: `loss_fn(params, batch)`, a scalar.
        example_batch: A batch, or its shapes. Later batches may have other sizes.
        momentum: Nesterov momentum at the first step. A layer's then grows towards 0.95. Tables have
            none, unless they are tied to a decoder, so their updates stay row-sparse.
        weight_decay: Decoupled, as in AdamW. It holds a layer's output below about its inverse, so
            `mask` the layers out of a strong decay that is meant for the tables.
        mask: Which parameters decay, as in `optax.adamw`: a tree of booleans like the parameters, a prefix
            of one, or a function from the parameters to either. By default all do.
        decay_idle_rows: Whether the rows that a batch does not look up decay too. With a row-sparse gradient,
            one catches up when it is next looked up, or when a sweep of a batch's worth of rows passes it.
        table_scale: How many times as far tables step: a number, or a tree of them, which may be partial
            or keyed by whole paths, as in `{"relations": 0.5}`. A table that it leaves out has 3.

    Examples:
        >>> loss_fn = lambda table, ids: losses.l2_loss(table[ids]).mean()
        >>> table, ids = jnp.ones((3, 1)), jnp.array([1])
        >>> tx = kfac(0.25, loss_fn, ids, table_scale=1.0)
        >>> _, grads = sparse_value_and_grad(loss_fn)(table, ids)
        >>> updates, _ = tx.update(grads, tx.init(table), table, batch=ids)
        >>> [round(float(row[0]), 3) for row in optax.apply_updates(table, updates)]
        [1.0, 0.75, 1.0]
    """
    if not callable(learning_rate):
        check_range("learning_rate", learning_rate, 0)
    check_range("momentum", momentum, 0, 1, below=True)
    check_range("weight_decay", weight_decay, 0)
    table_scale, by_table = table_scales.split(table_scale)
    check_flag("decay_idle_rows", decay_idle_rows)
    no_decay = isinstance(weight_decay, int | float) and weight_decay == 0
    descent = Descent(
        learning_rate, momentum, None if no_decay else weight_decay, table_scale, decay_idle_rows
    )
    # The options are spelled out because `optax.inject_hyperparams` cannot pass `**options`.
    options = Options(
        damping, absolute_damping, decay, update_every, invert_every, seed, normalize, orthogonalize
    )
    planner = Planner(loss_fn, example_batch, estimator, blocks, has_aux, example_params, axis_name)
    return transformation(planner, options, descent, mask, by_table)
