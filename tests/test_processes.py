"""Two processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def start(*arguments):
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=1")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "PYTHONPATH": str(ROOT)}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # or the two would race for each entry
    command = [sys.executable, ROOT / "examples" / "distributed.py", *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


def test_two_processes_get_the_parameters_of_one(tmp_path):
    finish(start("--save", tmp_path / "one.npz"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    finish(
        *(
            start("--coordinator", address, "--processes", 2, "--id", i, "--save", tmp_path / "two.npz")
            for i in (0, 1)
        )
    )
    with np.load(tmp_path / "one.npz") as one, np.load(tmp_path / "two.npz") as two:
        for name in ("table", "kernel"):
            np.testing.assert_allclose(two[name], one[name], atol=1e-4)
