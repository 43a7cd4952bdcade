"""The `blocks=` and `estimator=` options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_jax_port._trees import PyTree, by_path, by_prefix, for_params

ESTIMATORS = ("auto", "sampled", "exact", "empirical")
_SIDES = {"full": True, "diagonal": False, "auto": None}


class Request(NamedTuple):
    """A kind of block. The rules name those that they serve."""

    kind: str = "auto"  # its label in `blocks=`
    by_layer: bool = False  # whether it is a matrix of a layer's inputs and outputs, and not one long vector
    by_example: bool = False  # whether it needs each example's own gradient
    input_full: bool | None = None
    output_full: bool | None = None


# What "auto" stands for: for a layer; for any other use, over many steps or in one batch; and for no use.
KRONECKER = Request("kronecker", by_layer=True)
SQUARED, DIAGONAL = Request("squared_gradient"), Request("diagonal", by_example=True)
NONE = Request("none")


def check_estimator(estimator: Any) -> None:
    if estimator not in ESTIMATORS:
        raise ValueError(f"`estimator` is {estimator!r}, which is unknown. Choose from {ESTIMATORS}.")


def read_requests(blocks: Any, params: PyTree, kinds: Sequence[Request]) -> dict[str, Request]:
    """Each named parameter's request, from a label, a partial tree of them, or a function that gives one."""
    labels = by_path(for_params(blocks, params))
    paths = by_prefix("blocks", {path: path for path in labels}, params)
    requests = {path: _parse(label, path, kinds) for path, label in labels.items()}  # the overridden too
    return {name: requests[path] for name, path in paths.items()}


def _parse(label: Any, path: str, served: Sequence[Request]) -> Request:
    kind, _, rest = str(label).partition(":")
    sides = [side.strip() for side in rest.split(",")]
    kinds = {request.kind: request for request in (Request(), *served)}
    if kind in kinds and not rest:
        return kinds[kind]
    if kind in kinds and kinds[kind].by_layer and len(sides) == 2 and set(sides) <= set(_SIDES):
        return kinds[kind]._replace(input_full=_SIDES[sides[0]], output_full=_SIDES[sides[1]])
    raise ValueError(
        f"`blocks` asks for {label!r} at {path or 'the root'!r}, which is no kind of block. Choose from "
        f"{tuple(kinds)}, or 'kronecker:INPUT,OUTPUT' with each side 'full', 'diagonal' or 'auto'."
    )
