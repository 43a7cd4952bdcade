"""Reads and writes what outlives a process: the tuned settings, and the cache that lets tuning resume.

settings.json maps a task's name, and then a baseline's form ("adam", "lazy adam", ...), to a `Tuned` record.
A trial is one training run that tuning makes.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from benchmarks.errors import SettingsError
from benchmarks.suite import forms
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Runner
from benchmarks.suite.task import Task

Tuned = dict[str, Any]
"""The result of tuning one baseline on one task, as JSON holds it. The keys are:

- the fields of a `Setting` that were searched, with their best values;
- "steps": the budget for which they were tuned;
- "loss": the best validation loss;
- "trials": a list for each trial, of all fields of its `Setting` and then its loss;
- "length", on tasks of many epochs: the length that did best, which may be below the budget;
- "lengths", on the task of the command `flights`: further records, tuned for other budgets.
"""

SETTINGS = Path(__file__).parent / "settings.json"
_UNTUNED: Tuned = {"rate": 1.0, "steps": 1, "trials": [[]]}  # K-FAC's record: one run, at any length


def read(path: Path) -> dict[str, Any]:
    """Returns the content of a JSON file, or an empty dict if there is no such file."""
    try:
        return json.loads(path.read_text()) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise SettingsError(
            f"{path} is no JSON ({error}): restore it, or delete it to start afresh."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Writes the file in one move, so that an interruption leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def write(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` as indented JSON. JSON has no infinity, so the loss of a diverged run becomes null."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    text = json.dumps(finite, indent=1)
    # Put each list of numbers back on one line.
    text = re.sub(r"\[[-+\d.,enul\s]+\]", lambda row: json.dumps(json.loads(row[0])), text)
    write_atomically(path, f"{text}\n".encode())


def settings(task: Task, needed: Iterable[str], path: Path = SETTINGS) -> dict[str, Tuned]:
    """Returns the task's records for the forms `needed`, and one for untuned K-FAC under "kfac".

    Raises:
        SettingsError: If one of those forms has not been tuned for the task's budget.
    """
    stored = read(path).get(task.name, {})
    records = {form: stored.get(forms.tuned_as(form), {}) for form in needed}
    stale = {forms.optimizer_of(form) for form, tuned in records.items() if tuned.get("steps") != task.steps}
    if names := " ".join(sorted(stale)):
        raise SettingsError(
            f"{path} has no settings of {task.name} at {task.steps} steps for: {names}. "
            f"Run python -m benchmarks suite {task.name} --tune {names}"
        )
    return records | {"kfac": _UNTUNED}


def save_tuned(path: Path, task_name: str, form: str, tuned: Tuned) -> None:
    """Stores one record in the settings' file, and leaves any that another process stored meanwhile."""
    stored = read(path)
    stored.setdefault(task_name, {})[form] = tuned
    write(path, stored)


def fingerprint(runner: Runner) -> str:
    """Returns a hash of what decides a trial's loss: the step's program, first parameters and data."""
    digest = hashlib.sha256(runner.lowered.as_text().encode())
    for array in jax.tree.leaves((runner.task.initial_params(0), runner.task.train)):
        digest.update(array.tobytes())
    return digest.hexdigest()[:12]


class Trials:
    """A cache, in the JSON file `path`, of the losses that `train(setting, steps, seed)` returns."""

    def __init__(self, path: Path, train: Callable[[Setting, int, int], float]) -> None:
        self._path = path
        self._train = train
        self._losses = read(path)

    def loss(self, setting: Setting, steps: int, seed: int = 0) -> float:
        """Returns the trial's loss. It trains only if the file does not hold that trial yet."""
        fields = setting._asdict() | {"steps": steps, "seed": seed}
        key = " ".join(f"{name}={value:.6g}" for name, value in fields.items())
        if key not in self._losses:
            self._losses[key] = str(self._train(setting, steps, seed))  # a string keeps "inf"
            write(self._path, self._losses)
        return float(self._losses[key])
