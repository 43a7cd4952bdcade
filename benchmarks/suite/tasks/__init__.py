"""The suite's tasks by name. `load` builds one from the module for its data set, in this package.

To add a task, write a `Builder` and list it in `TASKS`. Choose its budget of steps so that the tuned
baselines still improve at its end, and tune them with `python -m benchmarks suite NAME --tune`.
"""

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
    hashed,
    jester,
    kjv,
    movielens,
    reviews,
    sasrec,
    towers,
)

Builder = Callable[[str, Path], Task]  # from the task's name and the folder of data sets
_WITHOUT_ADAGRAD = ("adam", "muon", "soap")  # Adagrad is far last on kjv-tied and kjv-chars


def _variant(base: str, **changes: Any) -> Builder:
    """Returns a builder of the task `base` with `changes` made to its fields."""
    return lambda name, folder: dataclasses.replace(TASKS[base](name, folder), **changes)


def _many_epochs(base: str, epochs: int) -> Builder:
    """Returns a builder of the task `base` for many `epochs`, against AdamW at its best length."""

    def build(name: str, folder: Path) -> Task:
        task = TASKS[base](name, folder)
        return dataclasses.replace(
            task,
            steps=epochs * task.steps_per_epoch,
            repeats=True,
            decays=True,
            races=False,
            baselines=("adam",),
            open_ended=False,
            checks_every=0,
        )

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
    "hashed": hashed.build,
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
LARGE = ["globo", "ngrams", "hashed", "words", "jester"]  # table tasks of over a million examples
DEEP = ["sasrec", "kjv-tied", "kjv-tied-long", "kjv-untied", "kjv-chars", "kjv-chars-384", "autoencoder"]
SUITE = [*LARGE, *DEEP]  # the races. A small table task's run is too short to time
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
MANY_EPOCHS = {f"{name}-x8": _many_epochs(name, 8) for name in _SMALL} | {
    "jester-x4": _many_epochs("jester", 4)
}
TASKS |= MANY_EPOCHS
# The small tasks that show what no race does: rare labels, a bag, early stopping, drift, and many epochs.
SPECIAL = ["flights-cancelled", "clinc150", "games-towers", "flights-stream", "globo-stream", *MANY_EPOCHS]


def load(name: str, folder: str | Path = "data") -> Task:
    """Builds the task `name` from the data sets in `folder`. The flights need no folder."""
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    return TASKS[name](name, Path(folder))
