"""What an optimizer needs to reach a loss. The schedule depends on the length, so each length is a run."""

import dataclasses
import functools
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
    if lengths is None:
        return None
    short, long = map(point, lengths)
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
        """The end of a run of this length, which is made on first use."""
        if steps not in self.runs:
            progress = functools.partial(self._progress, steps)
            self.runs[steps] = self._train(steps, every=self._every, progress=progress)
        return Point(steps, statistics.median(self._seconds[steps]), self.runs[steps].loss)

    def retime(self) -> None:
        """Times once more each run that is too short to trust."""
        for steps, seconds in self._seconds.items():
            if sum(seconds) < _ENOUGH_SECONDS:
                self._train(steps)


def retime(ladders: list[Ladder]) -> None:
    """By turns, so that the machine's noise falls on all alike."""
    for _ in range(_MAX_REPEATS - 1):
        for ladder in ladders:
            ladder.retime()
