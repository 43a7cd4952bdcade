"""The `blocks=` and `estimator=` options."""

from typing import Any, NamedTuple

from kfac_jax_port import _rules
from kfac_jax_port._trees import PyTree, by_prefix, for_params, named, parts_and_leaves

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
    blocks = for_params(blocks, params)
    labels = {"/".join(parts): label for parts, label in parts_and_leaves(blocks)}
    paths = by_prefix("blocks", {path: path for path in labels}, named(params))
    requests = {path: _parse(label, path) for path, label in labels.items()}  # also those that are overridden
    return {name: requests[path] for name, path in paths.items()}


def _parse(label: Any, path: str) -> Request:
    kind, _, rest = str(label).partition(":")
    sides = [side.strip() for side in rest.split(",")]
    kinds = ("auto", *dict.fromkeys(own for rule in _rules.RULES for own in rule.kinds))
    if kind in kinds and not rest:
        return Request(kind)
    if kind == "kronecker" and len(sides) == 2 and set(sides) <= set(_SIDES):
        return Request(kind, _SIDES[sides[0]], _SIDES[sides[1]])
    raise ValueError(
        f"`blocks` asks for {label!r} at {path or 'the root'!r}, which is no kind of block. Choose from "
        f"{kinds}, or 'kronecker:INPUT,OUTPUT' with each side 'full', 'diagonal' or 'auto'."
    )
