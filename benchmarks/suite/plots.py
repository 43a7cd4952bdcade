"""The plots: loss against steps and seconds, and the speed-ups."""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.suite.measure import Measurement
from benchmarks.suite.optimizers import LABELS, label
from benchmarks.suite.runner import Point
from benchmarks.suite.summary import spread, summarize

_COLOURS = dict(
    zip(LABELS, ("#0072b2", "#009e73", "#cc79a7", "#7b3294", "#e6b800", "#777777", "#d55e00"), strict=True)
)


class Curve(NamedTuple):
    form: str
    points: list[Point]
    are_ends: bool = False  # of runs of several lengths, and not one run's course


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    rows = -(-count // columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _finish(axes: Axes, title: str, x: str, low: float, high: float) -> None:
    axes.set(title=title, xlabel=x, ylabel="validation loss")
    if low < high < math.inf:
        axes.set_ylim(low - 0.05 * (high - low), high)
    axes.grid(alpha=0.25)


def _save(figure: Figure, path: Path) -> None:
    """With one legend above the panels, where it hides no curve."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    columns = 3 * min(len(figure.axes), 4)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=columns)
    figure.savefig(path)


def _curves(axes: Axes, title: str, curves: list[Curve], x: str) -> None:
    shown = []
    for form, points, are_ends in curves:
        xs, losses = [getattr(point, x) for point in points], [point.loss for point in points]
        style = "o:" if are_ends else "o--" if form.startswith("lazy") else "o-"
        name, marked = label(form) + ", runs' ends" * are_ends, None if are_ends else [-1]
        axes.plot(xs, losses, style, color=_COLOURS[form.split()[-1]], label=name, markevery=marked, ms=4)
        shown += losses if are_ends else losses[-1:]
    # The first steps' losses would flatten the differences at the end.
    low, high = min(shown), max(filter(math.isfinite, shown))
    _finish(axes, title, x, low, low + 2 * (high - low))
    axes.set_xlim(left=0)


def training(title: str, curves: list[Curve], path: Path) -> None:
    """One task's loss against steps and against seconds."""
    figure, panels = _panels(2)
    for axes, x in zip(panels, ("steps", "seconds"), strict=True):
        _curves(axes, title, curves, x)
    _save(figure, path)


def _speedups(measurements: list[Measurement], path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.38 * len(measurements)), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    for shift, rival, name in (
        (-0.2, "adam", "against tuned Adam"),
        (0.2, "best", "against the best baseline"),
    ):
        speedups = [summarize(m).speedups[rival] for m in measurements]
        rows = [row + shift for row in range(len(speedups))]
        # A ratio with a miss in it is only a bound, so it has no bar.
        means = [0 if own.misses else statistics.geometric_mean(own.seconds) for own in speedups]
        errors = [0 if own.misses else spread(own.seconds) for own in speedups]
        bars = axes.barh(rows, means, 0.4, xerr=errors, label=name, error_kw={"linewidth": 0.8})
        axes.bar_label(bars, [f"{mean:.2f}" if mean else "missed" for mean in means], padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(measurements)), [m.task for m in measurements])
    axes.set_xlabel("times fewer seconds for K-FAC to reach the baseline's final loss")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path)


def write(measurements: list[Measurement], folder: Path) -> None:
    """Writes suite-steps.png, suite-seconds.png and suite-speedups.png."""
    for x in ("steps", "seconds"):
        figure, panels = _panels(len(measurements))
        for axes, m in zip(panels, measurements, strict=True):
            curves = [Curve(form, own.curve) for form, own in m.results.items()]
            curves.append(Curve("kfac", m.ends, are_ends=True))
            _curves(axes, m.task, curves, x)
        _save(figure, folder / f"suite-{x}.png")
    _speedups([m for m in measurements if m.costs], folder / "suite-speedups.png")
