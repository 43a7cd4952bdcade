"""How stored factors name their format, and where they keep the record of their objective."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax

from .._serialization import when_imported
from ._objective import Record

_TABLES_ALONE, _WITH_OBJECTIVE = "wals_format_1", "wals_format_2"


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    """The format's name is the record's key in the tree, so `jit` and checkpoint libraries check it."""

    record: Record | None = None

    @property
    def name(self) -> str:
        return _TABLES_ALONE if self.record is None else _WITH_OBJECTIVE

    def __repr__(self) -> str:
        return self.name


jax.tree_util.register_pytree_with_keys(
    Version,
    lambda version: ([(jax.tree_util.GetAttrKey(version.name), version.record)], None),
    lambda _, children: Version(*children),
)


def record_of(version: Any) -> Record | None:
    """From a `Version`, or from the dict that a restore without a target gives for one."""
    if isinstance(version, Version):
        return version.record
    names = list(version) if isinstance(version, Mapping) else [version]
    if names not in ([_TABLES_ALONE], [_WITH_OBJECTIVE]):
        raise ValueError(
            f"The factors have format version {', '.join(map(str, names))}, and this release reads "
            f"{_TABLES_ALONE} and {_WITH_OBJECTIVE}. Open them with the release that saved them."
        )
    return version[names[0]]


def holding(version: Any, record: Record | None) -> Any:
    """`version` with another record, in the same structure."""
    return Version(record) if isinstance(version, Version) else dict.fromkeys(version, record)


def _register(serialization: ModuleType) -> None:
    """Flax then restores either format into a target of either."""
    serialization.register_serialization_state(
        Version, lambda version: {version.name: version.record}, lambda _, state: Version(record_of(state))
    )


when_imported("flax.serialization", _register)
