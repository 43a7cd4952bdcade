"""K-FAC's best rate by batch size and length of run, over many epochs, and in fine-tuning. It resumes."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

from benchmarks import encoder
from benchmarks.data import DataError
from benchmarks.suite import report, tasks
from benchmarks.suite.lattice import DEFAULT_RATE
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.runner import Runner
from benchmarks.suite.tuning import Tuner

# By model, and then by batch size, the lengths of its runs. An epoch of flights is 287,200 examples.
_RUNS: dict[str, dict[int, tuple[int, ...]]] = {
    "kjv-chars": {8: (100, 400, 1600, 6400), 64: (100, 400, 1600), 512: (100,)},
    "flights-8192": {128: (2240,), 1024: (280,), 8192: (35, 140, 420)},
    "minilm": {32: (60,)},
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rates", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_RUNS), help=f"any of {', '.join(_RUNS)}")
    parser.add_argument("--data", type=Path, default="data", help="the folder of data sets")
    parser.add_argument("--out", type=Path, default="results", help="the folder for cached trials")
    options, rows, log = parser.parse_args(), [], functools.partial(print, flush=True)
    if unknown := [name for name in options.models if name not in _RUNS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(_RUNS)}")
    for name in options.models:
        model = encoder.build(name, options.data) if name == "minilm" else tasks.load(name, options.data)
        for batch, lengths in _RUNS[name].items():
            task = dataclasses.replace(model, batch_shape=(batch,))
            tuner, tuned = Tuner(Runner(task, "kfac", sparse=True), options.out / "trials", log), None
            for steps in lengths:
                tuned = tuner.tune(steps, start=tuned)
                losses = tuned["loss"], tuner.loss(Setting(DEFAULT_RATE), steps)
                figures = f"{batch:,}", f"{steps:,}", f"{tuned['rate']:.2g}", *(f"{x:.4f}" for x in losses)
                rows.append([name.removesuffix("-8192"), *figures])
    header = ["model", "batch", "steps", "best rate", "its validation loss", f"loss at {DEFAULT_RATE}"]
    log(f"\n{report.table(header, rows)}")


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
