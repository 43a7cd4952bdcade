"""Times a bag of ids, which sums several rows of a table: the forward pass, and a whole training step.

`embedding_bag` is compared with a lookup followed by a sum, and with PyTorch's `EmbeddingBag` if PyTorch is
installed.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_jax_port as kj
from benchmarks import reports
from benchmarks.timing import Timer, Training, by_turns, timer

_ROWS, _WIDTH, _BAGS = 100_000, 64, 1024
_STEPS = 32  # that are timed together; they hold one of K-FAC's refreshes
_REFERENCE, _PYTORCH = "take-then-sum, lazy(adagrad)", "PyTorch, Adagrad"
Pool = Callable[[jax.Array, jax.Array], jax.Array]  # (table, ids) -> one row for each bag


def _take_then_sum(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].sum(1)


def _loss(pool: Pool, table: jax.Array, ids: jax.Array) -> jax.Array:
    return kj.losses.l2_loss(pool(table, ids) - 1).mean()


def _forward_timer(forward: Pool, table: jax.Array, batches: list[jax.Array]) -> Timer:
    """Returns a timer of the compiled forward pass alone."""
    return timer(lambda: [forward(table, ids) for ids in batches], len(batches))


def _pytorch_timer(table: np.ndarray, batches: np.ndarray, train: bool) -> Timer:
    """Returns a timer of PyTorch's step with sparse Adagrad if `train`, and else of its forward pass."""
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    layer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table), freeze=not train, mode="sum", sparse=True
    )
    optimizer = torch.optim.Adagrad(layer.parameters(), 0.01, initial_accumulator_value=0.1)

    def one_pass() -> None:
        for ids in torch.from_numpy(batches):
            pooled = layer(ids)
            if train:
                optimizer.zero_grad()
                ((pooled - 1).square().mean() / 2).backward()
                optimizer.step()

    return timer(one_pass, len(batches))


def _temporary_megabytes(program: Callable[..., object]) -> str:
    """Returns the temporary memory of a compiled program, as a table's cell."""
    assert isinstance(program, jax.stages.Compiled)
    memory = program.memory_analysis()
    return f"{memory.temp_size_in_bytes / 1e6:.1f}" if memory else ""


def _rows(length: int, with_torch: bool) -> list[list[str]]:
    """Returns a row of times and memory for each way to train on bags of `length` ids."""
    rng = np.random.default_rng(0)
    table = rng.normal(0, 0.1, (_ROWS, _WIDTH)).astype("float32")
    ids = rng.integers(0, _ROWS, (_STEPS, _BAGS, length))
    batches = jax.device_put(list(ids))
    pools: dict[str, Pool] = {
        _REFERENCE: _take_then_sum,
        "embedding_bag, lazy(adagrad)": kj.embedding_bag,
        "embedding_bag, K-FAC": kj.embedding_bag,
    }
    timers: dict[tuple[str, str], Timer] = {}
    megabytes = {}
    for name, pool in pools.items():
        loss_fn = functools.partial(_loss, pool)
        tx = kj.kfac(0.01, loss_fn, batches[0]) if "K-FAC" in name else kj.lazy(optax.adagrad(0.01))
        training = Training(tx, loss_fn, jnp.array(table), batches, sparse=True)
        forward = jax.jit(pool).lower(table, batches[0]).compile()
        timers[name, "step"] = training
        timers[name, "forward"] = _forward_timer(forward, jnp.array(table), batches)
        megabytes[name] = [_temporary_megabytes(program) for program in (forward, training.step)]
    if with_torch:
        timers[_PYTORCH, "forward"] = _pytorch_timer(table, ids, train=False)
        timers[_PYTORCH, "step"] = _pytorch_timer(table, ids, train=True)
        megabytes[_PYTORCH] = ["", ""]
    seconds = by_turns({key: timers[key] for key in timers if key[1] == "forward"})
    seconds |= by_turns({key: timers[key] for key in timers if key[1] == "step"}, 7 if length < 100 else 2)
    return [
        [
            str(length),
            name,
            *(f"{1e3 * seconds[name, part]:.2f}" for part in ("forward", "step")),
            f"{seconds[name, 'forward'] / seconds[_PYTORCH, 'forward']:.2f}" if with_torch else "",
            f"{seconds[name, 'step'] / seconds[_REFERENCE, 'step']:.2f}",
            *sizes,
        ]
        for name, sizes in megabytes.items()
    ]


def run(_: argparse.Namespace) -> None:
    """Prints the times for bags of 1, 20 and 200 ids."""
    with_torch = importlib.util.find_spec("torch") is not None
    if not with_torch:
        print("PyTorch is not installed, so it is left out. `pip install torch` adds it, on the CPU.")
    rows = []
    for length in (1, 20, 200):
        reports.log(f"Timing bags of {length}")
        rows += _rows(length, with_torch)
    ratios = "forward / PyTorch", "step / take-then-sum"
    header = ["length", "form", "forward ms", "step ms", *ratios, "forward MB", "step MB"]
    reports.print_results(reports.table(header, rows), "MB are compiled temporaries.")
