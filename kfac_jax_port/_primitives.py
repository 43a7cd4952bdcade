"""The names of JAX's primitives: those that call a jaxpr, and the linear ones by what they do."""

from typing import Any

CALLS = ("jit", "closed_call", "core_call")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_REMAT = ("remat2", "checkpoint", "remat")

UNCHANGED = (
    *("convert_element_type", "copy", "copy_p", "device_put", "name", "optimization_barrier"),
    *("pvary", "reduce_precision", "reshard", "sharding_constraint", "mesh_cast"),
    *("layout_constraint", "relayout", "stage", "with_memory_space_constraint", "xla_metadata_value"),
)
SELECTIONS = ("slice", "split", "unstack", "gather", "dynamic_slice")
MOVES = (
    *SELECTIONS,
    *("reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "tile", "concatenate", "stack", "pad"),
    *("dynamic_update_slice", "scatter"),
)
ELEMENTWISE = ("add", "add_any", "sub", "neg", "mul", "div", "select_n")
SUMS = ("reduce_sum", "dot_general", "scatter-add", "cumsum", "reduce_window_sum")
LINEAR = frozenset((*UNCHANGED, *MOVES, *ELEMENTWISE, *SUMS))  # in each operand by itself, but for a divisor

# Under JAX's flag `jax_remat3`, one primitive stands for these, and a parameter's class says for which.
_HIGH_LEVEL = {"RematTraced": "remat", "CheckpointName": "name"}


def primitive_name(eqn: Any) -> str:
    """Returns the name of an equation's primitive, which is "remat" for each form of `jax.checkpoint`."""
    name = _HIGH_LEVEL.get(type(eqn.params.get("_prim")).__name__, eqn.primitive.name)
    return "remat" if name in _REMAT else name


def primitive_params(eqn: Any) -> dict[str, Any]:
    """Returns the parameters of what `primitive_name` names."""
    inner = eqn.params.get("_prim")
    return inner.params if type(inner).__name__ in _HIGH_LEVEL else eqn.params


def called(eqn: Any) -> Any:
    """Returns the jaxpr that a call, a custom derivative or a `remat` runs."""
    params = primitive_params(eqn)
    return next(value for value in params.values() if hasattr(value, "eqns"))
