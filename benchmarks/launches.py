"""The kernels that a step launches on an NVIDIA H100, counted without one.

XLA's GPU compiler is given a description of the card. Nothing runs, so these are counts and not times.
The compiler, about 570 MB, is the `launches` extra.
"""

import argparse
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import topologies
from jax.experimental.sparse import BCOO

import kfac_jax_port as kj
from benchmarks import hlo, models
from benchmarks.suite import report

_DEVICE = {
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
_H100 = (
    f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in _DEVICE.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "runtime_version { major: 12 minor: 9 } dnn_version_info { major: 9 minor: 8 }"
)
MODELS: dict[str, Callable[[], models.Model]] = {
    "flights": lambda: models.of_task("flights-1024"),
    "26 tables and a bag": lambda: models.many_tables(26, [16], bag=20),
    "transformer, 2 layers": lambda: models.transformer(2),
}


def load_compiler() -> None:
    """Call it before JAX computes anything."""
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        sys.exit('The GPU compiler is not installed. Run `pip install -e ".[benchmarks,launches]"`.')
    nvcc: Any = importlib.util.find_spec("nvidia.cuda_nvcc")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # CUDA's other libraries are for running
    os.environ["XLA_FLAGS"] = (  # tuning a product would need the card
        f"--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
        f"--xla_gpu_cuda_data_dir={nvcc.submodule_search_locations[0]}"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def compiled(jitted: Any, *args: Any, keeps_numpy: bool = False) -> Any:
    """The program that an H100 would run."""
    card = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=_H100).devices
    device = jax.NamedSharding(jax.sharding.Mesh(card, ("card",)), jax.P())

    def placed(x: Any) -> Any:
        is_kept = keeps_numpy and isinstance(x, np.ndarray)
        return x if is_kept else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device)

    with mock.patch("kfac_jax_port._offload.table.io_callback", _unbound_callback):
        return jitted.lower(*jax.tree.map(placed, args)).compile()


def _unbound_callback(_: Any, result: Any, *args: Any, ordered: bool) -> Any:
    """The custom call that a callback becomes. A card that is only described cannot be given the function."""
    shapes = () if result is None else result
    call = jax.ffi.ffi_call("xla_ffi_python_gpu_callback", shapes, has_side_effect=True)
    return call(*args, index=np.uint64(0))


def compiled_step(model: models.Model, optimizer: str, sparse: bool) -> Any:
    step, args = model.step(optimizer, sparse)
    return compiled(step, *args)


def _steps() -> str:
    lines = []
    for name, build in MODELS.items():
        print(f"Compiling {name}", flush=True)
        model = build()
        adam = hlo.launches(compiled_step(model, "Adam", sparse=False).as_text())
        for form in ("dense", "row-sparse"):
            ours = hlo.launches(compiled_step(model, "K-FAC", sparse=form != "dense").as_text())
            counts = adam.kernels, ours.kernels, f"{ours.kernels / adam.kernels:.1f}", ours.waits + ours.loops
            lines.append([name, form, *map(str, counts)])
    header = ["model", "K-FAC's gradients", "Adam", "K-FAC", "K-FAC / Adam", "loops and conditionals"]
    return report.table(header, lines)


def _copies() -> str:
    """A copy of a table, or of its rows' state, would make a step's cost grow with the vocabulary."""
    model, lines = MODELS["26 tables and a bag"](), []
    for name, options in {"K-FAC": {}, "K-FAC with weight decay": {"weight_decay": 0.1}}.items():
        step, (params, *others) = model.step("K-FAC", sparse=True, **options)
        longest = max(x.shape[0] for x in jax.tree.leaves(params))
        lines.append([name, str(hlo.copies(compiled(step, params, *others).as_text(), longest))])
    return report.table(["26 tables and a bag, row-sparse", "copies as long as the longest table"], lines)


def _calls() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    table, starts = jnp.zeros((100_000, 64)), jnp.zeros(1024, jnp.int32)
    for length in (20, 500):
        ids = jnp.zeros((1024, length), jnp.int32)
        yield f"`embedding_bag`, padded to {length}", kj.embedding_bag, (table, ids)
        ragged = lambda table, ids, starts: kj.embedding_bag(table, ids, offsets=starts)  # noqa: E731
        yield f"`embedding_bag`, ragged, {length} a bag", ragged, (table, ids.ravel(), starts)
    matrix = scipy.sparse.random_array((20_000, 10_000), density=0.005, dtype=np.float32, rng=0)
    entries = BCOO.from_scipy_sparse(matrix)
    for function in (kj.sparse.reduce_sum, kj.sparse.reduce_max, kj.sparse.softmax):
        yield f"`sparse.{function.__name__}`", functools.partial(function, axis=1), (entries,)
    problem = kj.wals.problem(matrix, chunk_size=2**18)
    factors = kj.wals.Factors(jnp.zeros((20_000, 64)), jnp.zeros((10_000, 64)))
    for solver, steps in (("conjugate gradients", 2), ("exact", None)):
        half_sweep = functools.partial(kj.wals.update_rows, cg_steps=steps)
        yield f"`wals.update_rows`, {solver}", half_sweep, (factors, problem)


def _functions() -> str:
    lines = []
    for name, function, args in _calls():
        text = compiled(jax.jit(function), *args).as_text()
        once, each = hlo.launches(text), hlo.launches(text, turns=1)
        lines.append([name, str(once.kernels), str(each.kernels - once.kernels or "")])
    return report.table(["function", "kernels", "and for each chunk"], lines)


def _host_tables() -> str:
    lines = []
    for rows in (10**5, 10**7):
        step, (*run, batch) = models.clicks([(rows, 64)], 4096).step("K-FAC", sparse=True)
        run = jax.tree.map(lambda x, n=rows: np.zeros(x.shape, x.dtype) if x.shape[:1] == (n,) else x, run)
        memory = compiled(
            kj.offload(step, (0, 1)), *run, jax.device_put(batch), keeps_numpy=True
        ).memory_analysis()
        on_host = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
        sizes = rows * 64 * 4, memory.argument_size_in_bytes + memory.temp_size_in_bytes, on_host
        lines.append([f"{rows:,}", *(f"{size / 1e6:,.1f}" for size in sizes)])
    return report.table(["offloaded rows", "table MB", "the step holds on the card", "on the host"], lines)


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.launches", description=__doc__).parse_args()
    load_compiler()
    print(
        "",
        _steps(),
        _copies(),
        _functions(),
        _host_tables(),
        f"Compiled for an H100 by JAX {jax.__version__}.",
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
