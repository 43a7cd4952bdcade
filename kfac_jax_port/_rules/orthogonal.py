"""Dense layers, convolutions and experts by default: `A⁻¹ M G⁻¹`, orthogonalized in the whitened space."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Gradients, Leaves, Steps
from kfac_jax_port._rules.kronecker import Kronecker, KroneckerState
from kfac_jax_port._rules.sizing import to_unit_change, unseen_share

_QUINTIC = 3.4445, -4.775, 2.0315  # Muon's, by Keller Jordan and others
_TURNS = 2
_SMALL_SIDE, _SMALL_STACK = 257, 8

_Operands = tuple[jax.Array, jax.Array, jax.Array]


class Polar(NamedTuple):
    step: jax.Array  # U
    change: jax.Array  # tr(UᵀAU), for the damped A
    length: jax.Array  # tr(UᵀU)


class Orthogonal(Kronecker):
    title, momentum_first, needs_orthogonalize = "orthogonal", True, True

    def relative_damping(self) -> tuple[Any, Any]:
        return settings.ORTHOGONAL_INPUT_DAMPING, settings.ORTHOGONAL_OUTPUT_DAMPING

    def norms(self, gradients: Gradients) -> jax.Array:
        return factors.norm(self.fold(gradients))

    def apply(self, state: KroneckerState, context: Context) -> tuple[Steps, KroneckerState]:
        return self._sized(orthogonalize(*self._operands(state, context)), state, context)

    @classmethod
    def apply_all(cls, stacks: Sequence[Self], states: Leaves, context: Context) -> list[tuple[Steps, Any]]:
        """On an accelerator small layers are padded to one shape: their time is that of their launches."""
        small = [stack for stack in stacks if stack._is_small and stack.block.dtype == stacks[0].block.dtype]
        if len(small) < 2:
            return super().apply_all(stacks, states, context)
        operands = [stack._operands(states[stack.name], context) for stack in small]
        found = jax.lax.platform_dependent(operands, cpu=_one_by_one, default=_together)
        done = {s: s._sized(polar, states[s.name], context) for s, polar in zip(small, found, strict=True)}
        return [done.get(stack) or stack.apply(states[stack.name], context) for stack in stacks]

    @property
    def _is_small(self) -> bool:
        full = self.block.input_full and self.block.output_full
        return full and max(self.block.shape[1:]) <= _SMALL_SIDE and self.spans[-1][1].stop <= _SMALL_STACK

    def _operands(self, state: Any, context: Context) -> _Operands:
        return self.fold(context.gradients), state.inverses.input, state.inverses.output

    def _sized(self, polar: Polar, state: KroneckerState, context: Context) -> tuple[Steps, KroneckerState]:
        (step, damped_change, length), shift = polar, state.inverses.shift
        change = jnp.maximum(damped_change - shift * length, 1e-6 * shift * length)
        change += unseen_share(self.block, state.statistics.rows, context) * length
        scale = to_unit_change(self.block, change, state.inverses, context)
        steps = self.unfold(step * scale[:, None, None], context)
        return steps._replace(squares=length * scale * scale), state  # which takes no pass over the step


def _one_by_one(operands: list[_Operands]) -> list[Polar]:
    return [orthogonalize(*own) for own in operands]


def _together(operands: list[_Operands]) -> list[Polar]:
    """Zeros around a matrix add no singular value, so they leave its result as it was."""
    step, *sums = orthogonalize(*map(factors.joined, zip(*operands, strict=True)))
    shapes = [matrix.shape for matrix, _, _ in operands]
    parts = factors.cut(step, shapes), *(factors.cut(x, [shape[:1] for shape in shapes]) for x in sums)
    return list(map(Polar, *parts))


def orthogonalize(matrix: jax.Array, input_inverse: jax.Array, output_inverse: jax.Array) -> Polar:
    """A multiple of `U = A^-½ polar(A^-½ M G^-½) G^-½`, with `polar` roughly.

    That is `A⁻¹ M G⁻¹` times the inverse root of its product with `Mᵀ`, so neither factor needs a root.
    """
    matrix = matrix / factors.per_group(factors.largest(matrix), matrix)
    half = factors.right(matrix, output_inverse)
    step = factors.left(input_inverse, half)
    _, inputs, outputs = matrix.shape
    if 1 < outputs <= inputs:
        root = _inverse_root(factors.product(matrix.mT, step))
        step, half = factors.product(step, root), factors.product(half, root)
    elif 1 < inputs < outputs:
        root = _inverse_root(factors.product(step, matrix.mT))
        step, half = factors.product(root, step), factors.product(root.mT, half)
    return Polar(step, factors.inner(step, half), factors.inner(step, step))  # `half` is still A·step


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
