"""Turns the suite's measurements into ratios and verdicts, for `report` and `plots`.

A form is an optimizer as some library runs it, such as "lazy adam"; see `benchmarks.suite.forms`. In a race,
K-FAC is timed to the final loss of each form.
"""

import dataclasses
import math
import statistics
from statistics import geometric_mean
from typing import Literal

from benchmarks.suite import forms
from benchmarks.suite.measure import Measurement
from benchmarks.suite.race import Cost

OUTSIDE, OURS = "hardest outside peer", "hardest of ours"  # the forms over which K-FAC gains the least time
MANY_ROWS = 100_000
RATIOS = ("steps", "seconds", "with_compiling", "with_tuning")  # the fields of a `Speedup`
_FEWEST_TASKS = 2  # in a mean


@dataclasses.dataclass(frozen=True)
class Speedup:
    """What a baseline needs for its final loss, over what K-FAC needs for it. Each list is by seed."""

    steps: list[float]
    seconds: list[float]  # of the steps alone
    with_compiling: list[float]  # the seconds of one run, if the user knows the baseline's setting
    with_tuning: list[float]  # the same, if the user makes all the runs that tuned it, on one compilation
    misses: int  # seeds on which K-FAC never reached the loss. They count as twice the baseline's steps


@dataclasses.dataclass(frozen=True)
class Summary:
    """The outcome of one task."""

    best: str  # the baseline's form with the lowest final loss
    speedups: dict[str, Speedup]  # by form, and under `OUTSIDE` and `OURS`; empty unless the task is a race
    verdict: Literal["lower", "level", "higher"]  # K-FAC's final loss; level is within the seeds' spread


def spread(values: list[float]) -> float:
    """Returns the standard deviation of the seeds' `values`, or NaN if a run diverged."""
    return statistics.stdev(values) if all(map(math.isfinite, values)) else math.nan


def _against(measurement: Measurement, form: str) -> Speedup:
    """Returns K-FAC's speed-up over one form."""
    kfac, baseline = measurement.results["kfac"], measurement.results[form]
    speedup = Speedup([], [], [], [], measurement.costs[form].count(None))
    for seed, cost in enumerate(measurement.costs[form]):
        steps, seconds = baseline.steps[seed], baseline.seconds[seed]
        cost = cost or Cost(2 * steps, 2 * steps * kfac.seconds[seed] / kfac.steps[seed])
        kfac_wait = kfac.compile_seconds + cost.seconds
        speedup.steps.append(steps / cost.steps)
        speedup.seconds.append(seconds / cost.seconds)
        speedup.with_compiling.append((baseline.compile_seconds + seconds) / kfac_wait)
        speedup.with_tuning.append((baseline.compile_seconds + baseline.trials * seconds) / kfac_wait)
    return speedup


def _hardest(speedups: list[Speedup]) -> Speedup:
    """Returns the least of each ratio, so each may come from another form."""
    least = {name: min((getattr(x, name) for x in speedups), key=geometric_mean) for name in RATIOS}
    return Speedup(**least, misses=max(speedup.misses for speedup in speedups))


def summarize(measurement: Measurement) -> Summary:
    """Returns a task's best baseline, K-FAC's speed-ups, and how K-FAC's final loss compares."""
    results = measurement.results
    best = min((form for form in results if form != "kfac"), key=lambda form: results[form].loss)
    kfac, baseline = results["kfac"], results[best]
    speedups = {form: _against(measurement, form) for form in measurement.costs}
    for name, is_ours in ((OUTSIDE, False), (OURS, True)):
        if group := [speedups[form] for form in measurement.costs if forms.is_ours(form) == is_ours]:
            speedups[name] = _hardest(group)
    if abs(kfac.loss - baseline.loss) <= max(spread(kfac.losses), spread(baseline.losses)):
        return Summary(best, speedups, "level")
    return Summary(best, speedups, "lower" if kfac.loss < baseline.loss else "higher")


def mean_speedups(summaries: list[Summary]) -> dict[str, Speedup]:
    """Returns each seed's geometric mean over the tasks, for each baseline that several of them race."""
    means = {}
    for name in dict.fromkeys(name for summary in summaries for name in summary.speedups):
        speedups = [summary.speedups[name] for summary in summaries if name in summary.speedups]
        if len(speedups) >= _FEWEST_TASKS:
            by_seed = {ratio: zip(*(getattr(x, ratio) for x in speedups), strict=True) for ratio in RATIOS}
            ratios = {ratio: [*map(geometric_mean, seeds)] for ratio, seeds in by_seed.items()}
            means[name] = Speedup(**ratios, misses=sum(speedup.misses for speedup in speedups))
    return means
