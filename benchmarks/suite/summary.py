"""Turns measurements into the suite's ratios and verdicts."""

import dataclasses
import math
import statistics
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.suite.ladder import Cost
from benchmarks.suite.measure import Measurement, Result

_FEWEST_TASKS = 2  # in a mean


@dataclasses.dataclass(frozen=True)
class Speedup:
    """A baseline's steps and seconds over K-FAC's, a value a seed."""

    steps: list[float]
    seconds: list[float]
    misses: int  # seeds that never reached the loss. They count as twice the baseline's steps


@dataclasses.dataclass(frozen=True)
class Summary:
    best: str  # the baseline's form with the lowest final loss
    speedups: dict[str, Speedup]  # by optimizer, and under "best"; empty unless the task is a race
    verdict: str  # K-FAC's final loss is "lower" than that one, "level" within the spread, or "higher"


class Wait(NamedTuple):
    """The seconds until a user has a model, with compiling, which serves all the runs of one optimizer."""

    one_run: float
    tuning: float


def wait(result: Result) -> Wait:
    """A run that stops early goes on past the point that it keeps."""
    run = statistics.median(result.seconds) * result.curve[-1].steps / result.steps[0]
    return Wait(result.compile_seconds + run, result.compile_seconds + result.trials * run)


def spread(values: list[float]) -> float:
    """The standard deviation over the seeds."""
    return statistics.stdev(values) if all(map(math.isfinite, values)) else math.nan


def _against_form(m: Measurement, form: str) -> Speedup:
    ours, theirs = m.results["kfac"], m.results[form]
    lengths = zip(theirs.steps, ours.seconds, ours.steps, strict=True)
    longest = (Cost(2 * budget, 2 * budget * seconds / steps) for budget, seconds, steps in lengths)
    costs = [cost or bound for cost, bound in zip(m.costs[form], longest, strict=True)]
    return Speedup(
        [steps / cost.steps for steps, cost in zip(theirs.steps, costs, strict=True)],
        [seconds / cost.seconds for seconds, cost in zip(theirs.seconds, costs, strict=True)],
        m.costs[form].count(None),
    )


def _against(m: Measurement, optimizer: str) -> Speedup:
    """Each form is timed to its own loss. For steps and for seconds, the one harder to beat counts."""
    forms = [_against_form(m, form) for form in m.costs if m.results[form].optimizer == optimizer]
    steps = min(forms, key=lambda own: geometric_mean(own.steps))
    seconds = min(forms, key=lambda own: geometric_mean(own.seconds))
    return Speedup(steps.steps, seconds.seconds, max(steps.misses, seconds.misses))


def summarize(m: Measurement) -> Summary:
    best = min((form for form in m.results if form != "kfac"), key=lambda form: m.results[form].loss)
    speedups = {m.results[form].optimizer: _against(m, m.results[form].optimizer) for form in m.costs}
    ours, theirs = m.results["kfac"], m.results[best]
    level = abs(ours.loss - theirs.loss) <= max(spread(ours.losses), spread(theirs.losses))
    verdict = "level" if level else "lower" if ours.loss < theirs.loss else "higher"
    if speedups:
        speedups["best"] = speedups[theirs.optimizer]
    return Summary(best, speedups, verdict)


def overall(summaries: list[Summary]) -> dict[str, Speedup]:
    """Geometric means, each over the tasks that have that baseline, if they are several."""
    means = {}
    for name in dict.fromkeys(name for summary in summaries for name in summary.speedups):
        parts = [summary.speedups[name] for summary in summaries if name in summary.speedups]
        if len(parts) >= _FEWEST_TASKS:
            means[name] = Speedup(
                [*map(geometric_mean, zip(*(part.steps for part in parts), strict=True))],
                [*map(geometric_mean, zip(*(part.seconds for part in parts), strict=True))],
                sum(part.misses for part in parts),
            )
    return means
