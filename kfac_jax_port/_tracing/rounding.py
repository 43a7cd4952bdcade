"""How coarsely a model rounds on the way to its predictions."""

from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.program import Value, equations, upstream

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_DEFAULT_BITS = {"gpu": 10, "tpu": 7}  # of a float32 operand's mantissa in a product: TF32 and bfloat16


def rounding_error(value: Value) -> float:
    """The greatest relative error of one operation that leads to `value`."""
    steps = {own.producer for own in upstream([value]) if own.producer}
    bits = [found for step in steps for eqn in equations(step.eqn) for found in _mantissa_bits(eqn)]
    return 2.0 ** -(min(bits, default=52) + 1)


def _mantissa_bits(eqn: Any) -> list[int]:
    types = [getattr(variable.aval, "dtype", bool) for variable in eqn.outvars]
    bits = [eqn.params["mantissa_bits"]] if eqn.primitive.name == "reduce_precision" else []
    if eqn.primitive.name in _PRODUCTS:
        precision, backend = eqn.params["precision"] or (None,), jax.default_backend()
        if not isinstance(precision, tuple):  # an algorithm, which names its operands' types
            types += getattr(precision, "supported_lhs_types", None) or ()
        elif (
            jax.lax.Precision.HIGHEST not in precision
            and backend in _DEFAULT_BITS
            and jnp.float64 not in types
        ):
            bits.append(_DEFAULT_BITS[backend])
    return bits + [jnp.finfo(dtype).nmant for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
