"""Runs the tests and then most benchmarks, on whatever device JAX finds. It needs the `test` extra too.

Each runs in a process by itself, so that none inherits another's memory or caches.
"""

import argparse
import subprocess
import sys

from benchmarks import arguments

_WITHOUT_DATA = ("flights", "vocabulary", "bags", "compile_time", "sharding", "scaling", "soak", "interfaces")
_WITH_DATA = ("step_time", "untuned", "suite", "wals")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_data(parser, without="the benchmarks that need data are left out")


def run(options: argparse.Namespace) -> None:
    """Runs every command, even after one has failed, and exits with the names of those that failed."""
    commands = {"pytest": ["pytest"]} | {name: ["benchmarks", name] for name in _WITHOUT_DATA}
    if options.data:
        commands |= {name: ["benchmarks", name, "--data", str(options.data)] for name in _WITH_DATA}
    failed = []
    for name, words in commands.items():
        print(f"\n$ python -m {' '.join(words)}", flush=True)
        if subprocess.run([sys.executable, "-m", *words]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
