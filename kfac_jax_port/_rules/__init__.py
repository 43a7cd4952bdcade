"""One rule for each kind of block. A block gets the first here that suits it."""

from kfac_jax_port._rules.base import Rule
from kfac_jax_port._rules.identity import Identity
from kfac_jax_port._rules.kronecker import Kronecker
from kfac_jax_port._rules.per_example import PerExample
from kfac_jax_port._rules.squared import Squared
from kfac_jax_port._rules.table import Table
from kfac_jax_port._rules.tied import Tied
from kfac_jax_port._rules.vector import Vector

RULES: list[type[Rule]] = [Table, Tied, Vector, Kronecker, PerExample, Squared, Identity]
