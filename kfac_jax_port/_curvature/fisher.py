"""The curvature as an operator on parameter trees."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import Block
from kfac_jax_port._checks import check_range, check_same_shapes, check_whole, with_default_promotion
from kfac_jax_port._curvature.estimators import example_count
from kfac_jax_port._curvature.measure import measure
from kfac_jax_port._curvature.plan import Plan, make_plan
from kfac_jax_port._curvature.requests import check_estimator, read_requests
from kfac_jax_port._eigen import eigen
from kfac_jax_port._rows import RowSparse, densified, is_row_sparse, with_rows
from kfac_jax_port._rules.base import Rule
from kfac_jax_port._tracing import Folding, trace, upstream
from kfac_jax_port._tracing.boundary import check_unread, too_wide
from kfac_jax_port._tracing.gradient import sparse_value_and_grad
from kfac_jax_port._tracing.objective import reduction
from kfac_jax_port._tracing.terms import example_losses, hidden_mean
from kfac_jax_port._trees import Leaves, PyTree, Split, is_array, named, replace, shapes_of

_STATIC = {"static": True}
_LARGEST_DENSE = 1 << 15  # parameters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fisher:
    """The block-diagonal Fisher matrix `F` that `fisher` returns. It is a pytree.

    Vectors are trees like the parameters, and a `RowSparse` leaf comes back row-sparse. Damping is
    absolute and exact: it stands for `F + damping·I`. Where that is singular, a negative power is the
    pseudo-inverse's.
    """

    _statistics: Leaves  # by block, in its rule's type
    _examples: jax.Array
    _is_mean: jax.Array  # not static, so that `merge` may change it in a scan
    _is_stated: jax.Array  # whether a call of `merge` said so
    _rules: tuple[Rule, ...] = dataclasses.field(metadata=_STATIC)
    _shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata=_STATIC)

    @with_default_promotion
    def matvec(self, v: PyTree) -> PyTree:
        """`F v`."""
        return self._apply(v, lambda inputs, outputs, matrices: _sandwich(inputs, matrices, outputs))

    def solve(self, v: PyTree, damping: Any = 0.0) -> PyTree:
        """`(F + damping·I)⁻¹ v`."""
        return self.power(v, -1.0, damping)

    @with_default_promotion
    def power(self, v: PyTree, exponent: Any, damping: Any = 0.0) -> PyTree:
        """`(F + damping·I)^exponent v`. With −1/2 it turns white noise into a Laplace sample."""
        check_range("damping", damping, 0)

        def raised(inputs: jax.Array, outputs: jax.Array, matrices: jax.Array) -> jax.Array:
            (first, left), (second, right) = eigen(inputs), eigen(outputs)
            values = first[:, :, None] * second[:, None, :] + damping
            zero = values == 0
            scales = jnp.where(zero & (exponent != 0), 0, jnp.where(zero, 1, values) ** exponent)
            rotated = _sandwich(None if left is None else left.mT, matrices, right)
            return _sandwich(left, rotated * scales, None if right is None else right.mT)

        return self._apply(v, raised)

    @with_default_promotion
    def logdet(self, damping: Any = 0.0) -> jax.Array:
        """`log det(F + damping·I)`, over the floating-point parameters."""
        check_range("damping", damping, 0)
        total = jnp.zeros((), jnp.float32)
        for _, *sides in self._factors():
            first, second = (eigen(factor)[0] for factor in sides)
            total += jnp.log(first[:, :, None] * second[:, None, :] + damping).sum()
        return total

    @with_default_promotion
    def trace(self) -> jax.Array:
        """The trace of `F`."""
        traces = ((factors.trace(a) * factors.trace(g)).sum() for _, a, g in self._factors())
        return sum(traces, jnp.zeros((), jnp.float32))

    @with_default_promotion
    def to_dense(self) -> jax.Array:
        """`F` as a matrix, in the order of `jax.flatten_util.ravel_pytree`."""
        sizes = [math.prod(shape) for _, shape in self._shapes]
        dtype = jnp.result_type(jnp.float32, *(rule.block.dtype for rule in self._rules))
        if (total := sum(sizes)) > _LARGEST_DENSE:
            raise ValueError(
                f"The dense matrix of {total:,} parameters would take {total**2 * dtype.itemsize:,} bytes. "
                "Use `matvec` or `solve`."
            )

        def column(flat: jax.Array) -> jax.Array:
            parts = zip(self._shapes, jax.lax.split(flat, sizes), strict=True)
            result = self.matvec({name: part.reshape(shape) for (name, shape), part in parts})
            return jnp.concatenate([result[name].ravel() for name, _ in self._shapes])

        return jax.vmap(column)(jnp.eye(total, dtype=dtype))

    @with_default_promotion
    def merge(self, other: "Fisher", *, reduction: str | None = None) -> "Fisher":
        """The operator of this batch and `other`'s together, at the same parameters.

        Args:
            other: The operator of another batch, of any size.
            reduction: Whether the loss is a `"mean"` or a `"sum"` over examples. By default it is a
                mean if it divides its sum by a count of examples or by a value from the batch. The result
                remembers what was given, for later merges.
        """
        if self._rules != other._rules:
            names = sorted({rule.name for rule in set(self._rules) ^ set(other._rules)})
            raise ValueError(
                f"The operators have different blocks for {names}. Build both with the same options."
            )
        if reduction not in ("mean", "sum", None):
            raise ValueError(f"`reduction` is {reduction!r}. Choose 'mean' or 'sum'.")
        # A divisor that counts the examples of only one batch, as in `sum() / 2`, makes no mean.
        is_mean = jnp.where(
            self._is_stated, self._is_mean, other._is_mean & (other._is_stated | self._is_mean)
        )
        is_mean = is_mean if reduction is None else jnp.asarray(reduction == "mean")
        is_stated = self._is_stated | other._is_stated | (reduction is not None)
        examples = self._examples + other._examples
        share = factors.ratio(other._examples, examples)

        def combine(path: Any, ours: jax.Array, theirs: jax.Array) -> jax.Array:
            is_average = is_mean & (path[-1].name not in ("input", "rows"))
            return jnp.where(is_average, ours + share * (theirs - ours), ours + theirs)

        statistics = jax.tree.map_with_path(combine, self._statistics, other._statistics)
        return Fisher(statistics, examples, is_mean, is_stated, self._rules, self._shapes)

    def _factors(self) -> list[tuple[Block, jax.Array, jax.Array]]:
        return [(rule.block, *rule.factors(self._statistics[rule.name])) for rule in self._rules]

    def _apply(self, v: PyTree, fn: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]) -> PyTree:
        leaves = named(v, is_row_sparse)
        check_same_shapes(dict(self._shapes), shapes_of(leaves), "the vector", "the one given to `fisher`")
        results = {name: jnp.zeros_like(leaf) for name, leaf in leaves.items() if is_array(leaf)}
        for block, *sides in self._factors():
            own = {n: x if is_row_sparse(x := leaves[n]) else jnp.asarray(x) for n in block.names}
            specs = {n: placement.spec_of(x) if is_array(x) else jax.P() for n, x in own.items()}
            apply = functools.partial(_apply_block, block, fn)
            results |= placement.auto_sharded(apply, *sides, own, specs=specs)
        return replace(v, results, is_row_sparse)


def _sandwich(left: jax.Array | None, matrices: jax.Array, right: jax.Array | None) -> jax.Array:
    matrices = matrices if left is None else factors.left(left, matrices)
    return matrices if right is None else factors.right(matrices, right)


def _apply_block(
    block: Block, fn: Callable[..., jax.Array], inputs: jax.Array, outputs: jax.Array, leaves: dict[str, Any]
) -> dict[str, Any]:
    leaf = leaves[block.name]
    if is_row_sparse(leaf) and len(leaves) == 1:
        # With a diagonal factor on the rows' axis, rows do not mix: only theirs are read.
        rows = None
        flat = leaf.rows.reshape(1, len(leaf.ids), math.prod(leaf.shape[1:])).astype(block.dtype)
        if block.by_rows and not block.input_full:
            rows = fn(inputs.at[:, leaf.ids].get(mode="fill", fill_value=0), outputs, flat)
        elif block.foldings[0] == Folding.by_rows(leaf.shape).transposed and not block.output_full:
            rows = fn(inputs, outputs.at[:, leaf.ids].get(mode="fill", fill_value=0), flat.mT).mT
        elif block.foldings[0] == Folding.flat(leaf.shape) and not block.output_full:
            picked = outputs.reshape(leaf.num_rows, -1).at[leaf.ids].get(mode="fill", fill_value=0)
            rows = fn(inputs, picked.reshape(1, -1), flat.reshape(1, 1, -1))
        if rows is not None:
            return {block.name: with_rows(leaf, rows.reshape(leaf.rows.shape).astype(leaf.dtype))}
    results = block.unfold(fn(inputs, outputs, block.fold({n: densified(x) for n, x in leaves.items()})))
    results = {name: x.astype(jnp.result_type(leaves[name].dtype, 1.0)) for name, x in results.items()}
    return {
        n: RowSparse(jnp.arange(len(x)), x, len(x)) if is_row_sparse(leaves[n]) else x
        for n, x in results.items()
    }


def _check_examples_are_seen(plan: Plan) -> None:
    """The empirical estimate of an untagged loss needs each example's own loss, and its weight."""
    names = [block.name for stack in plan.measured for block in stack.blocks if block.estimator == "untagged"]
    losses = example_losses(plan.program) if names else []
    if operation := hidden_mean(losses):
        raise ValueError(
            f"The loss that {names[0]!r} serves takes its mean inside a `{operation}`, where the examples' "
            "weights, and so the curvature's scale, cannot be seen. Take the mean outside it."
        )
    reached = upstream(losses)
    if late := [name for name in names if plan.terms[name] and plan.program.params[name] not in reached]:
        raise ValueError(
            f"Parameter {late[0]!r} meets the loss only after the examples are added up, so they have no "
            "gradients of their own for it. Apply it before the sum, or give it the block 'none'."
        )


