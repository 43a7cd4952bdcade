"""A `table_scale` that differs by table."""

from typing import Any

import jax

from kfac_jax_port._checks import check_range
from kfac_jax_port._curvature import Block
from kfac_jax_port._rules.base import Rule
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._trees import PyTree, by_path, by_prefix

USUAL = 1.5


def split(table_scale: Any) -> tuple[Any, PyTree]:
    """The number for any table, and the tree of those that have their own, or None."""
    if table_scale is None or jax.tree_util.all_leaves([table_scale]):
        check_range("table_scale", table_scale, 0)
        return table_scale, None
    for path, scale in by_path(table_scale).items():
        check_range(f"table_scale[{path!r}]", scale, 0)
    return USUAL, table_scale


def is_scaled(rule: Rule, block: Block) -> bool:
    return rule.takes_table_scale and block.is_lookup


def flat(tree: PyTree, stacking: Stacking, whole: PyTree) -> Any:
    """A scale for every group of `stacking`. `whole` is all that the loss takes."""
    scales = by_path(tree)
    paths = by_prefix("table_scale", {path: path for path in scales}, whole)
    tables = [rule.name for rule in stacking.rules if is_scaled(rule, rule.block)]
    trained = [name for block in stacking.plan.blocks for name in block.names]
    # A tree with a leaf for every parameter cannot help naming the others. Another optimizer's may be tables.
    useful = {path for name, path in paths.items() if name in tables or name not in trained}
    if not paths.keys() >= set(trained) and (idle := sorted(set(paths.values()) - useful)):
        raise ValueError(
            f"`table_scale` names {idle[0]!r}, where it would scale nothing: the tables are {tables}. "
            "Leave that out. `describe` says why a parameter is no table."
        )
    return stacking.constant(lambda _, block: scales[paths[block.name]] if block.name in paths else USUAL)
