"""What an optimizer needs to reach a loss. Where the schedule depends on the length, each length is a run."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.suite import search, tuning
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Point, Run, Runner

_ENOUGH_SECONDS, _MAX_REPEATS = 1.5, 7  # a shorter run is repeated, and its median time counts


@dataclasses.dataclass(frozen=True)
class Cost:
    steps: float
    seconds: float


def cost(point: Callable[[int], Point], target: float, budget: int, first: int = 0) -> Cost | None:
    """Between the two runs on either side of `target`, or None if no run reaches it.

    The loss is taken as linear in the logarithm of the length. It is convex, so this errs on the long side.
    """
    lengths = search.bracket(lambda steps: point(steps).loss, target, budget, first)
    return None if lengths is None else _between(point(lengths[0]), point(lengths[1]), target)


def cost_on_the_way(curve: list[Point], target: float) -> Cost | None:
    """Likewise between the two points of one run, where it first reaches `target`."""
    pairs = itertools.pairwise([curve[0], *curve])
    return next((_between(short, long, target) for short, long in pairs if long.loss <= target), None)


def _between(short: Point, long: Point, target: float) -> Cost:
    share = (target - long.loss) / (short.loss - long.loss) if short.loss > target else 0.0

    def between(low: float, high: float) -> float:
        return high * math.pow(low / high, share)

    return Cost(between(short.steps, long.steps), between(short.seconds, long.seconds))


class Ladder:
    """One optimizer's runs on one seed, by length. Each has the setting that was tuned nearest to it."""

    def __init__(
        self,
        runner: Runner,
        tuned: dict[str, Any],
        seed: int,
        every: int | None,
        progress: Callable[[int, Point], None],
    ) -> None:
        """`progress` is told a run's length, and its loss after `every` steps and at its end."""
        self.runner, self._tuned, self._seed = runner, tuned, seed
        self._every, self._progress = every, progress
        self.runs: dict[int, Run] = {}
        self._seconds: dict[int, list[float]] = {}

    def setting(self, steps: int) -> Setting:
        tuned = tuning.nearest(self._tuned.get("lengths", [self._tuned]), steps)
        return Setting.of(self.runner.optimizer, tuned)

    def _train(self, steps: int, **watching: Any) -> Run:
        run = self.runner(steps=steps, seed=self._seed, **watching, **self.setting(steps)._asdict())
        self._seconds.setdefault(steps, []).append(run.seconds)
        return run

    def point(self, steps: int) -> Point:
        """The end of a run of this length, which is made on first use; or what early stopping keeps."""
        if steps not in self.runs:
            progress = functools.partial(self._progress, steps)
            self.runs[steps] = self._train(steps, every=self._every, progress=progress)
        run = self.runs[steps]
        return Point(run.steps, statistics.median(self._seconds[steps]), run.loss)

    def cost(self, target: float) -> Cost | None:
        task = self.runner.task
        if not task.checks_every:
            return cost(self.point, target, task.steps)
        self.point(task.steps)
        return cost_on_the_way(self.runs[task.steps].curve, target)

    def retime(self, longest: int | None) -> None:
        """Times once more each run that is too short to trust, of all or of so many of the `longest`."""
        for steps, seconds in sorted(self._seconds.items(), reverse=True)[:longest]:
            if sum(seconds) < _ENOUGH_SECONDS:
                self._train(steps)


def retime(ladders: list[Ladder], longest: int | None = None) -> None:
    """By turns, so that the machine's noise falls on all alike."""
    for _ in range(_MAX_REPEATS - 1):
        for ladder in ladders:
            ladder.retime(longest)
