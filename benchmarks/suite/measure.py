"""Replays a task's stored settings on fresh seeds, with all optimizers taking turns in one process."""

import dataclasses
import functools
import hashlib
import pickle
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.suite import ladder, store
from benchmarks.suite.ladder import Cost, Ladder
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Point, Runner, runners
from benchmarks.suite.task import Task

SEEDS = (1, 2, 3)
_CURVE_POINTS = 8


@dataclasses.dataclass
class Result:
    """One form of an optimizer at the task's budget. The lists hold a value a seed."""

    optimizer: str
    setting: Setting
    compile_seconds: float
    state_bytes: int
    trials: int  # the runs that tuned it
    losses: list[float]
    steps: list[int]  # the budget, or fewer after early stopping
    seconds: list[float]
    metrics: list[float]
    curve: list[Point]  # of the first seed
    calibrations: list[float] = dataclasses.field(default_factory=list)  # if the task has a sigmoid

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)


@dataclasses.dataclass
class Measurement:
    task: str
    steps: int
    batch_shape: tuple[int, ...]
    metric: str
    deep: bool
    results: dict[str, Result]  # by form
    costs: dict[str, list[Cost | None]]  # in a race, by baseline's form: K-FAC's to reach its loss, a seed
    ends: list[Point]  # of K-FAC's runs of each length, on the first seed


def measure(
    task: Task,
    settings: dict[str, Any],
    kept: Path,
    log: Callable[[str], None] = print,
) -> Measurement:
    """The result stays in the folder `kept`, to resume from."""
    forms = runners(task, (*task.baselines, "kfac"))
    inputs = repr((task.steps, settings, [*map(store.fingerprint, forms.values())]))
    path = kept / f"{task.name}-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}.pickle"
    if path.exists():
        log(f"{task.name}: kept from an interrupted replay")
        return pickle.loads(path.read_bytes())
    measurement = _measure(task, forms, settings, log)
    store.replace(path, pickle.dumps(measurement))
    return measurement


def _measure(
    task: Task,
    forms: dict[str, Runner],
    settings: dict[str, Any],
    log: Callable[[str], None],
) -> Measurement:
    def show(form: str, seed: int, steps: int, end: Point) -> None:
        if end.steps == steps or task.checks_every:
            figures = f"{end.steps} steps: loss {end.loss:.4f} in {end.seconds:.2f} s"
            log(f"{task.name} seed {seed}: {form}, {figures}")

    log(f"{task.name}: compiling")
    for runner in forms.values():
        runner.compile()
    seeds: list[dict[str, Ladder]] = []

    def costs(form: str) -> list[Cost | None]:
        return [own["kfac"].cost(own[form].point(task.steps).loss) for own in seeds]

    rivals = [form for form in forms if form != "kfac" and task.races]
    for seed in SEEDS:
        every = -(-task.steps // _CURVE_POINTS) if seed == SEEDS[0] else None
        own = {f: Ladder(forms[f], settings[f], seed, every, functools.partial(show, f, seed)) for f in forms}
        seeds.append(own)
        for runs in own.values():
            runs.point(task.steps)
        for form in rivals:  # makes K-FAC's other runs; their costs are read once they are timed again
            costs(form)
        ladder.retime(list(own.values()))

    def result(form: str, runner: Runner) -> Result:
        runs = [own[form].runs[task.steps] for own in seeds]
        return Result(
            runner.optimizer,
            seeds[0][form].setting(task.steps),
            runner.compile_seconds,
            runner.state_bytes,
            trials=len(settings[form]["trials"]),
            losses=[run.loss for run in runs],
            steps=[run.steps for run in runs],
            seconds=[own[form].point(task.steps).seconds for own in seeds],
            metrics=[float(task.test_metric(run.params)) for run in runs],
            curve=runs[0].curve,
            calibrations=[task.calibration(run.params) for run in runs] if task.calibration else [],
        )

    results = {form: result(form, runner) for form, runner in forms.items()}

    first = seeds[0]["kfac"]
    return Measurement(
        task.name,
        task.steps,
        task.batch_shape,
        task.metric,
        task.deep,
        results,
        costs={form: costs(form) for form in rivals},
        ends=[*map(first.point, sorted(first.runs))],
    )
