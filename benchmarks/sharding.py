"""What each device holds, computes and exchanges in a compiled step, on 2 to 16 simulated CPU devices."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType

import kfac_jax_port as kj
from benchmarks.hlo import collective_bytes
from benchmarks.suite import report
from benchmarks.timing import training_step


def _looked_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    is_explicit = jax.typeof(ids).sharding.mesh.explicit_axes
    return table.at[ids].get(out_sharding=jax.P("x") if is_explicit else None)


def _ragged(table: jax.Array, ids: jax.Array) -> jax.Array:
    return kj.embedding_bag(table, ids, offsets=ids.reshape(-1, 16)[:, 0], combiner="mean")


MODELS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "lookups": _looked_up,
    "bags of 16": lambda table, ids: kj.embedding_bag(table, ids.reshape(-1, 16), combiner="mean"),
    "ragged bags": _ragged,
}
OPTIMIZERS: dict[str, Callable[[Any, Any], Any]] = {
    "K-FAC": lambda loss_fn, ids: kj.kfac(0.03, loss_fn, ids),
    "K-FAC, decay, average": lambda loss_fn, ids: optax.chain(
        kj.kfac(0.03, loss_fn, ids, weight_decay=0.1), kj.track_average()
    ),
    "lazy(adam)": lambda *_: kj.lazy(optax.adam(1e-3)),
}


class Cost(NamedTuple):
    """One device's. A loop's body counts once, and so an exchange as one round."""

    temporaries: float
    arithmetic: float
    exchanged: float
    state: float


def cost(
    model: Any, optimizer: Any, devices: int, shape: tuple[int, int], each: int, kind: Any = AxisType.Auto
) -> Cost:
    """Of a table of this `shape` that is sharded by rows, with `each` lookups on each device."""
    mesh = jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices("cpu")[:devices])

    def loss_fn(table: jax.Array, ids: jax.Array) -> jax.Array:
        return kj.losses.l2_loss(jnp.tanh(model(table, ids))).mean()

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        spec = jax.P("x") if x.shape[:1] in ((shape[0],), (devices * each,)) else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    with jax.set_mesh(mesh):
        table, ids = map(placed, (jax.ShapeDtypeStruct(shape, "float32"), jnp.zeros(devices * each, "int32")))
        tx = optimizer(loss_fn, ids)
        state = jax.tree.map(placed, jax.eval_shape(tx.init, table))
        compiled = training_step(tx, loss_fn, sparse=True).lower(table, state, ids).compile()
    memory = compiled.memory_analysis()
    return Cost(
        memory.temp_size_in_bytes,
        compiled.cost_analysis()["flops"],
        collective_bytes(compiled.as_text()),
        memory.argument_size_in_bytes - 4 * (table.size // devices + each),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--explicit", action="store_true", help="on an explicit mesh, not an automatic one")
    kind = AxisType.Explicit if parser.parse_args().explicit else AxisType.Auto
    jax.config.update("jax_num_cpu_devices", 64)
    lines = []
    for model, optimizer in [("lookups", name) for name in OPTIMIZERS] + [
        (n, "K-FAC") for n in [*MODELS][1:]
    ]:
        costs = [cost(MODELS[model], OPTIMIZERS[optimizer], n, (10**7, 128), 4096, kind) for n in (2, 16)]
        pairs = zip(costs[0][:3], costs[1][:3], strict=True)
        lines.append(
            [model, optimizer, *(f"{a / 1e6:,.1f} → {b / 1e6:,.1f} ({b / a:.2f})" for a, b in pairs)]
        )
    header = ["from 2 to 16 devices", "optimizer", "temporaries MB", "million operations", "collectives MB"]
    print(report.table(header, lines), end="\n\n")
    lines = []
    for name in OPTIMIZERS:
        own = cost(MODELS["lookups"], OPTIMIZERS[name], 64, (10**9, 128), 1024, kind)
        lines.append([name, *(f"{x / 1e6:,.1f}" for x in (own.state, own.temporaries, own.exchanged))])
    print(report.table(["10⁹ rows on 64 devices", "state MB", "temporaries MB", "collectives MB"], lines))
    print(f"\nA device's share, compiled for the CPU by JAX {jax.__version__}.")


if __name__ == "__main__":
    main()
