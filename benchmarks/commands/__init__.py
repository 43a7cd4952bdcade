"""The subcommands of `python -m benchmarks`, one module each. `benchmarks.__main__` runs them.

To add a subcommand, give it a line in `SUMMARIES` and a module of the same name, with:

- a docstring, which its `--help` prints;
- `run(options)`, which takes the parsed `argparse.Namespace`;
- if it has options, `add_arguments(parser)`. `benchmarks.arguments` has the options that several share.

Only the module that runs is imported, so it may import heavy or optional packages. Importing it must compute
nothing with JAX, so that `run` can still set XLA's flags and the number of devices.
"""

SUMMARIES = {
    "flights": "race untuned K-FAC against tuned baselines on flight delays, in under a minute",
    "untuned": "compare untuned K-FAC's final loss with the best tuned baseline's, on each task",
    "suite": "race K-FAC to each baseline's loss on each task, or tune the baselines again",
    "constants": "take each constant of the method out in turn",
    "precision": "train with products that round as an accelerator's do",
    "step_time": "time a step on each task",
    "vocabulary": "time a step against the number of rows in a table",
    "scaling": "time a step at two batch sizes",
    "bags": "time `embedding_bag` beside a lookup and a sum, and beside PyTorch",
    "compile_time": "time the tracing and compiling of a step",
    "interfaces": "time Flax, Keras, `accumulate`, `offload` and `fisher`, each beside Adam or a gradient",
    "wals": "time WALS beside `implicit`",
    "sharding": "read one device's costs from a step that is compiled for many",
    "soak": "check that a long run stays finite, and neither leaks nor slows",
    "accelerator": "check a GPU's or a TPU's values, training and step times",
    "launches": "count the kernels that a step launches on an H100, with no GPU",
    "estimate": "estimate a step's time on an H100, with no GPU",
    "all": "run the tests, and then most of the above",
}
