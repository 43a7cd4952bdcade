"""Finds the eigenvalues and eigenvectors of a `Fisher`'s factors, for its methods that take a damping.

Each block of the Fisher matrix is the Kronecker product of an input factor and an output factor. A *full*
factor has shape `(groups, n, n)`. A diagonal one has shape `(groups, n)`, and needs no decomposition. A
*group* is one independent matrix of a block, such as one expert of a mixture.

Two measures keep small eigenvalues accurate in float32:

- Beside a mean input of 2,000, a spread of 1 is lost in the rounding of `Σ aᵀa`. So the statistics of a dense
  layer's full input factor are *centred*: they sum the squares about the mean, which is stored apart. The
  mean joins the factor only after both are rotated into the eigenbasis so far, where it swamps nothing.
- `eigh` finds each eigenvalue to within a rounding error of the largest. Beside a feature of size 10⁴, that
  leaves no digit of the others. So the eigenvalues far below the largest count as *unresolved*, and their
  subspace is decomposed again by itself, as often as needed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._factors.inversion import for_each_matrix
from kfac_jax_port._fisher.spectrum import Eigen
from kfac_jax_port._rules import Rule
from kfac_jax_port._rules.kronecker import Kronecker
from kfac_jax_port._trees import Leaves, working_dtype

_MOST_PASSES = 16  # of `eigh` over one matrix's unresolved subspace
_matmul = functools.partial(jnp.matmul, precision=factors.HIGHEST)

_Pair = tuple[jax.Array, jax.Array]


class Spectra(NamedTuple):
    """The decompositions of all of an operator's full factors.

    An operator holds these arrays even before it is decomposed, filled with zeros, so that it has one pytree
    structure for loops and checkpoints.

    Attributes:
        checksum: The `checksum` of the statistics that were decomposed, or 0 if `sides` is blank. If it
            differs from that of the operator's statistics, as after `jax.tree.map` has combined several
            operators, `sides` is not used.
        sides: By block name, the decompositions of the input factor and the output factor. A diagonal factor
            has None.
    """

    checksum: jax.Array
    sides: dict[str, tuple[Eigen | None, Eigen | None]]


def is_centred(rule: Rule) -> bool:
    """Returns whether the statistics of this rule's block are centred on its mean input."""
    return isinstance(rule, Kronecker) and rule.block.input_full


@jax.jit(static_argnums=0)
def centred_factors(rules: tuple[Rule, ...], statistics: Leaves) -> dict[str, _Pair]:
    """Returns each block's input and output factor. A centred input factor lacks its mean's outer product."""
    return {rule.name: rule.factors(statistics[rule.name]) for rule in rules}


def decompose(rules: tuple[Rule, ...], statistics: Leaves, means: Leaves) -> Spectra:
    """Returns the decompositions of all full factors. `means` has the mean input of each centred block."""

    def decompose_factor(factor: jax.Array, mean: jax.Array | None = None) -> Eigen | None:
        if not factors.is_full(factor):
            return None
        # With zeros for no mean, input and output factors of one shape share a compiled program.
        return eigen(factor, jnp.zeros_like(factor, shape=factor.shape[:2]) if mean is None else mean)

    sides = {
        name: (decompose_factor(inputs, means.get(name)), decompose_factor(outputs))
        for name, (inputs, outputs) in centred_factors(rules, statistics).items()
    }
    return Spectra(checksum(statistics), sides)


@jax.jit(static_argnums=0)
def blank(rules: tuple[Rule, ...], statistics: Leaves) -> Spectra:
    """Returns zeros in the form of `decompose`'s result."""

    def zeros(factor: jax.Array) -> Eigen | None:
        if not factors.is_full(factor):
            return None
        return Eigen(jnp.zeros_like(factors.diagonal(factor)), jnp.zeros_like(factor))

    sides = {
        name: (zeros(inputs), zeros(outputs))
        for name, (inputs, outputs) in centred_factors(rules, statistics).items()
    }
    return Spectra(jnp.zeros_like(checksum(statistics)), sides)


@jax.jit
def checksum(statistics: Leaves) -> jax.Array:
    """Returns a checksum of the diagonals of all full matrices among the statistics.

    It adds integers, so the order of summing does not matter. It is odd, so it never equals a blank's 0.
    """
    total = jnp.uint32(0)
    for matrix in filter(factors.is_full, jax.tree.leaves(statistics)):
        diagonal = jax.lax.stop_gradient(factors.diagonal(matrix)).astype(working_dtype(matrix.dtype))
        total += jax.lax.bitcast_convert_type(diagonal, jnp.uint32).sum(dtype=jnp.uint32)
    return 2 * total + 1


@jax.jit
def eigen(factor: jax.Array, mean: jax.Array) -> Eigen:
    """Decomposes `factor + meanᵀ mean` for a full factor. An eigenvalue that is mere rounding becomes 0."""
    values, vectors = _accurate_eigh(factor, mean)
    errors = _matmul(_rounding_errors(factors.diagonal(factor), mean)[:, None], vectors**2)[:, 0]
    return Eigen(jnp.where(values < errors, 0, values), vectors)


