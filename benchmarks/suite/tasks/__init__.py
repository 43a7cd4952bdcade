"""The tasks. The budget of a race ends where the tuned baselines still improve."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.suite.task import Task
from benchmarks.suite.tasks import (
    autoencoder,
    clinc150,
    codex,
    flights,
    globo,
    jester,
    kjv,
    movielens,
    reviews,
    sasrec,
    towers,
)

Builder = Callable[[str, Path], Task]
_WITHOUT_ADAGRAD = ("adam", "muon", "soap")  # it is far last on the tasks that these vary


def _variant(base: str, **changes: Any) -> Builder:
    return lambda name, folder: dataclasses.replace(TASKS[base](name, folder), **changes)


def _repeated(base: str, epochs: int) -> Builder:
    """The task for many epochs, against an AdamW that may also choose a shorter run."""

    def build(name: str, folder: Path) -> Task:
        task = TASKS[base](name, folder)
        changes: Any = {"baselines": ("adam",), "large_tables": False, "open_ended": False, "checks_every": 0}
        steps = epochs * task.steps_per_epoch
        return dataclasses.replace(task, steps=steps, repeats=True, decays=True, races=False, **changes)

    return build


TASKS: dict[str, Builder] = {
    "flights-1024": lambda name, _: flights.build(name, steps=280, batch_size=1024),
    "flights-8192": lambda name, _: flights.build(name, steps=35, batch_size=8192),
    "flights-4096": lambda name, _: dataclasses.replace(
        flights.build(name, steps=88, batch_size=4096, crosses=False), decays=True
    ),
    "flights-cancelled": lambda name, _: flights.build(name, steps=140, batch_size=2048, cancelled=True),
    "flights-stream": lambda name, _: flights.build_stream(name, steps=630, batch_size=512),
    "gowalla": towers.build_gowalla,
    "games-towers": towers.build_games,
    "clinc150": clinc150.build,
    "movielens": movielens.build,
    "codex": codex.build,
    "movielens-plain": movielens.build_plain,
    "globo": globo.build,
    "globo-stream": globo.build_stream,
    "ngrams": reviews.build_ngrams,
    "words": reviews.build_words,
    "jester": jester.build,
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
_SMALL = (
    "flights-4096",
    "flights-8192",
    "flights-cancelled",
    "gowalla",
    "games-towers",
    "clinc150",
    "movielens-plain",
    "codex",
)
EPOCHS = {f"{name}-x8": _repeated(name, 8) for name in _SMALL} | {"jester-x4": _repeated("jester", 4)}
TASKS |= EPOCHS


def load(name: str, folder: str | Path = "data") -> Task:
    """The task `name`, on the data in `folder`. The flights need no folder."""
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    return TASKS[name](name, Path(folder))
