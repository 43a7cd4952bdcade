"""What outlives a process: the tuned settings, and the cache of trials that lets tuning resume."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Runner, forms
from benchmarks.suite.task import Task

SETTINGS = Path(__file__).parent / "settings.json"
UNTUNED: dict[str, Any] = {"rate": 1.0, "steps": 1, "trials": [[]]}  # K-FAC's setting: one run, at any length


class SettingsError(Exception):
    """Stored settings or trials are missing, stale or damaged."""


def read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text()) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise SettingsError(
            f"{path} is no JSON ({error}): restore it, or delete it to start afresh."
        ) from error


def replace(path: Path, content: bytes) -> None:
    """Writes the file in one move, so that an interruption leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def write(path: Path, content: dict[str, Any]) -> None:
    # JSON has no infinity, so a diverged loss becomes null. A list of numbers stays on one line.
    text = json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=1)
    text = re.sub(r"\[[-+\d.,enul\s]+\]", lambda row: json.dumps(json.loads(row[0])), text)
    replace(path, f"{text}\n".encode())


def settings(task: Task, needed: Iterable[str], path: Path = SETTINGS) -> dict[str, Any]:
    """A task's settings by form. The baselines `needed` must have been tuned, and for this budget."""
    stored = read(path).get(task.name, {})

    def is_stale(name: str) -> bool:
        return any(stored.get(form, {}).get("steps") != task.steps for form in forms(task, name))

    if stale := " ".join(filter(is_stale, needed)):
        raise SettingsError(
            f"{path} has no settings of {task.name} at {task.steps} steps for: {stale}. "
            f"Run python -m benchmarks.suite {task.name} --tune {stale}"
        )
    return stored | {"kfac": UNTUNED}


def keep(path: Path, section: str, name: str, value: Any) -> None:
    """Stores one entry, and leaves those that another process stored meanwhile."""
    stored = read(path)
    stored.setdefault(section, {})[name] = value
    write(path, stored)


def fingerprint(runner: Runner) -> str:
    """A hash of what decides a trial's loss: the step's program, the initial parameters and the data."""
    digest = hashlib.sha256(runner.lowered.as_text().encode())
    for array in jax.tree.leaves((runner.task.initial_params(0), runner.task.train)):
        digest.update(array.tobytes())
    return digest.hexdigest()[:12]


class Trials:
    """The validation losses of one optimizer on one task, each computed once and kept in `path`."""

    def __init__(self, path: Path, train: Callable[[Setting, int, int], float]) -> None:
        self._path, self._train, self._losses = path, train, read(path)

    def loss(self, setting: Setting, steps: int, seed: int = 0) -> float:
        key = " ".join(
            f"{k}={v:.6g}" for k, v in (setting._asdict() | {"steps": steps, "seed": seed}).items()
        )
        if key not in self._losses:
            self._losses[key] = str(self._train(setting, steps, seed))  # a string keeps "inf"
            write(self._path, self._losses)
        return float(self._losses[key])