def _rounding_errors(variances: jax.Array, mean: jax.Array) -> jax.Array:
    """Returns how much each feature's rounding, which grows with its size, can add to an eigenvalue."""
    return _relative_error(variances) * abs(variances) + (3 * jnp.finfo(mean.dtype).eps * mean) ** 2


def _relative_error(array: jax.Array) -> float:
    """Returns the relative error to expect of a factor with the features of `array`'s last axis."""
    return jnp.finfo(array.dtype).eps * (12 + 2 * array.shape[-1] ** 0.5)


@jax.custom_jvp
def _accurate_eigh(matrices: jax.Array, means: jax.Array) -> _Pair:
    """Returns the eigenvalues and eigenvectors of `matrix + meanᵀ mean`, for each matrix of a stack."""
    with jax.default_matmul_precision("highest"):
        return for_each_matrix(_eigh_in_passes, matrices, means)


@_accurate_eigh.defjvp
def _accurate_eigh_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    """Applies first-order perturbation theory, since the loop of passes has no reverse-mode derivative."""
    values, vectors = _accurate_eigh(*primals)
    # The mean, its tangent and the tangent of the whole matrix, all in the eigenbasis.
    mean = _matmul(primals[1][:, None], vectors)
    d_mean = _matmul(tangents[1][:, None], vectors)
    d_matrix = _matmul(vectors.mT, _matmul(tangents[0], vectors)) + mean.mT * d_mean + d_mean.mT * mean
    gaps = values[:, None, :] - values[:, :, None]
    return (values, vectors), (factors.diagonal(d_matrix), _matmul(vectors, factors.ratio(d_matrix, gaps)))


class _Progress(NamedTuple):
    """The decomposition of one matrix between two passes, with the unresolved eigenvalues first."""

    passes: jax.Array | int  # how many have followed the first `eigh`
    values: jax.Array
    vectors: jax.Array  # one eigenvector in each column
    unresolved: jax.Array  # whether each eigenvalue needs another pass


@with_default_promotion  # `vmap` and `jvp` may trace this function again, after the public call has returned
def _eigh_in_passes(matrix: jax.Array, mean: jax.Array) -> _Pair:
    """Returns the eigenvalues and eigenvectors of `matrix + meanᵀ mean`.

    Each pass resolves the eigenvalues that lie within a few powers of ten of the largest unresolved one.
    """
    resolved_ratio = jnp.finfo(matrix.dtype).eps ** (1 / 3)
    variances = jnp.diagonal(matrix)
    diagonal = variances + mean**2
    errors = _rounding_errors(variances, mean)
    # No pass looks below the least eigenvalue that can be told from 0. A large mean lowers that eigenvalue.
    mean_to_spread = jnp.where(variances > errors, factors.ratio(diagonal, variances), 1).max()
    least_value = _relative_error(matrix) * jnp.where(diagonal > 0, diagonal, jnp.inf).min() / mean_to_spread
    # A feature that was always zero gets a large negative eigenvalue, which the first pass resolves.
    matrix -= jnp.diag(jnp.where(diagonal == 0, diagonal.max(), 0))

    def in_basis(vectors: jax.Array) -> jax.Array:
        return _matmul(vectors.T, _matmul(matrix, vectors)) + factors.outer(_matmul(mean, vectors))

    def mark_resolved(progress: _Progress) -> _Progress:
        passes, values, vectors, unresolved = progress
        bound = resolved_ratio * jnp.where(unresolved, abs(values), 0).max()
        unresolved &= (abs(values) < bound) & (bound > least_value)
        order = jnp.argsort(~unresolved)
        return _Progress(passes, values[order], vectors[:, order], unresolved[order])

    def next_pass(progress: _Progress) -> _Progress:
        passes, values, vectors, unresolved = progress
        # The unresolved vectors hold a rounding error's worth of the resolved ones, whose eigenvalues are
        # huge by comparison. Project that part out first.
        leaks = factors.ratio(in_basis(vectors), values[:, None])
        is_significant = ~unresolved & (abs(values) > _matmul(errors, vectors**2))
        vectors -= _matmul(vectors, jnp.where(is_significant[:, None] & unresolved, leaks, 0))
        subspace = jnp.where(unresolved[:, None] & unresolved, in_basis(vectors), 0)
        # A diagonal above all of the subspace's eigenvalues keeps the resolved ones last in `eigh`'s order.
        above_all = 2 * abs(subspace).sum(0).max() + jnp.finfo(matrix.dtype).tiny
        new_values, rotation = jnp.linalg.eigh(subspace + jnp.diag(jnp.where(unresolved, 0, above_all)))
        new_vectors = _matmul(vectors, jnp.where(unresolved[:, None], rotation, 0))
        values = jnp.where(unresolved, new_values, values)
        vectors = jnp.where(unresolved, new_vectors, vectors)
        return mark_resolved(_Progress(passes + 1, values, vectors, unresolved))

    def is_unfinished(progress: _Progress) -> jax.Array:
        return (progress.passes < _MOST_PASSES) & progress.unresolved.any()

    values, vectors = jnp.linalg.eigh(matrix + factors.outer(mean))
    first = mark_resolved(_Progress(0, values, vectors, jnp.ones_like(diagonal, bool)))
    last = jax.lax.while_loop(is_unfinished, next_pass, first)
    return last.values, last.vectors
