"""The `blocks=` and `estimator=` options."""

from typing import Any, NamedTuple

from kfac_jax_port import _rules
from kfac_jax_port._trees import PyTree, by_prefix, for_params, named

ESTIMATORS = ("auto", "sampled", "exact", "empirical")
_SIDES = {"full": True, "diagonal": False, "auto": None}


class Request(NamedTuple):
    kind: str = "auto"
    input_full: bool | None = None
    output_full: bool | None = None


def check_estimator(estimator: Any) -> None:
    if estimator not in ESTIMATORS:
        raise ValueError(f"`estimator` is {estimator!r}, which is unknown. Choose from {ESTIMATORS}.")


def read_requests(blocks: Any, params: PyTree) -> dict[str, Request]:
    """Each named parameter's request, from a label, a partial tree of them, or a function that gives one."""
    labels = by_prefix("blocks", for_params(blocks, params), named(params))
    return {name: _parse(label, name) for name, label in labels.items()}


def _parse(label: Any, path: str) -> Request:
    kind, _, rest = str(label).partition(":")
    sides = [side.strip() for side in rest.split(",")]
    kinds = ("auto", *dict.fromkeys(own for rule in _rules.RULES for own in rule.kinds))
    if kind in kinds and not rest:
        return Request(kind)
    if kind == "kronecker" and len(sides) == 2 and set(sides) <= set(_SIDES):
        return Request(kind, _SIDES[sides[0]], _SIDES[sides[1]])
    raise ValueError(
        f"`blocks` asks for {label!r} at {path!r}, which is no kind of block. Choose from "
        f"{kinds}, or 'kronecker:INPUT,OUTPUT' with each side 'full', 'diagonal' or 'auto'."
    )
