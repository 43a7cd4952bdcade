"""One rule for each kind of block. A block gets the first here that suits it."""

from kfac_jax_port._rules import base, identity, kronecker, per_example, squared, table, tied, vector

RULES: list[type[base.Rule]] = [table.Table, tied.Tied, vector.Vector, kronecker.Kronecker]
RULES += [per_example.PerExample, squared.Squared, identity.Identity]
