"""Rows of a table: row-sparse values, reading and writing them, and merging repeated ids."""

from kfac_jax_port._rows.access import take_rows, widen, write_rows
from kfac_jax_port._rows.merging import Merged, first_occurrence, merge, scramble, sum_by_slot
from kfac_jax_port._rows.row_sparse import RowSparse, densified, is_row_sparse, with_rows
