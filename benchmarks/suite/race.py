"""Finds the steps and seconds that reach a loss, for `measure` and the command `flights`.

A schedule depends on the run's length, so a short run is not the start of a long one. Each length is
thus a separate run, and the cost of a loss is interpolated between the two runs on either side of it.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable

from benchmarks.suite import search, tuning
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Point, Run, Trainer
from benchmarks.suite.store import Tuned

# A run is repeated until its times add up to `_ENOUGH_SECONDS`, and then its median time counts.
_ENOUGH_SECONDS, _MAX_REPEATS = 1.5, 7


@dataclasses.dataclass(frozen=True)
class Cost:
    """What it takes to reach a loss."""

    steps: float  # interpolated, so not always whole
    seconds: float  # of the steps alone, without compiling


def cost_by_length(
    end_of_run: Callable[[int], Point], target: float, budget: int, first_exponent: int = 0
) -> Cost | None:
    """Returns the cost of the loss `target`, or None if no run of up to twice the `budget` reaches it.

    `end_of_run` makes a run of so many steps. The first that is tried has `budget · √2^first_exponent`.
    """
    lengths = search.bracket(lambda steps: end_of_run(steps).loss, target, budget, first_exponent)
    return None if lengths is None else _interpolate(end_of_run(lengths[0]), end_of_run(lengths[1]), target)


def cost_along_curve(curve: list[Point], target: float) -> Cost | None:
    """Returns the cost at which one run's `curve` first reaches the loss `target`, or else None."""
    for earlier, later in itertools.pairwise([curve[0], *curve]):
        if later.loss <= target:
            return _interpolate(earlier, later, target)
    return None


def _interpolate(short: Point, long: Point, target: float) -> Cost:
    """Returns the cost of a loss between those of two points, of which `long` reaches it.

    The loss is taken as linear in the logarithm of the cost. It is convex, so this errs on the long side.
    """
    share = (target - long.loss) / (short.loss - long.loss) if short.loss > target else 0.0
    return Cost(
        steps=long.steps * math.pow(short.steps / long.steps, share),
        seconds=long.seconds * math.pow(short.seconds / long.seconds, share),
    )


class RunsByLength:
    """One optimizer's runs on one seed, each of which is made when its length is first asked for.

    Args:
        trainer: Makes the runs.
        tuned: The optimizer's stored record. If it has settings for several lengths, a run takes the nearest.
        seed: The seed of every run.
        every: The steps between the points of a run's curve, or None for the end alone.
        progress: Is called with a run's length and a point, for each point of its curve.

    Attributes:
        runs: The runs so far, by length.
    """

    def __init__(
        self,
        trainer: Trainer,
        tuned: Tuned,
        seed: int,
        every: int | None,
        progress: Callable[[int, Point], None],
    ) -> None:
        self.trainer = trainer
        self.runs: dict[int, Run] = {}
        self._tuned = tuned
        self._seed = seed
        self._every = every
        self._progress = progress
        self._seconds: dict[int, list[float]] = {}  # by length, the time of each repetition

    def setting(self, steps: int) -> Setting:
        """Returns the setting for a run of `steps`."""
        tuned = tuning.nearest(self._tuned.get("lengths", [self._tuned]), steps)
        return Setting.of(self.trainer.optimizer, tuned)

    def _train(
        self, steps: int, every: int | None = None, progress: Callable[[Point], None] = lambda point: None
    ) -> Run:
        """Makes a run of `steps`, and records its time."""
        setting = self.setting(steps)._asdict()
        run = self.trainer(steps=steps, seed=self._seed, every=every, progress=progress, **setting)
        self._seconds.setdefault(steps, []).append(run.seconds)
        return run

    def point(self, steps: int) -> Point:
        """Returns the result of the run of `steps`, with the median of its times so far."""
        if steps not in self.runs:
            self.runs[steps] = self._train(steps, self._every, functools.partial(self._progress, steps))
        run = self.runs[steps]
        return Point(run.steps, statistics.median(self._seconds[steps]), run.loss)

    def cost(self, target: float) -> Cost | None:
        """Returns the cost of the loss `target`, or None. A task that stops early has only one run."""
        task = self.trainer.task
        if not task.checks_every:
            return cost_by_length(self.point, target, task.steps)
        self.point(task.steps)
        return cost_along_curve(self.runs[task.steps].curve, target)

    def repeat_short_runs(self, longest: int | None) -> None:
        """Times once more each run that is too short to trust, among all or so many of the longest."""
        for steps, seconds in sorted(self._seconds.items(), reverse=True)[:longest]:
            if sum(seconds) < _ENOUGH_SECONDS:
                self._train(steps)


def retime(optimizers: list[RunsByLength], longest: int | None = None) -> None:
    """Repeats the optimizers' short runs by turns, so that the machine's noise falls on all alike.

    With `longest`, only so many of each optimizer's longest runs are repeated.
    """
    for _ in range(_MAX_REPEATS - 1):
        for runs in optimizers:
            runs.repeat_short_runs(longest)
