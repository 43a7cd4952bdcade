"""How coarsely a model rounds on the way to its predictions."""

import math
from typing import Any

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from kfac_jax_port._placement import default_platform
from kfac_jax_port._tracing.program import Value, equations, upstream

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
# The bits of mantissa in the types that a preset's name can begin with. TF32 has no dtype to ask.
_BITS = {"F8E4M3FN": 3, "BF16": 7, "F16": 10, "TF32": 10, "F32": 23, "F64": 52}


def rounding_error(value: Value) -> float:
    """The greatest relative error of one operation that leads to `value`."""
    steps = {own.producer for own in upstream([value]) if own.producer}
    bits = [found for step in steps for eqn in equations(step.eqn) for found in _mantissa_bits(eqn)]
    return 2.0 ** -(min(bits, default=52) + 1)


def _mantissa_bits(eqn: Any) -> list[int]:
    """Lists the bits of mantissa that are left after each rounding in one operation."""
    bits = _bits_of_types(eqn.outvars)
    if eqn.primitive.name == "reduce_precision":
        return [*bits, eqn.params["mantissa_bits"]]
    if eqn.primitive.name not in _PRODUCTS or not bits:
        return bits
    precision = eqn.params["precision"]
    if isinstance(precision, (DotAlgorithm, DotAlgorithmPreset)):
        # JAX accepts an algorithm for a convolution, and then compiles it with the default precision.
        if eqn.primitive.name != "conv_general_dilated" and precision is not DotAlgorithmPreset.DEFAULT:
            return bits + _algorithm_bits(precision, eqn.invars)
        precision = None
    levels = precision or (Precision.DEFAULT,)
    if Precision.HIGHEST in levels or min(bits) == _BITS["F64"]:
        return bits
    on_tpu = _in_passes(_BITS["BF16"], 1 if Precision.DEFAULT in levels else 3)
    return bits + {"gpu": [_BITS["TF32"]], "tpu": [on_tpu]}.get(default_platform(), [])


def _algorithm_bits(algorithm: DotAlgorithm | DotAlgorithmPreset, operands: list[Any]) -> list[int]:
    """Lists the bits of mantissa that a product's algorithm keeps of its operands and of its sums."""
    if isinstance(algorithm, DotAlgorithm):
        types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        bits = [_in_passes(jnp.finfo(dtype).nmant, algorithm.num_primitive_operations) for dtype in types]
    elif (type_name := algorithm.name.split("_")[0]) in _BITS:
        _, _, passes = algorithm.name.partition("_X")
        bits = [_in_passes(_BITS[type_name], int(passes or 1))]
    else:  # "ANY_F8" multiplies the operands in the types that they come in
        bits = _bits_of_types(operands)
    sums = algorithm.accumulation_type
    return bits if sums is None else [*bits, jnp.finfo(sums).nmant]


def _in_passes(bits: int, passes: int) -> int:
    """Returns the bits that are kept if each operand is split into terms of `bits`, to multiply in pairs.

    Two terms take 3 or 4 passes, and three take 6 or 9. Each term also has its implicit leading bit.
    """
    return math.ceil(math.sqrt(passes)) * (bits + 1) - 1


def _bits_of_types(variables: list[Any]) -> list[int]:
    types = [getattr(variable.aval, "dtype", bool) for variable in variables]
    return [jnp.finfo(dtype).nmant for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
