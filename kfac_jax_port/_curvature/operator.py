"""The curvature as an operator on parameter trees."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Block
from kfac_jax_port._checks import check_range, check_same_shapes, with_default_promotion
from kfac_jax_port._curvature import spectrum
from kfac_jax_port._curvature.blockwise import apply_blocks
from kfac_jax_port._curvature.spectrum import Damping, Eigen
from kfac_jax_port._eigen import eigen
from kfac_jax_port._rows import is_row_sparse
from kfac_jax_port._rules.base import Rule
from kfac_jax_port._trees import Leaves, PyTree, Split, by_prefix, is_array, named, replace, shapes_of

_STATIC = {"static": True}
_LARGEST_DENSE = 1 << 15  # parameters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fisher:
    """The block-diagonal Fisher matrix `F` that `fisher` returns. It is a pytree, and `c * F` scales it.

    Vectors are trees like the parameters, and a `RowSparse` leaf comes back row-sparse. Damping is
    absolute and exact: it stands for `F + damping·I`. It is a number, or a tree of numbers like the
    parameters or a prefix of them. Where the damped matrix is singular, a negative power is the
    pseudo-inverse's.

    The first method that takes a damping decomposes the factors, and later calls use that, at any damping.
    """

    _statistics: Leaves  # by block, in its rule's type
    _examples: jax.Array
    _is_mean: jax.Array  # not static, so that `merge` may change it in a scan
    _is_stated: jax.Array  # whether a call of `merge` said so
    _rules: tuple[Rule, ...] = dataclasses.field(metadata=_STATIC)
    _like: Split = dataclasses.field(metadata=_STATIC)  # the parameters, with a shape in place of each array
    _spectra: Leaves = dataclasses.field(default_factory=dict)  # by block, after `decomposed`

    __array_ufunc__ = None  # makes NumPy defer to __rmul__

    @with_default_promotion
    def matvec(self, v: PyTree) -> PyTree:
        """`F v`."""
        return self._apply(spectrum.sandwich, self._factors(), v)

    @with_default_promotion
    def solve(self, v: PyTree, damping: Any = 0.0) -> PyTree:
        """`(F + damping·I)⁻¹ v`."""
        return self._apply(spectrum.solve, self._damped(damping), v)

    @with_default_promotion
    def power(self, v: PyTree, exponent: Any, damping: Any = 0.0) -> PyTree:
        """`(F + damping·I)^exponent v`. A kernel and its bias must have the same damping."""
        damped = self._damped(damping)
        for name, ((kernel, bias), *_) in damped.items():
            if bias is not None and _is_known((kernel, bias)):
                raise ValueError(
                    f"`damping` is {kernel} for {name!r} and {bias} for its bias. They share a block, whose "
                    "power then has no closed form. Give both one damping, or use `solve` or `sample`."
                )
        return self._apply(spectrum.power, {name: (exponent, *own) for name, own in damped.items()}, v)

    @with_default_promotion
    def sample(self, key: jax.Array, damping: Any = 0.0) -> PyTree:
        """A draw from `N(0, (F + damping·I)⁻¹)`. Add the parameters for one from Laplace's posterior."""
        keys, noise = iter(jax.random.split(key, len(self._shapes))), {}
        for block in self._blocks:
            for name, shape in zip(block.names, block.shapes, strict=True):
                noise[name] = jax.random.normal(next(keys), shape, block.dtype)
        drawn, like = apply_blocks(spectrum.colour, self._blocks, self._damped(damping), noise), self._leaves
        return self._tree({name: x.astype(like[name].dtype) for name, x in drawn.items()})

    @with_default_promotion
    def logdet(self, damping: Any = 0.0) -> jax.Array:
        """`log det(F + damping·I)`, over the floating-point parameters."""
        return _logdet(list(self._damped(damping).values()))

    @with_default_promotion
    def diagonal(self) -> PyTree:
        """The diagonal of `F`, as a tree like the parameters, in float32 at least."""
        leaves: Leaves = {}
        sides = self._factors()
        for block in self._blocks:
            inputs, outputs = map(factors.diagonal, sides[block.name])
            leaves |= block.unfold(inputs[:, :, None] * outputs[:, None])
        return self._tree(leaves)

    @with_default_promotion
    def decomposed(self) -> "Fisher":
        """The same operator, with its factors' decompositions among its arrays.

        An operator that is an argument of a jitted function cannot keep them between calls, so pass this.
        """
        return dataclasses.replace(self, _spectra=self._decompositions())

    @with_default_promotion
    def trace(self) -> jax.Array:
        """The trace of `F`."""
        traces = ((factors.trace(a) * factors.trace(g)).sum() for a, g in self._factors().values())
        return sum(traces, jnp.zeros((), jnp.float32))

    @with_default_promotion
    def to_dense(self) -> jax.Array:
        """`F` as a matrix, in the order of `jax.flatten_util.ravel_pytree`."""
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        dtype = jnp.result_type(jnp.float32, *(block.dtype for block in self._blocks))
        if (total := sum(sizes)) > _LARGEST_DENSE:
            raise ValueError(
                f"The dense matrix of {total:,} parameters would take {total**2 * dtype.itemsize:,} bytes. "
                "Use `matvec` or `solve`."
            )

        def column(flat: jax.Array) -> jax.Array:
            parts = zip(self._shapes.items(), jax.lax.split(flat, sizes), strict=True)
            result = self.matvec({name: part.reshape(shape) for (name, shape), part in parts})
            return jnp.concatenate([result[name].ravel() for name in self._shapes])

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
            is_average = is_mean & _has_the_scale(path)
            return jnp.where(is_average, ours + share * (theirs - ours), ours + theirs)

        statistics = jax.tree.map_with_path(combine, self._statistics, other._statistics)
        return Fisher(statistics, examples, is_mean, is_stated, self._rules, self._like)

    @with_default_promotion
    def __mul__(self, scale: Any) -> "Fisher":
        """The operator of the loss times a number that is not negative."""
        if isinstance(scale, Fisher) or jnp.ndim(scale):
            raise TypeError("A Fisher is multiplied by a scalar alone. For a vector, use `matvec`.")
        check_range("scale", scale, 0)

        def scaled(x: jax.Array) -> jax.Array:
            return (x * scale).astype(x.dtype)

        statistics = jax.tree.map_with_path(
            lambda p, x: scaled(x) if _has_the_scale(p) else x, self._statistics
        )
        spectra = {name: (a, g._replace(values=scaled(g.values))) for name, (a, g) in self._spectra.items()}
        return dataclasses.replace(self, _statistics=statistics, _spectra=spectra)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Fisher":
        return self * (1 / divisor)

    @functools.cached_property
    def _blocks(self) -> tuple[Block, ...]:
        return tuple(rule.block for rule in self._rules)

    @functools.cached_property
    def _leaves(self) -> Leaves:
        return named(self._like.join())

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes_of(self._leaves)

    def _tree(self, leaves: Leaves) -> PyTree:
        """Like a gradient, it has zeros for integer parameters, and None for what is no array."""
        rest = {name: x for name, x in self._leaves.items() if name not in leaves}
        rest = {name: jnp.zeros(x.shape, x.dtype) if is_array(x) else None for name, x in rest.items()}
        return replace(self._like.join(), leaves | rest)

    def _factors(self) -> Leaves:
        return _factors_of(self._rules, self._statistics)

    def _decompositions(self) -> Leaves:
        if self._spectra:
            return self._spectra
        return self._kept if _is_known(self._statistics) else self._decompose()  # a kept tracer would leak

    def _decompose(self) -> Leaves:
        return {name: tuple(Eigen(*eigen(x)) for x in sides) for name, sides in self._factors().items()}

    @functools.cached_property
    def _kept(self) -> Leaves:
        with jax.core.eval_context():  # now, also for a jitted function that closes over the operator
            return self._decompose()

    def _damped(self, damping: PyTree) -> Leaves:
        """By block: its damping, and the decompositions of its two factors."""
        values = by_prefix("damping", damping, self._leaves, [n for b in self._blocks for n in b.names])
        for value in jax.tree.leaves(damping):
            if getattr(value, "ndim", 0):
                raise TypeError(
                    f"`damping` holds an array of shape {value.shape}. Give a number for each parameter."
                )
            check_range("damping", value, 0)
        damped, spectra = {}, self._decompositions()
        for block in self._blocks:
            kernel, bias = values[block.name], values[block.names[-1]]
            alike = bias is kernel or (_is_known((kernel, bias)) and bias == kernel)
            damped[block.name] = Damping(kernel, None if alike else bias), *spectra[block.name]
        return damped

    def _apply(self, fn: Callable[..., jax.Array], arguments: Leaves, v: PyTree) -> PyTree:
        leaves = named(v, is_row_sparse)
        check_same_shapes(self._shapes, shapes_of(leaves), "the vector", "the one given to `fisher`")
        results = apply_blocks(
            fn, self._blocks, arguments, {n: leaves[n] for b in self._blocks for n in b.names}
        )
        results |= {n: jnp.zeros_like(x) for n, x in leaves.items() if n not in results and is_array(x)}
        return replace(v, results, is_row_sparse)


@jax.jit(static_argnums=0)
def _factors_of(rules: tuple[Rule, ...], statistics: Leaves) -> Leaves:
    return {rule.name: rule.factors(statistics[rule.name]) for rule in rules}


@jax.jit
def _logdet(blocks: list[Any]) -> jax.Array:
    return sum((spectrum.logdet(*own) for own in blocks), jnp.zeros((), jnp.float32))


def _is_known(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _has_the_scale(path: Any) -> bool:
    """Whether a statistic grows with the loss. The others are sums over the layer's inputs."""
    return path[-1].name not in ("input", "rows")


@functools.cache
def register_with(serialization: ModuleType) -> None:
    """Teaches `flax.serialization` an operator's arrays. Unlike Orbax, it does not go by the pytree."""
    fields = [field.name for field in dataclasses.fields(Fisher) if not field.metadata]

    def arrays(operator: Fisher) -> Leaves:
        return {name: getattr(operator, name) for name in fields}

    serialization.register_serialization_state(
        Fisher,
        lambda operator: serialization.to_state_dict(arrays(operator)),
        lambda like, state: dataclasses.replace(like, **serialization.from_state_dict(arrays(like), state)),
    )
