"""Weighted matrix factorization by alternating least squares.

It minimises `Σ W_ij (M_ij − u_i·v_j)² + λ(‖U‖² + ‖V‖²)` over all cells of a sparse matrix `M`, in time
linear in the stored entries. `fit` does the whole job, `update_rows` and `update_cols` are its pure steps,
and `recommend`, `similar` and `evaluate` use its result.
"""

from ._evaluate import evaluate
from ._factors import Factors, init
from ._fit import fit
from ._grow import grow
from ._loss import Loss, loss
from ._problem import Problem, problem
from ._recommend import recommend
from ._similar import similar
from ._steps import project_cols, project_rows, update_cols, update_rows

__all__ = [
    "Factors",
    "Loss",
    "Problem",
    "evaluate",
    "fit",
    "grow",
    "init",
    "loss",
    "problem",
    "project_cols",
    "project_rows",
    "recommend",
    "similar",
    "update_cols",
    "update_rows",
]
