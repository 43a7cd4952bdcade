"""Compiles the steps of `benchmarks.accelerator` for an NVIDIA H100 without one, and estimates their cost.

It needs the `launches` extra. Nothing runs. The compile times leave out the tuning of products, which a real
card adds. Only the transformer's step is estimated: the click models' kernels are too short for this method.
"""

import argparse
import os

import jax

from benchmarks import hlo, launches
from benchmarks.accelerator import training
from benchmarks.accelerator.problems import problems
from benchmarks.suite import report

# These are round numbers below the card's peak rates. They were chosen to match three times that an H100 took
# on this transformer, with all of K-FAC's products in float32: Adam 58.4, Muon 76.8 and K-FAC 97.1 ms.
_LAUNCH_SECONDS, _BYTES_A_SECOND = 3e-6, 2.9e12
_OPERATIONS_A_SECOND = {"bfloat16": 620e12, "TF32": 200e12, "float32": 38e12, "factorization": 10e12}


def _seconds(kernel: hlo.Work) -> float:
    arithmetic = kernel.operations / _OPERATIONS_A_SECOND[kernel.arithmetic] if kernel.arithmetic else 0
    return _LAUNCH_SECONDS + max(kernel.bytes / _BYTES_A_SECOND, arithmetic)


def milliseconds(program: str) -> float:
    """Estimates a compiled step's mean time, if one step in each turn of the training has a refresh."""
    plain, refreshing = (sum(map(_seconds, hlo.work(program, refresh))) for refresh in (False, True))
    return 1e3 * (plain + (refreshing - plain) / training.TURN)


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # the assembler is a child process


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.accelerator.estimate", description=__doc__).parse_args()
    launches.load_compiler()
    compile_times, estimates = [], {}
    for problem in problems(small=False):
        compile_times.append([problem.name])
        for optimizer in training.OPTIMIZERS:
            print(f"Compiling {optimizer} on {problem.name}", flush=True)
            start, (init, step) = _cpu_seconds(), training.programs(problem, optimizer)
            state = jax.eval_shape(init, problem.shapes)
            compiled = launches.compiled(step, problem.shapes, state, problem.batches[0])
            compile_times[-1].append(f"{_cpu_seconds() - start:.0f}")
            if problem.name.startswith("transformer"):
                estimates[optimizer] = milliseconds(compiled.as_text())
    rows = [[name, f"{ms:.1f}", f"{estimates['K-FAC'] / ms:.2f}"] for name, ms in estimates.items()]
    print(
        "",
        report.table(["CPU seconds to trace and compile", *training.OPTIMIZERS], compile_times),
        report.table(["the transformer", "estimated ms a step", "K-FAC over it"], rows),
        f"Compiled for an H100 by JAX {jax.__version__}.",
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
