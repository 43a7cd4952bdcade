"""Evening out the singular values of `A⁻¹ M G⁻¹`, in the space that the factors whiten."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._rules.history import running_rms

_QUINTIC = 3.4445, -4.775, 2.0315  # Muon's, by Keller Jordan and others
_TURNS = 2


class Gram(NamedTuple):
    """The running mean of `MᵀA⁻¹M`, or of `MG⁻¹Mᵀ` if that is smaller."""

    matrix: jax.Array  # over the square of `norm`
    norm: jax.Array  # the running RMS of the whitened `M`


class Operands(NamedTuple):
    matrix: jax.Array  # M
    input_inverse: jax.Array
    output_inverse: jax.Array
    gram: Gram
    share: jax.Array  # of this `M` in it


class Polar(NamedTuple):
    step: jax.Array  # U
    change: jax.Array  # tr(UᵀAU), for the damped A
    gram: Gram


def orthogonalize(operands: Operands) -> Polar:
    """`A⁻¹ M G⁻¹` times a rough inverse root of the whitened Gram matrix, so neither factor needs a root.

    With this `M`'s own Gram matrix that is `A^-½ polar(A^-½ M G^-½) G^-½`, which shortens a rare label's
    gradient and lengthens the others'. With the running mean, the step is linear in `M`.
    """
    matrix, input_inverse, output_inverse, old, share = operands
    tall = matrix.shape[1] >= matrix.shape[2]
    half = factors.left(input_inverse, matrix) if tall else factors.right(matrix, output_inverse)
    own = factors.product(matrix.mT, half) if tall else factors.product(half, matrix.mT)
    inverse = output_inverse if tall else input_inverse

    square = jnp.maximum(
        factors.inner(own if factors.is_full(inverse) else factors.diagonal(own), inverse), 0
    )
    norm = running_rms(old.norm, factors.root(square), share)
    kept, added = (1 - share) * factors.ratio(old.norm, norm) ** 2, jnp.where(old.norm > 0, share, 1)
    mean = old.matrix * kept[:, None, None] + own * factors.ratio(added, norm * norm)[:, None, None]

    root = _inverse_root(factors.right(mean, inverse))
    side = factors.left(inverse, root)  # symmetric
    if tall:
        step, change = factors.product(half, side), factors.inner(side, factors.product(own, side))
    else:
        step = factors.product(side, half)
        change = factors.inner(step, factors.product(root, half))
    return Polar(step, change, Gram(mean, norm))


def one_by_one(operands: list[Operands]) -> list[Polar]:
    return [*map(orthogonalize, operands)]


def together(operands: list[Operands]) -> list[Polar]:
    """For matrices that are all tall or all wide. Zeros around one add no singular value."""
    found = orthogonalize(jax.tree.map(lambda *parts: factors.joined(parts), *operands))
    shapes = [Polar(own.matrix, own.share, own.gram) for own in operands]
    parts = jax.tree.map(lambda whole, *like: factors.cut(whole, [x.shape for x in like]), found, *shapes)
    return jax.tree.transpose(jax.tree.structure(found), None, parts)


def _inverse_root(gram: jax.Array) -> jax.Array:
    """Newton-Schulz turns. Two lift a singular value 12 times at most, so rounding noise stays small."""
    gram = factors.ratio(gram, factors.per_group(factors.trace(gram), gram))
    (a, b, c), identity, root = _QUINTIC, jnp.eye(gram.shape[-1], dtype=gram.dtype)[None], None
    for _ in range(_TURNS):
        turn = a * identity + b * gram + c * factors.product(gram, gram)
        root = turn if root is None else factors.product(root, turn)
        gram = factors.product(factors.product(gram, turn), turn)
    assert root is not None
    return root
