"""Runs the tests and then the benchmarks, on whatever device JAX finds. It needs the `test` extra too."""

import argparse
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--data", help="the folder of data sets; without it, those that need them are left out"
    )
    data = parser.parse_args().data
    commands = [["pytest"]]
    commands += [
        [f"benchmarks.{name}"]
        for name in (
            "flights",
            "vocabulary",
            "bags",
            "compile_time",
            "sharding",
            "scaling",
            "soak",
            "curvature",
        )
    ]
    commands += [
        [f"benchmarks.{name}", "--data", data] for name in ("step_time", "untuned", "suite", "wals") if data
    ]
    failed = []
    for command in commands:  # a process each, so that none inherits another's memory or caches
        print(f"\n$ python -m {' '.join(command)}", flush=True)
        if subprocess.run([sys.executable, "-m", *command]).returncode:
            failed.append(command[0])
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
