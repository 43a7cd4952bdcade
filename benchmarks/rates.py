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

# A model, a batch size, the lengths of its runs, and the rate that the search starts from.
_RUNS = (
    ("kjv-chars", 8, (100, 400, 1600, 6400), 0.03),
    ("kjv-chars", 64, (100, 400), 0.06),
    ("kjv-chars", 512, (100,), 0.06),
    ("flights-8192", 128, (2240,), 0.004),  # one epoch, like the next two
    ("flights-8192", 1024, (280,), 0.0075),
    ("flights-8192", 8192, (35,), 0.03),
    ("flights-8192", 8192, (140, 420), 0.004),
    ("minilm", 32, (60,), 0.002),
)
_MODELS = list(dict.fromkeys(name for name, *_ in _RUNS))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rates", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help=f"any of {', '.join(_MODELS)}")
    parser.add_argument("--data", type=Path, default="data", help="the folder of data sets")
    parser.add_argument("--out", type=Path, default="results", help="the folder for cached trials")
    options, rows, log = parser.parse_args(), [], functools.partial(print, flush=True)
    if unknown := [name for name in options.models if name not in _MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(_MODELS)}")
    for name, batch, lengths, rate in (run for run in _RUNS if run[0] in options.models):
        model = encoder.build(name, options.data) if name == "minilm" else tasks.load(name, options.data)
        runner = Runner(dataclasses.replace(model, batch_shape=(batch,)), "kfac", sparse=True)
        tuner, tuned = Tuner(runner, options.out / "trials", log), {"rate": rate}
        for steps in lengths:
            tuned = tuner.retune(steps, tuned)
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
