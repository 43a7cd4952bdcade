"""The time of a step on the suite's tasks, with its share of the refreshes, beside Adam's and Muon's."""

import argparse
import functools

from benchmarks.suite import report, tasks
from benchmarks.suite.runner import Runner, runners
from benchmarks.timing import by_turns

_MOST_STEPS = 200


def _seconds(runner: Runner) -> float:
    steps = min(runner.task.steps, _MOST_STEPS)
    return runner(1.0 if runner.optimizer == "kfac" else 0.003, steps).seconds / steps


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.step_time", description=__doc__)
    parser.add_argument("names", nargs="*", default=tasks.SUITE, help="the tasks; by default all")
    parser.add_argument("--data", default="data", help="the folder of data sets")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each optimizer; the median counts")
    options, lines = parser.parse_args(), []
    for name in options.names:
        print(f"Timing {name}", flush=True)
        task = tasks.load(name, options.data)
        forms = runners(task, {"adam", "muon"}.intersection(task.baselines) | {"kfac"}).values()
        seconds = by_turns({runner: functools.partial(_seconds, runner) for runner in forms}, options.rounds)
        fastest = {runner.optimizer: seconds[runner] for runner in sorted(forms, key=lambda r: -seconds[r])}
        times = [f"{1e3 * fastest[own]:.2f}" if own in fastest else "" for own in ("adam", "muon", "kfac")]
        lines.append([name, *times, f"{fastest['kfac'] / fastest['adam']:.2f}"])
    header = ["ms a step, in the faster form", "Adam", "Muon", "K-FAC", "K-FAC / Adam"]
    print(f"\n{report.table(header, lines)}\n\nRun on {report.machine()}.")


if __name__ == "__main__":
    main()
