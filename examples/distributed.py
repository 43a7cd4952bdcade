"""Trains on several processes, with the table sharded by rows and the batch split between them.

Then the vocabulary grows, and the parameters are averaged. Each process handles only its own rows.

python examples/distributed.py                      # one process
python examples/distributed.py --processes 2 --id 0 &
python examples/distributed.py --processes 2 --id 1
"""

import argparse
import functools

import jax
import numpy as np
import optax

import kfac_jax_port as kj

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--coordinator", default="127.0.0.1:29500", help="where process 0 listens")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--id", type=int, default=0, help="this process's number, from 0")
parser.add_argument("--shards", type=int, default=96, help="a multiple of the number of devices")
parser.add_argument("--save", help="a .npz file for the averaged parameters")
args = parser.parse_args()
if args.processes > 1:
    jax.distributed.initialize(
        args.coordinator, args.processes, args.id, coordinator_bind_address=args.coordinator
    )

mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
split, everywhere = jax.NamedSharding(mesh, jax.P("devices")), jax.NamedSharding(mesh, jax.P())
layout = kj.RowLayout(1001, split, "modulo", shards=args.shards)  # the ids are sorted by frequency
rng = np.random.default_rng(0)  # the same in every process
params = {
    "table": layout.shard(rng.normal(0, 0.1, (1001, 8)).astype("float32")),
    "kernel": jax.device_put(rng.normal(0, 0.3, (8, 3)).astype("float32"), everywhere),
}


def loss_fn(params, ids):
    logits = params["table"][layout.locate(ids)] @ params["kernel"]
    return kj.losses.softmax_cross_entropy_with_integer_labels(logits, ids % 3).mean()


tx = optax.chain(kj.kfac(kj.schedule(30), loss_fn, jax.ShapeDtypeStruct((256,), "int32")), kj.track_average())
state = tx.init(params)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params, state, ids):
    loss, grads = kj.sparse_value_and_grad(loss_fn)(params, ids)
    updates, state = tx.update(grads, state, params, batch=ids)
    return optax.apply_updates(params, updates), state, loss


for index in range(30):
    ids = ((rng.zipf(1.3, 256) - 1) % 1001).astype("int32")
    own = np.split(ids, args.processes)[args.id]  # a real job reads only its own part
    params, state, loss = step(params, state, jax.make_array_from_process_local_data(split, own))
    if index % 10 == 9 and args.id == 0:
        print(f"step {index + 1}: loss {float(loss):.4f}")

# All processes make these calls. To train on, `loss_fn` would locate its ids in the new layout.
grown = kj.RowLayout(1200, split, "modulo", shards=args.shards)
fresh = params | {"table": grown.shard(rng.normal(0, 0.1, (1200, 8)).astype("float32"))}
params, state = kj.migrate((params, state), (fresh, tx.init(fresh)), layouts={"table": (layout, grown)})
average = kj.averaged(state, params)

if args.save:
    table = grown.unshard(average["table"])  # this alone gathers a table; Orbax would store it by shards
    if args.id == 0:
        np.savez(args.save, table=table, kernel=average["kernel"])
