"""Runs a task's stored settings on fresh seeds, with all optimizers by turns, for the command `suite`.

Results are by form, such as "lazy adam"; see `benchmarks.suite.forms`. The budget is the task's full number
of steps.
"""

import dataclasses
import hashlib
import math
import pickle
import statistics
from pathlib import Path

from benchmarks.reports import log
from benchmarks.suite import forms, race, store
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.race import Cost, RunsByLength
from benchmarks.suite.runner import Point, Runner, Trainer
from benchmarks.suite.task import Task

SEEDS = (1, 2, 3)  # of all reported figures; tuning has another
_CURVE_POINTS = 8


@dataclasses.dataclass
class Result:
    """One form's runs at the task's budget.

    Attributes:
        setting: The hyperparameters of the runs.
        compile_seconds: The time to trace and compile the step.
        trials: The number of runs that it took to tune the setting.
        curve: The training curve of the first seed.
        losses: The validation loss, for each seed.
        steps: The steps to that loss, for each seed: the budget, or fewer after early stopping.
        seconds: The time of those steps, for each seed.
        metrics: The task's test metric, for each seed.
        calibrations: The predicted over the true rate, for each seed; empty unless the output is a sigmoid.
    """

    setting: Setting
    compile_seconds: float
    trials: int
    curve: list[Point]
    losses: list[float] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    metrics: list[float] = dataclasses.field(default_factory=list)
    calibrations: list[float] = dataclasses.field(default_factory=list)

    @property
    def loss(self) -> float:
        """The mean validation loss over the seeds."""
        return statistics.fmean(self.losses)


@dataclasses.dataclass
class Measurement:
    """Everything that is measured on one task.

    Attributes:
        task: The task's name.
        steps: The task's budget.
        batch_shape: The leading axes of a batch.
        metric: The name of the test metric.
        deep: Whether the task counts among the deep ones, or else among the table tasks.
        rows: The number of rows in all of its tables.
        results: The runs at the budget, by form. K-FAC's are under "kfac".
        costs: By a baseline's form, what K-FAC needs to reach that baseline's final loss on each seed, or
            None where it never does. The dict is empty if the task is no race.
        ends: The results of K-FAC's runs of each length, on the first seed.
    """

    task: str
    steps: int
    batch_shape: tuple[int, ...]
    metric: str
    deep: bool
    rows: int
    results: dict[str, Result] = dataclasses.field(default_factory=dict)
    costs: dict[str, list[Cost | None]] = dataclasses.field(default_factory=dict)
    ends: list[Point] = dataclasses.field(default_factory=list)


def measure(task: Task, settings: dict[str, store.Tuned], cache: Path) -> Measurement:
    """Measures the task with the `settings` by form, or reads that measurement from the folder `cache`."""
    trainers = {form: forms.trainer(task, form) for form in (*task.baselines, "kfac")}
    fingerprints = [store.fingerprint(x) for x in trainers.values() if isinstance(x, Runner)]
    inputs = repr((task.steps, settings, fingerprints))
    path = cache / f"{task.name}-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}.pickle"
    if path.exists():
        log(f"{task.name}: kept from an interrupted replay")
        return pickle.loads(path.read_bytes())

    measurement = Measurement(task.name, task.steps, task.batch_shape, task.metric, task.deep, task.rows)
    for seed in SEEDS:
        runs = {form: _runs(form, trainer, settings[form], seed) for form, trainer in trainers.items()}
        targets = {form: of_form.point(task.steps).loss for form, of_form in runs.items()}
        raced = task.baselines if task.races else ()
        for form in raced:  # makes K-FAC's other runs; their costs are read after retiming
            runs["kfac"].cost(targets[form])
        race.retime(list(runs.values()))
        for form in raced:
            measurement.costs.setdefault(form, []).append(runs["kfac"].cost(targets[form]))
        for form, of_form in runs.items():
            _add_run(task, measurement.results, form, of_form, settings[form])
        measurement.ends = measurement.ends or [*map(runs["kfac"].point, sorted(runs["kfac"].runs))]
    store.write_atomically(path, pickle.dumps(measurement))
    return measurement


def _runs(form: str, trainer: Trainer, tuned: store.Tuned, seed: int) -> RunsByLength:
    """Returns one form's runs on one seed, each of which prints a line when it is made."""
    task = trainer.task

    def show(steps: int, point: Point) -> None:
        if point.steps == steps or task.checks_every:
            figures = f"{point.steps} steps: loss {point.loss:.4f} in {point.seconds:.2f} s"
            log(f"{task.name} seed {seed}: {form}, {figures}")

    every = math.ceil(task.steps / _CURVE_POINTS) if seed == SEEDS[0] else None
    return RunsByLength(trainer, tuned, seed, every, show)


def _add_run(
    task: Task, results: dict[str, Result], form: str, runs: RunsByLength, tuned: store.Tuned
) -> None:
    """Adds one seed's run at the budget to the form's `Result`, which it makes on the first seed."""
    run = runs.runs[task.steps]
    first = Result(runs.setting(task.steps), runs.trainer.compile_seconds, len(tuned["trials"]), run.curve)
    result = results.setdefault(form, first)
    result.losses.append(run.loss)
    result.steps.append(run.steps)
    result.seconds.append(runs.point(task.steps).seconds)
    result.metrics.append(float(task.test_metric(run.params)))
    if task.calibration:
        result.calibrations.append(task.calibration(run.params))
