"""Trains the large table tasks with other libraries' optimizers, which is what a user has without this one.

A peer starts from the parameters and sees the batches that a `Runner` would, and the task scores it. Each of
these modules imports its library, so `benchmarks.suite.forms` imports one only when a race needs it.

- `keras_fit`: Keras's Adagrad, through `fit`.
- `pytorch`: PyTorch's sparse Adagrad and `SparseAdam`, on the models of `pytorch_models`.
"""
