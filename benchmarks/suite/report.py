"""Writes the suite's measurements as Markdown tables and as JSON, for the command `suite`.

A form is an optimizer as some library runs it, such as "lazy adam"; see `benchmarks.suite.forms`. A speed-up
is a baseline's steps or seconds over those that K-FAC needs for the same loss.
"""

import statistics
from dataclasses import asdict
from pathlib import Path

from benchmarks.reports import machine, table
from benchmarks.suite import store
from benchmarks.suite.forms import label
from benchmarks.suite.measure import Measurement, Result
from benchmarks.suite.summary import MANY_ROWS, OURS, OUTSIDE, Speedup, mean_speedups, spread, summarize

_RATIO_TITLES = {  # by the field of a `Speedup`
    "seconds": "Times sooner than one tuned run",
    "with_compiling": "The same, with compiling",
    "with_tuning": "The same, with compiling and all of the baseline's tuning",
    "steps": "Times fewer steps",
}
_SETTING_COLUMNS = ("rate", "tables ×", "momentum", "β₂", "decoder ×", "weight decay")  # `Setting`'s fields


def _mean_cell(values: list[float], style: str) -> str:
    """Returns the seeds' mean and standard deviation, both in the format `style`."""
    return f"{statistics.fmean(values):{style}} ± {spread(values):{style}}"


def _loss_cell(result: Result) -> str:
    """Returns the validation loss, and in brackets the calibration if the task has one."""
    calibration = f" ({statistics.fmean(result.calibrations):.3f})" if result.calibrations else ""
    return _mean_cell(result.losses, ".4f") + calibration


def _speedup_cell(speedup: Speedup | None, ratio: str, is_mean: bool) -> str:
    """Returns one `ratio` of a speed-up. If a seed missed the loss, it is marked as a bound."""
    if speedup is None:
        return ""
    if not is_mean and speedup.misses == len(speedup.steps):
        return "missed"
    by_seed = getattr(speedup, ratio)
    return f"{'< ' if speedup.misses else ''}{statistics.geometric_mean(by_seed):.2f} ± {spread(by_seed):.2f}"


def _group_means(measurements: list[Measurement]) -> dict[str, dict[str, Speedup]]:
    """Returns the mean speed-ups by group of tasks and then by baseline, for the groups that have any."""
    groups = {
        "mean from 10⁵ rows": [m for m in measurements if not m.deep and m.rows >= MANY_ROWS],
        "mean of the table tasks": [m for m in measurements if not m.deep],
        "mean of the deep tasks": [m for m in measurements if m.deep],
    }
    means = {title: mean_speedups([*map(summarize, group)]) for title, group in groups.items()}
    return {title: speedups for title, speedups in means.items() if speedups}


def _speedup_table(measurements: list[Measurement], ratio: str) -> str:
    """Returns a table of one `ratio`, with a row for each race and each mean, and a column a baseline."""
    means = _group_means(measurements)
    by_title = {m.task: summarize(m).speedups for m in measurements if m.costs} | means
    names = dict.fromkeys(name for speedups in by_title.values() for name in speedups)
    baselines = sorted(names, key=lambda name: name in (OUTSIDE, OURS))
    rows = [
        [title, *(_speedup_cell(speedups.get(name), ratio, is_mean=title in means) for name in baselines)]
        for title, speedups in by_title.items()
    ]
    return table(["task", *map(label, baselines)], rows)


def _final_loss_table(measurements: list[Measurement]) -> str:
    """Returns a table of the best baseline's loss and test metric beside K-FAC's, at each task's budget."""
    rows = []
    for m in measurements:
        summary = summarize(m)
        baseline, kfac = m.results[summary.best], m.results["kfac"]
        budget = " × ".join(map(str, (m.steps, *m.batch_shape)))
        metrics = (
            f"{m.metric} {statistics.fmean(baseline.metrics):.4g} / {statistics.fmean(kfac.metrics):.4g}"
        )
        losses = _loss_cell(baseline), _loss_cell(kfac)
        rows.append([m.task, budget, label(summary.best), *losses, summary.verdict, metrics])
    header = ["task", "steps × batch", "best baseline", "its loss", "K-FAC's loss", "which is"]
    return table([*header, "test: baseline / K-FAC"], rows)


def _task_section(measurement: Measurement) -> str:
    """Returns a section with the setting, time, loss and test metric of every form on one task."""
    rows = [
        [
            label(form),
            *("" if form == "kfac" else f"{value:.3g}" for value in result.setting),
            str(result.trials),
            f"{result.compile_seconds:.1f}",
            _mean_cell(result.seconds, ".3f"),
            _loss_cell(result),
            _mean_cell(result.metrics, ".4f"),
        ]
        for form, result in measurement.results.items()
    ]
    header = [
        *("optimizer", *_SETTING_COLUMNS, "runs to tune", "seconds to compile", "seconds"),
        *("validation loss", f"test: {measurement.metric}"),
    ]
    return f"## {measurement.task}\n\n{table(header, rows)}"


def write(measurements: list[Measurement], folder: Path) -> str:
    """Writes suite.md and suite.json in `folder`, and returns the tables that sum them up."""
    sections = [
        f"# Untuned K-FAC against tuned baselines\n\nOn {machine()}. ± is the seeds' standard deviation.",
        "A ratio is what a baseline needs for its final loss, over what K-FAC needs for that loss. Means\n"
        "are geometric. After <, a seed missed the loss, and counts as twice the baseline's steps.",
        *(f"## {title}\n\n{_speedup_table(measurements, ratio)}" for ratio, title in _RATIO_TITLES.items()),
        "## At the same number of steps",
        _final_loss_table(measurements),
        "In brackets is a sigmoid's predicted rate over the true one, on all of the data.",
    ]
    means = {
        title: {name: asdict(speedup) for name, speedup in speedups.items()}
        for title, speedups in _group_means(measurements).items()
    }
    by_task = {m.task: asdict(summarize(m)) | asdict(m) for m in measurements}
    store.write(folder / "suite.json", {"machine": machine(), "means": means, "tasks": by_task})
    text = "\n\n".join([*sections, *map(_task_section, measurements)]) + "\n"
    (folder / "suite.md").write_text(text, encoding="utf-8")
    return "\n\n".join(sections)