@with_default_promotion
def fisher(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *,
    estimator: str = "auto",
    blocks: Any = None,
    has_aux: bool = False,
    seed: Any = 0,
) -> Fisher:
    """The K-FAC approximation to the Fisher matrix of `loss_fn` on one batch, as an operator.

    It has the scale of the loss's Hessian: that of a sum is N times that of a mean. A parameter that
    is no layer gets the matrix's diagonal, which takes a pass for each of its entries or for each example.

    Args:
        loss_fn: The loss, as for `kfac`.
        params: Where to take the curvature.
        batch: One batch. `Fisher.merge` adds more.
        estimator: As for `scale_by_kfac`.
        blocks: As for `scale_by_kfac`. `"none"` is a block of zeros.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        seed: An integer that seeds the sampled estimator.

    Examples:
        >>> loss_fn = lambda table, ids: losses.l2_loss(table[ids]).sum()
        >>> operator = fisher(loss_fn, jnp.ones((3, 1)), jnp.array([0, 2, 2]), estimator="exact")
        >>> [round(float(row[0]), 3) for row in operator.matvec(jnp.ones((3, 1)))]
        [1.0, 0.0, 2.0]
    """
    check_estimator(estimator)
    check_whole("seed", seed)
    requests = read_requests(blocks, params)
    shapes = tuple(shapes_of(named(params)).items())
    wide = too_wide(batch)

    @jax.jit
    def build(arguments: Split, seed: jax.Array) -> Fisher:
        params, batch = arguments.join()
        program = trace(loss_fn, params, batch, has_aux)
        check_unread(program, batch, wide)
        plan = make_plan(program, estimator, requests, one_batch=True)
        _check_examples_are_seen(plan)

        @functools.cache
        def gradient() -> Leaves:
            grads = sparse_value_and_grad(loss_fn, has_aux)(params, batch)[1]
            return {name: densified(g) for name, g in named(grads, is_row_sparse).items()}

        statistics = {rule.name: rule.from_gradient(gradient) for rule in plan.rules}
        statistics |= measure(plan, seed, true_scale=True).statistics
        how = jnp.asarray(reduction(program).is_mean), jnp.asarray(False)
        return Fisher(statistics, example_count(program), *how, tuple(plan.rules), shapes)

    return build(Split.of((params, batch)), seed)
