"""Draws loss against steps and seconds, for the commands `suite` and `flights`.

This is the only module of the suite that needs matplotlib.
"""

import math
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from benchmarks.suite.forms import is_ours, label, optimizer_of
from benchmarks.suite.measure import Measurement
from benchmarks.suite.optimizers import LABELS
from benchmarks.suite.runner import Point
from benchmarks.suite.summary import MANY_ROWS

_COLOURS = dict(
    zip(LABELS, ("#0072b2", "#009e73", "#cc79a7", "#7b3294", "#e6b800", "#777777", "#d55e00"), strict=True)
)
_STYLES = {"lazy": "o-.", "keras": "^:", "pytorch": "s--"}  # by a form's first word


class Curve(NamedTuple):
    """One line of a plot."""

    form: str  # the optimizer, such as "adam" or "lazy adam"
    points: list[Point]
    are_ends: bool = False  # whether each point ends a run of another length, or all are of one run


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    """Returns a figure with `count` panels, in rows of up to four."""
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _save(figure: Figure, path: Path) -> None:
    """Saves the figure with one legend above the panels, where it hides no curve."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    columns = 3 * min(len(figure.axes), 4)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=columns)
    figure.savefig(path)


def _draw(axes: Axes, title: str, curves: list[Curve], x: str) -> None:
    """Draws the curves' losses against the field `x` of their points, which is "steps" or "seconds"."""
    final_losses = []
    for form, points, are_ends in curves:
        xs, losses = [getattr(point, x) for point in points], [point.loss for point in points]
        colour = _COLOURS[optimizer_of(form)]
        if are_ends:
            axes.plot(xs, losses, "o:", color=colour, label=f"{label(form)}, runs' ends", ms=4)
        else:
            style, width = _STYLES.get(form.split()[0], "o-"), 2.5 if form == "kfac" else 1.3
            axes.plot(xs, losses, style, color=colour, label=label(form), markevery=[-1], ms=5, lw=width)
        final_losses += losses if are_ends else losses[-1:]
    axes.set(title=title, xlabel=x, ylabel="validation loss")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    # The first steps' losses would flatten the differences at the end, so zoom in on the final ones.
    low, high = min(final_losses), max(filter(math.isfinite, final_losses))
    if low < high:
        axes.set_ylim(low - 0.1 * (high - low), low + 2 * (high - low))


def training(title: str, curves: list[Curve], path: Path) -> None:
    """Draws one task's loss against steps and against seconds, in the file `path`."""
    figure, panels = _panels(2)
    for axes, x in zip(panels, ("steps", "seconds"), strict=True):
        _draw(axes, title, curves, x)
    _save(figure, path)


def _against_peers(measurements: list[Measurement], path: Path) -> None:
    """Draws K-FAC's one run and each outside peer's against seconds, on a logarithmic axis."""
    figure, panels = _panels(len(measurements))
    for axes, m in zip(panels, measurements, strict=True):
        curves = [Curve(form, result.curve) for form, result in m.results.items() if not is_ours(form)]
        _draw(axes, f"{m.task}: {m.rows:,} rows", curves, "seconds")
        axes.set(xscale="log", xlabel="seconds of training, without compiling")
        axes.autoscale(axis="x")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    _save(figure, path)


def write(measurements: list[Measurement], folder: Path) -> None:
    """Writes suite-steps.png and suite-seconds.png in `folder`, and for large tables suite-peers.png."""
    for x in ("steps", "seconds"):
        figure, panels = _panels(len(measurements))
        for axes, m in zip(panels, measurements, strict=True):
            curves = [Curve(form, result.curve) for form, result in m.results.items()]
            curves.append(Curve("kfac", m.ends, are_ends=True))
            _draw(axes, m.task, curves, x)
        _save(figure, folder / f"suite-{x}.png")
    if large := [m for m in measurements if m.rows >= MANY_ROWS]:
        _against_peers(large, folder / "suite-peers.png")
