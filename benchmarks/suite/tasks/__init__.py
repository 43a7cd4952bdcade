"""The tasks. The budget of a race ends where the tuned baselines still improve."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.suite.task import Task
from benchmarks.suite.tasks import autoencoder, clinc150, codex, flights, kjv, movielens, sasrec, towers

Builder = Callable[[str, Path], Task]
_WITHOUT_ADAGRAD = ("adam", "muon", "soap")  # it is far last on the tasks that these vary


def _variant(base: str, **changes: Any) -> Builder:
    return lambda name, folder: dataclasses.replace(TASKS[base](name, folder), **changes)


TASKS: dict[str, Builder] = {
    "flights-1024": lambda name, _: flights.build(name, steps=280, batch_size=1024),
    "flights-8192": lambda name, _: flights.build(name, steps=35, batch_size=8192),
    "flights-4096": lambda name, _: dataclasses.replace(
        flights.build(name, steps=88, batch_size=4096, crosses=False), decays=True
    ),
    "flights-epochs": _variant("flights-4096", steps=350, races=False),
    "flights-cancelled": lambda name, _: flights.build(name, steps=140, batch_size=2048, cancelled=True),
    "flights-stream": lambda name, _: flights.build_stream(name, steps=630, batch_size=512),
    "gowalla": towers.build_gowalla,
    "games-towers": towers.build_games,
    "clinc150": clinc150.build,
    "movielens": movielens.build,
    "codex": codex.build,
    "sasrec": sasrec.build,
    "kjv-tied": lambda name, folder: kjv.build_words(name, folder, tied=True),
    "kjv-tied-long": _variant("kjv-tied", steps=800, baselines=_WITHOUT_ADAGRAD),
    "kjv-untied": lambda name, folder: kjv.build_words(name, folder, tied=False),
    "kjv-chars": kjv.build_characters,
    "kjv-chars-384": _variant("kjv-chars", steps=110, batch_shape=(384,), baselines=_WITHOUT_ADAGRAD),
    "autoencoder": autoencoder.build,
}
# These two run only by name, so that one data set does not count thrice in a mean.
SUITE = [name for name in TASKS if name not in ("flights-1024", "flights-4096")]


def load(name: str, folder: str | Path = "data") -> Task:
    """The task `name`, on the data in `folder`. The flights need no folder."""
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    return TASKS[name](name, Path(folder))
