"""Trains a large table task with PyTorch's sparse Adagrad or its `SparseAdam`, in an eager loop."""

import jax
import numpy as np
import torch

from benchmarks.suite import optimizers
from benchmarks.suite.optimizers import Setting
from benchmarks.suite.peers.pytorch_models import LOSSES, is_sparse
from benchmarks.suite.runner import Trainer, Training
from benchmarks.suite.task import Batch, role


class PyTorch(Trainer):
    """PyTorch's "adagrad" or "adam" on one task. Dense parameters get its fused kernels."""

    def _optimizer(
        self, tensors: list[torch.Tensor], rate: float, setting: Setting, sparse: bool
    ) -> torch.optim.Optimizer:
        if self.optimizer == "adagrad":  # PyTorch adds its `eps` outside the root, and optax inside
            return torch.optim.Adagrad(tensors, rate, eps=optimizers.ADAGRAD_EPS**0.5, fused=not sparse)
        if sparse:
            return torch.optim.SparseAdam(tensors, rate, (setting.momentum, setting.beta2))
        return torch.optim.Adam(tensors, rate, (setting.momentum, setting.beta2), fused=True)

    def _start(self, setting: Setting, steps: int, seed: int) -> Training:
        torch.sparse.check_sparse_tensor_invariants.disable()
        params = jax.tree.map(
            lambda x: torch.tensor(np.asarray(x), requires_grad=True), self.task.initial_params(seed)
        )
        groups: dict[tuple[float, bool], list[torch.Tensor]] = {}  # by rate, and by kind of gradient
        for path, tensor in jax.tree.leaves_with_path(params):
            is_table = role(path) == "table"
            rate = setting.rate * (setting.table_scale if is_table else 1)
            groups.setdefault((rate, is_table and is_sparse(tensor)), []).append(tensor)
        parts = [
            self._optimizer(tensors, rate, setting, sparse) for (rate, sparse), tensors in groups.items()
        ]
        shares = np.asarray(optimizers.schedule(1.0, steps)(np.arange(steps + 1))).tolist()
        schedules = [torch.optim.lr_scheduler.LambdaLR(part, shares.__getitem__) for part in parts]
        loss = LOSSES[self.task.name]

        def train(batches: list[Batch]) -> None:
            for batch in batches:
                loss(params["params"], batch).backward()
                for part, schedule in zip(parts, schedules, strict=True):
                    part.step()
                    part.zero_grad()
                    schedule.step()

        batches = jax.tree.map(lambda x: torch.tensor(np.asarray(x)), self.task.batches(steps, seed))
        return Training(batches, train, lambda: jax.tree.map(lambda x: x.detach().numpy(), params))
