"""The settings that the tuner may try."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from benchmarks.suite import search
from benchmarks.suite.optimizers import MOMENTUM, Setting
from benchmarks.suite.task import Task

_MIDDLE_RATE = 0.03


class _Axis(NamedTuple):
    value: Callable[[int], float]
    indices: range = range(-16, 17)


_AXES = {
    "rate": _Axis(lambda i: _MIDDLE_RATE * 2.0**i),
    "table_scale": _Axis(lambda i: 3.0**i),
    "momentum": _Axis(lambda i: max(0.0, round(1 - 0.1 * 2**i, 6)), range(-5, 5)),
    "beta2": _Axis(lambda i: 1 - 0.001 * 10**i, range(3)),  # a longer memory than 0.999's outlasts every run
    "decoder_scale": _Axis(lambda i: 3.0**i),
    "weight_decay": _Axis(lambda i: 2.0**i, range(-8, 7)),
}


def fields(task: Task, optimizer: str) -> list[str]:
    """The fields of a `Setting` that are searched for this baseline on this task."""
    searched = {
        "rate": True,
        "table_scale": task.has_tables and task.has_layers,
        "momentum": optimizer in MOMENTUM,
        "beta2": optimizer in ("adam", "muon", "soap"),
        "decoder_scale": "decoder" in task.roles,
        "weight_decay": task.decays,
    }
    return [name for name, wanted in searched.items() if wanted]


def best(loss: Callable[[Setting], float], start: Setting, searched: Collection[str]) -> Setting:
    """A setting with no better neighbour. The fields that are not `searched` stay as in `start`."""

    def nearest(axis: _Axis, value: float) -> int:
        return min(axis.indices, key=lambda i: abs(axis.value(i) - value))

    origin = {name: nearest(_AXES[name], value) for name, value in start._asdict().items()}

    def setting(index: search.Index) -> Setting:
        own = zip(origin, index, strict=True)
        return start._replace(**{name: _AXES[name].value(i) for name, i in own if name in searched})

    def loss_at(index: search.Index) -> float:
        own = zip(origin, index, strict=True)
        allowed = all(i in _AXES[name].indices if name in searched else i == origin[name] for name, i in own)
        return loss(setting(index)) if allowed else math.inf

    return setting(search.descend(loss_at, tuple(origin.values())))
