"""Finding the layers that stand alone between a model's tables and its loss."""

from collections.abc import Iterable, Mapping
from typing import Literal

from kfac_jax_port._tracing.program import Program, Value, downstream, upstream
from kfac_jax_port._tracing.uses import Linear, Lookup, Opaque, Use

Role = Literal["head", "tower", "under a head"]


def lone_layers(
    program: Program,
    uses: Mapping[str, list[Use]],
    bags: Iterable[Lookup],
    in_model: set[Value],
    tagged: set[Value],
) -> dict[str, Role]:
    """By name, the kernels that are linear in looked-up rows and have no other layer before or after them.

    A tower's output is multiplied by another learned vector. A head's meets none, so it is the prediction.
    Whatever is neither, or cannot be told, is left out. A table is "under a head" if it feeds no other layer.
    `tagged` are the values before a loss from `losses`.
    """
    own = [use for each in uses.values() for use in each if use.output in in_model]
    pooled = {bag.output for bag in bags}  # weights that pool a bag by hand are no layer after it
    own = [use for use in own if not (isinstance(use, Linear) and use.output in pooled)]
    hides_layers = any(isinstance(x, Opaque) and len(program.params[x.name].shape) > 1 for x in own)
    if hides_layers or not any(isinstance(use, Lookup) for use in own):
        return {}
    kernels = [use for use in own if isinstance(use, Linear) and use.kind in ("dense", "convolution")]
    before = upstream(value for use in kernels for value in use.operands)
    after = downstream(program, (use.output for use in kernels))
    learned = {value for value in downstream(program, program.params.values()) if value.is_data}

    def role(use: Use) -> Role | None:
        if not isinstance(use, Linear) or use.kind != "dense" or use.output in before:
            return None
        is_first = after.isdisjoint(use.operands) and any(value.holds_rows for value in use.operands)
        if not is_first or any(map(_joins_features, upstream(use.operands))):
            return None
        reached = downstream(program, [use.output])
        return _role(reached & tagged if use.output in tagged else reached, learned)

    roles: dict[str, set[Role | None]] = {}
    for use in own:
        roles.setdefault(use.name, set()).add(role(use))
    found: dict[str, Role] = {name: one for name, (one, *others) in roles.items() if one and not others}
    if "head" in found.values():
        heads = upstream(x for use in kernels if found.get(use.name) == "head" for x in use.operands)
        rest = upstream(x for use in kernels if found.get(use.name) != "head" for x in use.operands)
        tables = {use.name for use in own if isinstance(use, Lookup)} - {use.name for use in kernels}
        found |= {name: "under a head" for name in tables if program.params[name] in heads - rest}
    return found


def _joins_features(value: Value) -> bool:
    """Other inputs beside the rows are not noise, and need their whitening."""
    step = value.producer
    if step is None or not value.holds_rows or step.name not in ("concatenate", "stack", "add", "sub"):
        return False
    return any(x.is_data and not x.holds_rows for x in step.inputs)


def _role(reached: set[Value], learned: set[Value]) -> Role | None:
    """From the values that a layer's output reaches, and all that depend on parameters and on the data."""
    is_mixed = False
    for value in reached:
        if (step := value.producer) is None or step.bodies:
            continue
        operands = learned.intersection(step.inputs)
        if operands & reached and operands - reached and step.name in ("mul", "dot_general"):
            return "tower"
        # Parts of one output may meet too, as where a single call serves both towers. Scalars are losses.
        meet = operands & reached and (operands - reached or sum(x.holds_rows for x in operands) > 1)
        is_mixed |= bool(meet and value.shape)
    return None if is_mixed else "head"
