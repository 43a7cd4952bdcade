"""Evening out the singular values of `A⁻¹ M G⁻¹`, in the space that the factors whiten.

A product with an inverse factor, or with `sides`, which holds one, needs full precision: on nearly collinear
inputs, its rounding errors would take over the step. The other products are `fast`.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._factors.buckets import Layout
from kfac_jax_port._factors.declared import Sides
from kfac_jax_port._trees import Leaves

_QUINTIC = 3.4445, -4.775, 2.0315  # Muon's, by Keller Jordan and others
_TURNS = 2
# Of a side cubed: the padding that costs less than more kernels. An accelerator's time is its launches'.
_CPU_SLACK, _SLACK = 2**18, 2**27


class Operands(NamedTuple):
    matrix: jax.Array  # M
    inverses: Sides
    gram: jax.Array  # the running mean of `MᵀA⁻¹M`, or of `MG⁻¹Mᵀ` if that is smaller, over its squared norm


def orthogonalize(
    stacks: Mapping[str, Operands], offsets: Mapping[str, int], norms: jax.Array, share: Any, moved: Any
) -> tuple[dict[str, tuple[jax.Array, ...]], jax.Array]:
    """By stack, the step `U`, `tr(UᵀAU)` for the damped `A`, and the next `gram`; and the next `norms`.

    `U` is `A⁻¹ M G⁻¹` times a rough inverse root of the whitened Gram matrix, so neither factor needs a root.
    With this `M`'s own Gram matrix that is `A^-½ polar(A^-½ M G^-½) G^-½`, which shortens a rare label's
    gradient and lengthens the others'. With the running mean, the step is linear in `M`.

    The last three arguments are flat: the running RMS of the whitened `M`, this `M`'s share in the running
    means, and whether they take it in.
    """
    halves, fresh, inverses = {}, {}, {}
    for name, (matrix, (left, right), _) in stacks.items():
        assert left is not None
        if _is_tall(matrix):
            halves[name], inverses[name] = factors.left(left, matrix), right
            fresh[name] = factors.product(matrix, halves[name], (1, 1), fast=True)
        else:
            halves[name], inverses[name] = factors.right(matrix, right), left
            fresh[name] = factors.product(halves[name], matrix, (2, 2), fast=True)

    cpu, default = (
        Layout.of(fresh, offsets.__getitem__, slack, cubic=True, kind=lambda name: inverses[name].ndim)
        for slack in (_CPU_SLACK, _SLACK)
    )
    arguments = fresh, {name: own.gram for name, own in stacks.items()}, inverses, norms, share
    if cpu == default:
        means, roots, sides, norms = _by_bucket(cpu, *arguments)
    else:
        branches = (functools.partial(_by_bucket, layout) for layout in (cpu, default))
        means, roots, sides, norms = jax.lax.platform_dependent(
            *arguments, cpu=next(branches), default=next(branches)
        )

    found: dict[str, tuple[jax.Array, ...]] = {}
    for name, (matrix, _, gram) in stacks.items():
        if _is_tall(matrix):
            step = factors.product(halves[name], sides[name])
            change = factors.inner(sides[name], factors.product(fresh[name], sides[name]))
        else:
            step = factors.product(sides[name], halves[name])
            change = factors.inner(step, factors.product(roots[name], halves[name], fast=True))
        wanted = jax.lax.slice_in_dim(moved, offsets[name], offsets[name] + len(matrix))
        found[name] = step, change, factors.where_groups(wanted, means[name], gram)
    return found, norms


def _is_tall(matrix: jax.Array) -> bool:
    return matrix.shape[1] >= matrix.shape[2]


def _by_bucket(
    layout: Layout, fresh: Leaves, old: Leaves, inverses: Leaves, norms: jax.Array, share: jax.Array
) -> tuple[Any, ...]:
    """By stack, the Gram matrix's next mean, its inverse root, and that times the inverse; and the norms.

    Zeros around a matrix add no singular value.
    """
    grams, olds = layout.join(fresh), layout.join(old)
    whitening = Layout({n: x._replace(shape=inverses[n].shape) for n, x in layout.places.items()}).join(
        inverses
    )
    squares = layout.by_group([*map(_trace_of_product, grams, whitening)], jnp.zeros_like(norms))
    after = factors.running_rms(norms, factors.root(jnp.maximum(squares, 0)), share)
    kept = layout.by_row((1 - share) * factors.ratio(norms, after) ** 2)
    added = layout.by_row(factors.ratio(jnp.where(norms > 0, share, 1), after * after))
    means, roots, sides = [], [], []
    for gram, mean, inverse, *weights in zip(grams, olds, whitening, kept, added, strict=True):
        keep, add = (x.astype(gram.dtype)[:, None, None] for x in weights)
        means.append(mean * keep + gram * add)
        roots.append(_inverse_root(factors.right(means[-1], inverse), _trace_of_product(means[-1], inverse)))
        sides.append(factors.left(inverse, roots[-1]))  # symmetric
    return *({name: layout.take(x, name) for name in fresh} for x in (means, roots, sides)), after


def _trace_of_product(gram: jax.Array, inverse: jax.Array) -> jax.Array:
    return factors.inner(gram if factors.is_full(inverse) else factors.diagonal(gram), inverse)


def _inverse_root(gram: jax.Array, trace: jax.Array) -> jax.Array:
    """Newton-Schulz turns. Two lift a singular value 12 times at most, so rounding noise stays small."""
    over, root = factors.ratio(jnp.ones_like(trace), trace)[:, None, None], None
    for index in range(_TURNS):
        turn = _turn(gram, over)
        root = turn if root is None else factors.product(root, turn, fast=True)
        if index + 1 < _TURNS:
            gram = factors.product(factors.product(gram, turn, fast=True), turn, fast=True)
    assert root is not None
    return root


@jax.jit
def _turn(gram: jax.Array, over: jax.Array) -> jax.Array:
    (a, b, c), identity = _QUINTIC, jnp.eye(gram.shape[-1], dtype=gram.dtype)
    return a * identity + (b * gram + c * over * factors.product(gram, gram, fast=True)) * over
