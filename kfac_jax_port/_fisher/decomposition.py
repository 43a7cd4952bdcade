"""The decompositions of an operator's full factors, as arrays that go with it into jitted functions.

They always have their places in the pytree, so that it has one structure for loops and checkpoints. A
checksum says whether they are those of the statistics beside them: they may be blank, or `jax.tree.map` may
have combined several operators.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._fisher.eigen import eigen
from kfac_jax_port._fisher.spectrum import Eigen
from kfac_jax_port._rules.base import Rule
from kfac_jax_port._trees import Leaves, working_dtype


class Spectra(NamedTuple):
    checksum: jax.Array
    sides: Leaves  # by block, an `Eigen` for each factor, or None for a diagonal one


@jax.jit(static_argnums=0)
def centred_factors(rules: tuple[Rule, ...], statistics: Leaves) -> Leaves:
    """By block, its two factors. The first lacks the outer product of the block's mean, if it has one."""
    return {rule.name: rule.factors(statistics[rule.name]) for rule in rules}


def decompose(rules: tuple[Rule, ...], statistics: Leaves, means: Leaves) -> Spectra:
    def side(factor: jax.Array, mean: jax.Array | None = None) -> Eigen | None:
        return Eigen(*eigen(factor, mean)) if factors.is_full(factor) else None

    found = centred_factors(rules, statistics).items()
    return Spectra(
        checksum(statistics), {name: (side(a, means.get(name)), side(g)) for name, (a, g) in found}
    )


@jax.jit(static_argnums=0)
def blank(rules: tuple[Rule, ...], statistics: Leaves) -> Spectra:
    def side(factor: jax.Array) -> Eigen | None:
        if not factors.is_full(factor):
            return None
        return Eigen(jnp.zeros_like(factors.diagonal(factor)), jnp.zeros_like(factor))

    sides = {name: tuple(map(side, both)) for name, both in centred_factors(rules, statistics).items()}
    return Spectra(jnp.zeros_like(checksum(statistics)), sides)


@jax.jit
def checksum(statistics: Leaves) -> jax.Array:
    """Of the full factors' diagonals. It is exact in any order of summing, and odd, so never a blank's."""
    total = jnp.uint32(0)
    for factor in filter(factors.is_full, jax.tree.leaves(statistics)):
        diagonal = jax.lax.stop_gradient(factors.diagonal(factor)).astype(working_dtype(factor.dtype))
        total += jax.lax.bitcast_convert_type(diagonal, jnp.uint32).sum(dtype=jnp.uint32)
    return 2 * total + 1
