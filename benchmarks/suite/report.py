"""Writes the suite's results as Markdown tables and as JSON."""

import dataclasses
import operator
import os
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.suite import store
from benchmarks.suite.measure import Measurement, Result
from benchmarks.suite.optimizers import LABELS, label
from benchmarks.suite.summary import Speedup, overall, spread, summarize, wait

_RIVALS = {**LABELS, "best": "best baseline"}
_COSTED = ("adam", "lazy adam", "muon", "soap", "kfac")
_FIELDS = {
    "rate": "rate",
    "table_scale": "tables ×",
    "momentum": "momentum",
    "beta2": "β₂",
    "decoder_scale": "decoder ×",
    "weight_decay": "weight decay",
}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, aligned so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{device} ({platform.machine()}, {os.cpu_count()} cores), JAX {jax.__version__}"


def _mean(values: list[float], style: str) -> str:
    return f"{statistics.fmean(values):{style}} ± {spread(values):{style}}"


def _loss(own: Result) -> str:
    calibration = f" ({statistics.fmean(own.calibrations):.3f})" if own.calibrations else ""
    return _mean(own.losses, ".4f") + calibration


def _ratios(speedup: Speedup | None, is_mean: bool) -> str:
    if speedup is None:
        return ""
    if not is_mean and speedup.misses == len(speedup.steps):
        return "missed"
    parts = (
        f"{statistics.geometric_mean(x):.2f} ± {spread(x):.2f}" for x in (speedup.steps, speedup.seconds)
    )
    return "< " * bool(speedup.misses) + " / ".join(parts)


def _groups(measurements: list[Measurement]) -> dict[str, list[Measurement]]:
    return {
        "mean of the table tasks": [m for m in measurements if not m.deep],
        "mean of the deep tasks": [m for m in measurements if m.deep],
        "mean of all": measurements,
    }


def _means(measurements: list[Measurement]) -> dict[str, dict[str, Speedup]]:
    groups = _groups(measurements).items()
    return {label: means for label, own in groups if (means := overall([*map(summarize, own)]))}


def _speedups(measurements: list[Measurement]) -> str:
    means = _means(measurements)
    rows = {m.task: summarize(m).speedups for m in measurements if m.costs} | means
    rivals = [name for name in _RIVALS if any(name in row for row in rows.values())]
    return table(
        ["task", *(_RIVALS[name] for name in rivals)],
        [[task, *(_ratios(row.get(name), task in means) for name in rivals)] for task, row in rows.items()],
    )


def _budget_row(m: Measurement) -> list[str]:
    summary = summarize(m)
    theirs, ours = m.results[summary.best], m.results["kfac"]
    return [
        m.task,
        " × ".join(map(str, (m.steps, *m.batch_shape))),
        label(summary.best),
        _loss(theirs),
        _loss(ours),
        summary.verdict,
        f"{m.metric} " + " / ".join(f"{statistics.fmean(own.metrics):.4g}" for own in (theirs, ours)),
    ]


def _costs(measurements: list[Measurement]) -> str:
    def cell(m: Measurement, name: str) -> str:
        if not (own := m.results.get(name)):
            return ""
        step = 1e3 * statistics.median(map(operator.truediv, own.seconds, own.steps))
        return f"{step:.3g} / {own.compile_seconds:.1f} / {own.state_bytes / 1e6:.2f}"

    shown = [form for form in _COSTED if any(form in m.results for m in measurements)]
    return table(["task", *map(label, shown)], [[m.task, *(cell(m, f) for f in shown)] for m in measurements])


def _waits(measurements: list[Measurement]) -> str:
    def compared(m: Measurement) -> list[Result]:
        adam = min((x for x in m.results.values() if x.optimizer == "adam"), key=lambda x: x.loss)
        return [adam, m.results[summarize(m).best], m.results["kfac"]]

    def cell(own: Result) -> str:
        return f"{wait(own).one_run:.1f} / {wait(own).tuning:.0f} ({own.trials})"

    def mean(group: list[Measurement], column: int) -> str:
        waits = np.array([[*map(wait, compared(m))] for m in group])
        return " / ".join(f"{statistics.geometric_mean(x):.2f}" for x in (waits[:, column] / waits[:, -1]).T)

    rows = [[m.task, *map(cell, compared(m))] for m in measurements]
    rows += [[name, mean(own, 0), mean(own, 1), ""] for name, own in _groups(measurements).items() if own[1:]]
    return table(["task", "Adam", "best baseline", "K-FAC"], rows)


def _runs(m: Measurement) -> str:
    rows = [
        [
            label(form),
            *(f"{value:.3g}" * (form != "kfac") for value in own.setting),
            _mean(own.seconds, ".3f"),
            _loss(own),
            _mean(own.metrics, ".4f"),
        ]
        for form, own in m.results.items()
    ]
    header = ["optimizer", *_FIELDS.values(), "seconds", "validation loss", f"test {m.metric}"]
    return f"## {m.task}\n\n" + table(header, rows)


def write(measurements: list[Measurement], folder: Path) -> str:
    """Writes suite.md and suite.json, and returns the tables that sum them up."""
    header = ["task", "steps × batch", "best baseline", "its loss", "K-FAC's loss", "which is"]
    sections = [
        f"# Untuned K-FAC against tuned baselines\n\nOn {machine()}. ± is the seeds' standard deviation.",
        "## Times fewer steps / seconds to reach a baseline's final loss",
        _speedups(measurements),
        "Above 1, K-FAC is ahead. Means are geometric. After <, a seed missed the loss at every length,\n"
        "and counts as twice the baseline's steps.",
        "## At the same number of steps",
        table([*header, "test: baseline / K-FAC"], [*map(_budget_row, measurements)]),
        "In brackets is a sigmoid's predicted rate over the true one, on all of the data.",
        "## Seconds with compiling, for one run / for all tuning runs (their number)",
        _waits(measurements),
        "A mean is of the baseline's seconds over K-FAC's.",
        "## Ms a step / seconds to compile / MB of state",
        _costs(measurements),
    ]
    as_dict = dataclasses.asdict
    content = {
        "machine": machine(),
        "means": {
            k: {name: as_dict(x) for name, x in own.items()} for k, own in _means(measurements).items()
        },
        "tasks": {m.task: as_dict(summarize(m)) | as_dict(m) for m in measurements},
    }
    store.write(folder / "suite.json", content)
    text = "\n\n".join([*sections, *map(_runs, measurements)]) + "\n"
    (folder / "suite.md").write_text(text, encoding="utf-8")
    return "\n\n".join(sections)
